"""Brings any of `jax.lax`'s layouts to one that the GPU's passes take."""

import dataclasses

import jax
import numpy as np

from jax_cudnn._conv.problem import Problem


def arranged(
    problem: Problem, x: jax.Array, w: jax.Array, channels_first: bool
) -> tuple[Problem, jax.Array, jax.Array, np.ndarray]:
    """Lays out x and w, and gives the transposition that restores y.

    `w` becomes `[out, in // groups, *window]`.


    The spatial axes keep the order that x has in memory.
    """
    x_spec, w_spec, y_spec = problem.dimension_numbers
    order = sorted(range(len(problem.axes)), key=lambda i: x_spec[2 + i])
    spatial = [2 + i for i in order]
    layout = [0, 1, *spatial] if channels_first else [0, *spatial, 1]
    x = x.astype(problem.dtype).transpose([x_spec[i] for i in layout])
    w = w.astype(problem.dtype).transpose([w_spec[i] for i in (0, 1, *spatial)])
    spec = tuple(layout.index(i) for i in (0, 1, *spatial))
    problem = dataclasses.replace(
        problem,
        axes=tuple(problem.axes[i] for i in order),
        dimension_numbers=jax.lax.ConvDimensionNumbers(spec, spec, spec),
    )
    return problem, x, w, np.argsort([y_spec[i] for i in layout])


def strided(problem: Problem, y: jax.Array) -> jax.Array:
    """Takes the problem's result from that at stride 1."""
    for axis, position in zip(problem.axes, problem.dimension_numbers.lhs_spec[2:], strict=True):
        y = jax.lax.slice_in_dim(y, 0, None, axis.stride, position)
    return y
