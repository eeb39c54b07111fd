"""Translates `jax.lax`'s geometry into cuDNN's, one spatial axis at a time, in plain integers."""

from typing import NamedTuple

from jax.core import max_dim

from jax_cudnn._shapes import Size, is_symbolic


class Axis(NamedTuple):
    """One spatial axis of a convolution."""

    size: Size
    window: int
    stride: int = 1
    dilation: int = 1
    before: int = 0  # padding, which may be negative
    after: int = 0
    input_dilation: int = 1

    @property
    def reach(self) -> int:
        return self.dilation * (self.window - 1) + 1

    @property
    def padded_size(self) -> Size:
        return self.before + max_dim(0, self.input_dilation * (self.size - 1) + 1) + self.after

    @property
    def output_size(self) -> Size:
        return max_dim(0, (self.padded_size - max(self.reach, 1)) // self.stride + 1)


class Translation(NamedTuple):
    """An axis as two steps: XLA pads the input by `margins` (or crops it), and cuDNN runs `axis`.

    In between, each `block` neighbouring positions may move into the channels.
    """

    margins: tuple[int, int]
    axis: Axis
    block: int = 1


def adjoint(axis: Axis) -> Axis:
    """The axis whose backward-data pass is `axis` at stride 1, given the flipped kernel."""
    return Axis(
        size=axis._replace(stride=1).output_size,
        window=axis.window,
        stride=axis.input_dilation,
        dilation=axis.dilation,
        before=axis.reach - 1 - axis.before,
        after=axis.reach - 1 - axis.after,
    )


def translate(axis: Axis) -> Translation:
    """Leaves cuDNN the padding that it takes: none negative, and none as wide as the window."""
    if is_symbolic(*axis):
        return _translate_symbolic(axis)
    widest = axis.reach - 1
    before = min(max(axis.before, 0), widest)
    # Any padding from here up to a stride more gives the same output.
    least_after = (axis.output_size - 1) * axis.stride + axis.reach - axis.size - axis.before
    equivalent = range(least_after, least_after + axis.stride)
    # More engines take symmetric padding.
    after = before if before in equivalent else min(max(least_after, 0), widest)
    margins = (axis.before - before, 0 if after in equivalent else least_after - after)
    if axis.size + sum(margins) <= 0:  # the windows read nothing but padding
        before, after, margins = 0, 0, (axis.before, least_after)
    size = axis.size + sum(margins)
    return Translation(margins, axis._replace(size=size, before=before, after=after))


def _translate_symbolic(axis: Axis) -> Translation:
    """cuDNN's padding is part of the program, so it gets none that depends on the size."""
    before, after = (
        0 if is_symbolic(pad) else min(max(pad, 0), axis.reach - 1)
        for pad in (axis.before, axis.after)
    )
    margins = (axis.before - before, axis.after - after)
    size = axis.size + sum(margins)
    return Translation(margins, axis._replace(size=size, before=before, after=after))


def even_out(axis: Axis) -> Translation:
    """Leaves cuDNN only the padding that both ends have."""
    both = min(axis.before, axis.after)
    margins = (axis.before - both, axis.after - both)
    return Translation(
        margins, axis._replace(size=axis.size + sum(margins), before=both, after=both)
    )


def translate_to_blocks(axis: Axis) -> Translation:
    """Space to depth: a stride over few channels becomes stride 1 over `stride` times as many."""
    window = -(-axis.window // axis.stride)
    blocks = axis.output_size + window - 1
    margins = (axis.before, blocks * axis.stride - axis.size - axis.before)
    return Translation(margins, Axis(blocks, window), block=axis.stride)


def translate_to_windows(axis: Axis) -> Translation:
    """Each output's whole window moves into the channels, as the blocks that it lies across."""
    return translate_to_blocks(axis)._replace(axis=Axis(axis.output_size, window=1))


def translate_to_unpadded(axis: Axis) -> Translation:
    """Leaves cuDNN no padding, which is free where the input is copied anyway."""
    size = (axis.output_size - 1) * axis.stride + axis.reach
    margins = (axis.before, size - axis.size - axis.before)
    return Translation(margins, axis._replace(size=size, before=0, after=0))
