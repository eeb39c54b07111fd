"""The weight gradient of a transposed convolution whose result is cropped or strided.

We run it as that of the adjoint convolution, where zeros stand for the results that were dropped.
They would carry a NaN or an infinity in the transposed convolution's input to taps that never meet
it. `jax.lax` has no such products.
"""

import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_cudnn._conv.geometry import Axis
from jax_cudnn._conv.problem import Problem
from jax_cudnn._shapes import is_symbolic


def weight_gradient(
    problem: Problem, with_padding: Callable[[jax.Array], jax.Array], dy: jax.Array
) -> jax.Array:
    """`with_padding(dy)`, without the products with those zeros. The names are the adjoint's."""
    strides = problem.transposed_strides
    if strides is None or (max(strides) == 1 and not any(map(_reads_padding, problem.axes))):
        return with_padding(dy)
    _, channel, *positions = problem.dimension_numbers.lhs_spec
    joins = dict(zip(positions, map(_joins, problem.axes, strides), strict=True))
    borders = (
        jnp.expand_dims(~joined.all(1), [i for i in range(dy.ndim) if i != position])
        for position, joined in joins.items()
    )
    is_left_out = functools.reduce(operator.or_, borders) & ~jnp.isfinite(dy)
    dw = with_padding(jnp.where(is_left_out, 0, dy))
    # Axis by axis, the places that were left out become the taps that they really reach.
    reached = is_left_out.any(0, keepdims=True)
    for position, joined in joins.items():
        others = [i for i in range(dy.ndim + 1) if i not in (position, position + 1)]
        pairs = jnp.expand_dims(reached, position + 1) & jnp.expand_dims(joined, others)
        reached = pairs.any(position)
    return jnp.where(reached.swapaxes(0, channel), jnp.nan, dw)


def _reads_padding(axis: Axis) -> bool:
    end = (axis.output_size - 1) * axis.stride + axis.reach - axis.before
    return is_symbolic(*axis) or axis.before > 0 or end > axis.size


def _joins(axis: Axis, stride: int) -> jax.Array:
    """`[outputs, taps]`: whether a tap reads a result that was kept."""
    shape = axis.output_size, axis.window
    output, tap = (jax.lax.broadcasted_iota(jnp.int32, shape, i) for i in (0, 1))
    before, size = (jnp.asarray(n).astype(jnp.int32) for n in (axis.before, axis.size))
    read = output * axis.stride + tap * axis.dilation - before
    return (read >= 0) & (read < size) & (read % stride == 0)
