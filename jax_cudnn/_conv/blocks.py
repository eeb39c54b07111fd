"""Space to depth: moves neighbouring positions into the channels, which come last.

No tap is ever padded, since a weight of zero would carry a NaN to outputs that don't read it. So an
axis is cut into blocks only if its stride divides its window. Otherwise each output gets a copy of
its whole window, or the axis stays as it is.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jax_cudnn._arguments import accumulator_dtype
from jax_cudnn._conv import geometry
from jax_cudnn._conv.geometry import Axis, Translation
from jax_cudnn._conv.problem import Problem
from jax_cudnn._shapes import Size, is_symbolic

_FEW_CHANNELS = 4
_ALIGNMENT = 8  # tensor cores want the channels in multiples of this
_MOST_DEPTH = 32  # past which no further axis has its windows copied
_MOST_GROWTH = 2  # the size of the copies, over that of the result


@dataclasses.dataclass(frozen=True)
class Blocks:
    """How a convolution over a few channels becomes one over more, with fewer taps."""

    axes: tuple[Axis, ...]
    steps: tuple[Translation, ...]
    channels: int

    @property
    def widths(self) -> list[int]:
        """How many positions of each axis move into the channels."""
        pairs = zip(self.axes, self.steps, strict=True)
        return [axis.window // step.axis.window for axis, step in pairs]

    @property
    def depth(self) -> int:
        """The new channels, without those that only align them."""
        return self.channels * math.prod(self.widths)

    @property
    def aligned_depth(self) -> int:
        return self.depth + -self.depth % _ALIGNMENT

    @property
    def overlapping(self) -> list[tuple[int, Axis]]:
        """The axes whose windows are copied, each with its position in `x`."""
        pairs = enumerate(zip(self.axes, self.steps, strict=True), 1)
        return [(i, axis) for i, (axis, step) in pairs if step.axis.window == 1 < _spans(axis)]

    def gather_input(self, x: jax.Array) -> jax.Array:
        """Gathers the blocks of `x`, which already has its margins."""
        for position, axis in self.overlapping:
            x = _copy_windows(x, position, axis)
        return self.gather(x)

    def scatter_input(self, x: jax.Array) -> jax.Array:
        """The transpose of `gather_input`."""
        total = self.scatter(x).astype(accumulator_dtype(x.dtype))
        for position, axis in self.overlapping:
            total = _add_windows(total, position, axis)
        return total.astype(x.dtype)

    def gather(self, array: jax.Array) -> jax.Array:
        """Turns `[n, *spatial, channels]` into `[n, *blocks, aligned_depth]`."""
        n, *sizes, _ = array.shape
        counts = [size // width for size, width in zip(sizes, self.widths, strict=True)]
        pairs = [size for pair in zip(counts, self.widths, strict=True) for size in pair]
        array = array.reshape(n, *pairs, self.channels)
        last = array.ndim - 1
        array = array.transpose(0, *range(1, last, 2), *range(2, last, 2), last)
        array = array.reshape(n, *counts, self.depth)
        return _pad(array, array.ndim - 1, 0, self.aligned_depth - self.depth)

    def scatter(self, array: jax.Array) -> jax.Array:
        """The inverse of `gather`."""
        n, *counts, _ = array.shape
        array = array[..., : self.depth].reshape(n, *counts, *self.widths, self.channels)
        pairs = [axis for i in range(1, len(counts) + 1) for axis in (i, i + len(counts))]
        sizes = [count * width for count, width in zip(counts, self.widths, strict=True)]
        return array.transpose(0, *pairs, array.ndim - 1).reshape(n, *sizes, self.channels)


def blocks_for(problem: Problem, inputs: Size, outputs: Size) -> Blocks | None:
    """Tensor cores idle on a few input channels, as in the first layer of an image model."""
    axes = problem.axes
    if (
        any(is_symbolic(inputs, outputs, *axis) for axis in axes)
        or inputs > _FEW_CHANNELS
        or all(axis.stride == 1 for axis in axes)
        or any(axis.dilation > 1 or axis.stride > axis.window for axis in axes)
        or problem.groups > 1
        or problem.dimension_numbers.lhs_spec[:2] == (0, 1)
    ):
        return None
    if not any(axis.window % axis.stride for axis in axes):
        return Blocks(axes, tuple(map(geometry.translate_to_blocks, axes)), inputs)
    for kept in range(len(axes)):
        steps = (
            *map(geometry.translate_to_unpadded, axes[:kept]),
            *map(geometry.translate_to_windows, axes[kept:]),
        )
        blocks = Blocks(axes, steps, inputs)
        size = blocks.aligned_depth * math.prod(axis.stride for axis in axes[:kept])
        is_shallow = blocks.depth <= _MOST_DEPTH or kept == len(axes) - 1
        if is_shallow and blocks.depth > inputs and size <= _MOST_GROWTH * outputs:
            return blocks
    return None


def _spans(axis: Axis) -> int:
    """How many strides a window lies across."""
    return -(-axis.window // axis.stride)


def _copy_windows(x: jax.Array, position: int, axis: Axis) -> jax.Array:
    """Lays the windows along an axis end to end."""
    strides, count = _split(x, position, axis.stride), axis.output_size
    parts = [jax.lax.slice_in_dim(strides, i, i + count, 1, position) for i in range(_spans(axis))]
    windows = jnp.concatenate(parts, position + 1)
    return _merge(jax.lax.slice_in_dim(windows, 0, axis.window, 1, position + 1), position)


def _add_windows(x: jax.Array, position: int, axis: Axis) -> jax.Array:
    """The transpose of `_copy_windows`."""
    spans = _spans(axis)
    windows = _pad(_split(x, position, axis.window), position + 1, 0, -axis.window % axis.stride)
    parts = enumerate(jnp.split(windows, spans, position + 1))
    first, *rest = (_pad(part, position, i, spans - 1 - i) for i, part in parts)
    return _merge(sum(rest, first), position)


def _split(x: jax.Array, position: int, width: int) -> jax.Array:
    shape = x.shape
    return x.reshape(*shape[:position], shape[position] // width, width, *shape[position + 1 :])


def _merge(x: jax.Array, position: int) -> jax.Array:
    return jax.lax.collapse(x, position, position + 2)


def _pad(x: jax.Array, position: int, before: int, after: int) -> jax.Array:
    return jnp.pad(x, [(before, after) if i == position else (0, 0) for i in range(x.ndim)])
