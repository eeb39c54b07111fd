"""Convolution on cuDNN: what it can take, and how a call maps onto its passes.

Inside, `w` is `[out, in // groups, *window]`. XLA merges the steps that it takes into one copy.
"""

import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn._arguments import FLOAT_DTYPES
from jax_cudnn._conv import accuracy, layout, xla
from jax_cudnn._conv.kernels import BackwardData, Forward
from jax_cudnn._conv.problem import Problem
from jax_cudnn._dispatch import device_refusals
from jax_cudnn._precision import precision_refusal
from jax_cudnn._transforms import apply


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
    yield from accuracy.fault_refusals(problem)


def run(
    problem: Problem,
    x: jax.Array,
    w: jax.Array,
    bias: jax.Array | None = None,
    residual: jax.Array | None = None,
) -> jax.Array:
    channels_first = problem.dimension_numbers.lhs_spec[:2] == (0, 1)
    problem, x, w, restoring = layout.arranged(problem, x, w, channels_first)
    problem = accuracy.with_enough_digits(problem, w.shape[1], w.shape[0] // problem.groups)
    order = np.argsort(problem.dimension_numbers.lhs_spec)
    if problem.is_transposed and not problem.on_xla:
        w = transpose_kernel(w, problem.groups).transpose(order)
        (y,) = apply(BackwardData(problem.adjoint(), w.shape), x, w)
        y = xla.epilogue(problem, layout.strided(problem, y), bias, residual)
    elif problem.groups == 1 and problem.dtype != jnp.float64:
        y = _forward(problem, x, w.transpose(order), bias, residual)
    else:  # cuDNN has no good fused engine
        plain = dataclasses.replace(problem, relu=False)
        y = xla.epilogue(problem, _forward(plain, x, w.transpose(order)), bias, residual)
    return y.transpose(restoring)


def transpose_kernel(w: jax.Array, groups: int) -> jax.Array:
    """Flips the window, and swaps the inputs and outputs within each group."""
    outputs, inputs, *window = w.shape
    w = w.reshape(groups, outputs // groups, inputs, *window).swapaxes(1, 2)
    return jnp.flip(
        w.reshape(groups * inputs, outputs // groups, *window), range(2, 2 + len(window))
    )


def _forward(
    problem: Problem,
    x: jax.Array,
    w: jax.Array,
    bias: jax.Array | None = None,
    residual: jax.Array | None = None,
) -> jax.Array:
    terms = [term.astype(problem.dtype) for term in (bias, residual) if term is not None]
    kernel = Forward(problem, w.shape, bias is not None, residual is not None)
    return apply(kernel, x, w, *terms)[0]
