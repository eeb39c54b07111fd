"""Convolution on cuDNN: what it can take, and how a call maps onto its passes.

Inside, `w` is `[out, in // groups, *window]`. XLA merges the steps that it takes into one copy.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn._arguments import FLOAT_DTYPES
from jax_cudnn._conv import blocks, geometry, layout, xla
from jax_cudnn._conv.geometry import Axis, Translation
from jax_cudnn._conv.kernels import BackwardData, Forward
from jax_cudnn._conv.problem import Problem
from jax_cudnn._dispatch import device_refusals
from jax_cudnn._precision import precision_refusal
from jax_cudnn._shapes import is_symbolic
from jax_cudnn._transforms import apply

_FEW_CHANNELS = 4


def refusals(problem: Problem) -> Iterator[str]:
    if problem.dtype not in FLOAT_DTYPES:
        yield f"cuDNN needs float32, bfloat16, float16 or float64, got {problem.dtype}"
    if not 1 <= len(problem.axes) <= 3:
        yield f"cuDNN needs 1 to 3 spatial dimensions, got {len(problem.axes)}"
    if problem.batch_groups != 1:
        yield "cuDNN has no batch groups"
    if reason := precision_refusal(problem.precision, problem.dtype):
        yield reason
    yield from device_refusals(problem.dtype)


def run(
    problem: Problem,
    x: jax.Array,
    w: jax.Array,
    bias: jax.Array | None = None,
    residual: jax.Array | None = None,
) -> jax.Array:
    channels_first = problem.dimension_numbers.lhs_spec[:2] == (0, 1)
    problem, x, w, restoring = layout.arranged(problem, x, w, channels_first)
    plain = dataclasses.replace(problem, relu=False)
    if problem.is_transposed:
        y = xla.epilogue(problem, _transposed(plain, x, w), bias, residual)
    elif problem.groups == 1 and problem.dtype != jnp.float64:
        y = _forward(problem, x, w, bias, residual)
    else:  # cuDNN has no good fused engine
        y = xla.epilogue(problem, _forward(plain, x, w, None, None), bias, residual)
    return y.transpose(restoring)


def transpose_kernel(w: jax.Array, groups: int) -> jax.Array:
    """Flips the window, and swaps the inputs and outputs within each group."""
    outputs, inputs, *window = w.shape
    w = w.reshape(groups, outputs // groups, inputs, *window).swapaxes(1, 2)
    return jnp.flip(
        w.reshape(groups * inputs, outputs // groups, *window), range(2, 2 + len(window))
    )


def _forward(
    problem: Problem, x: jax.Array, w: jax.Array, bias: jax.Array | None, residual: jax.Array | None
) -> jax.Array:
    steps, inner, w = _translate(problem, problem.axes, w)
    x = xla.pad(problem, x, [step.margins for step in steps])
    if _has_blocks(steps):
        x = blocks.gather_input(x, steps)
    terms = [each.astype(problem.dtype) for each in (bias, residual) if each is not None]
    return apply(Forward(inner, w.shape, bias is not None, residual is not None), x, w, *terms)[0]


def _transposed(problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
    """The steps of `_forward` for the adjoint convolution, each transposed, in reverse."""
    channels, adjoint = len(w), [geometry.adjoint(axis) for axis in problem.axes]
    steps, inner, w = _translate(problem, adjoint, transpose_kernel(w, problem.groups))
    (y,) = apply(BackwardData(inner, w.shape), x, w)
    if _has_blocks(steps):
        y = blocks.scatter_input(y, steps, channels)
    y = xla.pad(problem, y, [(-step.margins[0], -step.margins[1]) for step in steps])
    return layout.strided(problem, y)


def _translate(
    problem: Problem, axes: Sequence[Axis], w: jax.Array
) -> tuple[list[Translation], Problem, jax.Array]:
    """Each axis's translation, the problem that cuDNN gets, and `w` as cuDNN gets it."""
    has_blocks = gains_from_blocks(problem, axes, w.shape[1])
    steps = list(map(geometry.translate_to_blocks if has_blocks else geometry.translate, axes))
    if has_blocks:
        w = blocks.gather_kernel(w, steps)
    inner = dataclasses.replace(problem, axes=tuple(step.axis for step in steps))
    return steps, inner, w.transpose(np.argsort(problem.dimension_numbers.lhs_spec))


def gains_from_blocks(problem: Problem, axes: Sequence[Axis], channels: int) -> bool:
    """Tensor cores idle on a few channels, as in the first layer of an image model."""
    return (
        channels <= _FEW_CHANNELS
        and math.prod(axis.stride for axis in axes) > 1
        and all(axis.dilation == 1 and axis.stride <= axis.window for axis in axes)
        and problem.groups == 1
        and problem.dimension_numbers.lhs_spec[:2] != (0, 1)
        and not any(is_symbolic(*axis) for axis in axes)
    )


def _has_blocks(steps: Sequence[Translation]) -> bool:
    return any(step.block > 1 for step in steps)
