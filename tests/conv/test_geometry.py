"""The translation to cuDNN's geometry, against a convolution written out by its definition."""

import itertools

import numpy as np

from jax_cudnn._conv.geometry import (
    Axis,
    adjoint,
    even_out,
    translate,
    translate_to_blocks,
    translate_to_unpadded,
    translate_to_windows,
)


def taps(axis):
    """`[output, tap]`: the input position that each tap reads, or -1 for a zero."""
    read = np.arange(axis.output_size)[:, None] * axis.stride - axis.before
    position, between = np.divmod(
        read + np.arange(axis.window) * axis.dilation, axis.input_dilation
    )
    return np.where((between == 0) & (position >= 0) & (position < axis.size), position, -1)


def axes(**fixed):
    ranges = {
        "size": (1, 2, 5, 6),
        "window": (1, 2, 3, 4),
        "stride": (1, 2, 3),
        "dilation": (1, 2),
        "before": (-6, -1, 0, 1, 2, 9),
        "after": (-6, -1, 0, 1, 2, 9),
        "input_dilation": (1,),
    } | fixed
    every = itertools.starmap(Axis, itertools.product(*ranges.values()))
    return [axis for axis in every if axis.output_size]


def through_margins(positions, axis, before):
    shifted = positions - before
    return np.where((positions >= 0) & (shifted >= 0) & (shifted < axis.size), shifted, -1)


def test_translation_reads_the_same_inputs_with_padding_that_cudnn_takes():
    for axis in axes():
        margins, inner, _ = translate(axis)
        assert 0 <= inner.before < axis.reach and 0 <= inner.after < axis.reach
        assert inner.size == axis.size + sum(margins) > 0
        np.testing.assert_array_equal(through_margins(taps(inner), axis, margins[0]), taps(axis))


def test_ordinary_padding_needs_no_copy():
    for axis in axes():
        if 0 <= axis.before < axis.reach and 0 <= axis.after < axis.reach:
            assert translate(axis).margins == (0, 0)


def test_evening_out_reads_the_same_inputs():
    for axis in axes(before=(0, 1, 3), after=(0, 1, 3)):
        margins, inner, _ = even_out(axis)
        assert inner.before == inner.after
        np.testing.assert_array_equal(through_margins(taps(inner), axis, margins[0]), taps(axis))


def test_blocks_read_the_same_inputs():
    for axis in axes(dilation=(1,)):
        margins, inner, block = translate_to_blocks(axis)
        assert inner.size * block == axis.size + sum(margins)
        positions = (taps(inner)[..., None] * block + np.arange(block)).reshape(
            inner.output_size, -1
        )
        actual = through_margins(positions[:, : axis.window], axis, margins[0])
        np.testing.assert_array_equal(actual, taps(axis))


def test_the_adjoint_joins_the_same_positions_through_the_flipped_kernel():
    for axis in axes(stride=(1,), input_dilation=(1, 2, 3)):
        assert adjoint(axis).output_size == axis.size
        joined = {(y, tap, x) for (y, tap), x in np.ndenumerate(taps(axis)) if x >= 0}
        flipped = taps(adjoint(axis))[:, ::-1]
        assert joined == {(y, tap, x) for (x, tap), y in np.ndenumerate(flipped) if y >= 0}


def test_windows_and_unpadded_axes_read_the_same_inputs():
    for axis in axes(dilation=(1,)):
        margins, inner, _ = translate_to_unpadded(axis)
        assert inner.before == inner.after == 0 and inner.size == axis.size + sum(margins)
        np.testing.assert_array_equal(through_margins(taps(inner), axis, margins[0]), taps(axis))
        margins, inner, block = translate_to_windows(axis)
        positions = taps(inner) * block + np.arange(axis.window)
        assert positions.max() < axis.size + sum(margins)
        np.testing.assert_array_equal(through_margins(positions, axis, margins[0]), taps(axis))
