"""Convolution in `jax.lax`: the definition of the operation, and the path for every platform."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp

from jax_cudnn._arguments import accumulator_dtype
from jax_cudnn._conv.problem import Problem
from jax_cudnn._dispatch import defaults_to_cpu
from jax_cudnn._precision import precision_refusal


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
        x, w = (each.astype(accumulator_dtype(problem.dtype)) for each in (x, w))
    y = jax.lax.conv_general_dilated(
        x,
        w,
        window_strides=[axis.stride for axis in problem.axes],
        padding=[(axis.before, axis.after) for axis in problem.axes],
        lhs_dilation=[axis.input_dilation for axis in problem.axes],
        rhs_dilation=[axis.dilation for axis in problem.axes],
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
    return (jax.nn.relu(y) if problem.relu else y).astype(problem.dtype)
