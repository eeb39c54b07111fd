"""A causal convolution of packed sequences, in which no window reaches back past a reset."""

import jax
import jax.numpy as jnp

from jax_cudnn._arguments import accumulator_dtype
from jax_cudnn._conv import accuracy, xla
from jax_cudnn._conv.geometry import Axis
from jax_cudnn._conv.problem import Problem


def run(
    problem: Problem,
    x: jax.Array,
    w: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array | None,
    resets: jax.Array,
) -> jax.Array:
    (axis,), (_, inputs, outputs), groups = problem.axes, w.shape, problem.groups
    wide, w = accumulator_dtype(problem.dtype), w.astype(problem.dtype)
    taps = _taps(axis, x.astype(problem.dtype), resets)
    if inputs == 1:  # XLA fuses this into one pass, which a matmul for each channel would not be.
        spread = (jnp.repeat(tap.astype(wide), outputs // groups, -1) for tap in taps)
        y = sum(tap * row for tap, row in zip(spread, w[:, 0].astype(wide), strict=True))
    else:
        y = jnp.einsum(
            "...kgi,kigo->...go",
            jnp.stack([tap.reshape(*tap.shape[:-1], groups, inputs) for tap in taps], -3),
            w.reshape(axis.window, inputs, groups, outputs // groups),
            precision=accuracy.with_enough_digits(problem, inputs, outputs // groups).precision,
            preferred_element_type=wide,
        )
        y = jax.lax.collapse(y, -2)
    return xla.epilogue(problem, jnp.asarray(y), bias, residual)


def _taps(axis: Axis, x: jax.Array, resets: jax.Array) -> list[jax.Array]:
    """What each tap reads at each output. It selects zeros, so that no NaN crosses a reset."""
    time = resets.ndim - 1
    sequences = jnp.cumsum(resets, time, jnp.int32)[..., None]

    def delayed(array: jax.Array, steps: int) -> jax.Array:
        widths = [(steps, -steps, 0) if n == time else (0, 0, 0) for n in range(array.ndim)]
        later = jax.lax.pad(array, jnp.zeros((), array.dtype), widths)
        return jax.lax.slice_in_dim(later, 0, None, axis.stride, time)

    delays = range(axis.reach - 1, -1, -axis.dilation)
    own = delayed(sequences, 0)
    return [jnp.where(delayed(sequences, n) == own, delayed(x, n), 0) for n in delays]
