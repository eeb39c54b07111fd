"""Convolution in `jax.lax`: the definition of the operation, and the path for every platform."""

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp

from jax_cudnn._arguments import accumulator_dtype
from jax_cudnn._conv.problem import Problem
from jax_cudnn._dispatch import defaults_to_cpu
from jax_cudnn._precision import precision_refusal
from jax_cudnn._shapes import is_symbolic


def refusals(problem: Problem) -> Iterator[str]:
    # `jax.lax` would accept a dot algorithm here, and then ignore it.
    if reason := precision_refusal(problem.precision, problem.dtype):
        yield reason


def run(
    problem: Problem,
    x: jax.Array,
    w: jax.Array,
    bias: jax.Array | None = None,
    residual: jax.Array | None = None,
) -> jax.Array:
    x, w = x.astype(problem.dtype), w.astype(problem.dtype)
    if defaults_to_cpu():  # where float16 would also be summed in float16
        x, w = (operand.astype(accumulator_dtype(problem.dtype)) for operand in (x, w))
    axes = problem.axes
    if any(is_symbolic(axis.before, axis.after) for axis in axes):  # which `jax.lax` won't take
        x = pad(problem, x, [(axis.before, axis.after) for axis in axes])
        axes = tuple(axis._replace(before=0, after=0) for axis in axes)
    y = jax.lax.conv_general_dilated(
        x,
        w,
        window_strides=[axis.stride for axis in axes],
        padding=[(axis.before, axis.after) for axis in axes],
        lhs_dilation=[axis.input_dilation for axis in axes],
        rhs_dilation=[axis.dilation for axis in axes],
        dimension_numbers=problem.dimension_numbers,
        feature_group_count=problem.groups,
        precision=problem.precision,
    )
    return epilogue(problem, y, bias, residual)


def epilogue(
    problem: Problem, y: jax.Array, bias: jax.Array | None, residual: jax.Array | None
) -> jax.Array:
    """Adds the bias, along the last axis, and the residual, and applies the activation."""
    y = y.astype(accumulator_dtype(problem.dtype))
    for term in (bias, residual):
        if term is not None:
            y += jnp.broadcast_to(term.astype(y.dtype), y.shape)
    return (_relu(y) if problem.relu else y).astype(problem.dtype)


def silu(y: jax.Array) -> jax.Array:
    return jax.nn.silu(y.astype(accumulator_dtype(y.dtype))).astype(y.dtype)


def _relu(y: jax.Array) -> jax.Array:
    """`jax.nn.relu`, in a form that XLA doesn't hand to cuDNN, whose ReLU turns a NaN into 0."""
    return jnp.where(y > 0, y, jax.lax.stop_gradient(jnp.where(jnp.isnan(y), y, 0)))


def pad(problem: Problem, x: jax.Array, margins: Sequence[tuple[int, int]]) -> jax.Array:
    """Pads each spatial axis with zeros, or crops it."""
    if all(margin == (0, 0) for margin in margins):
        return x
    by_position = dict(zip(problem.dimension_numbers.lhs_spec[2:], margins, strict=True))
    widths = [(*by_position.get(position, (0, 0)), 0) for position in range(x.ndim)]
    return jax.lax.pad(x, jnp.zeros((), x.dtype), widths)
