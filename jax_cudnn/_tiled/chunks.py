"""Runs an associative scan in chunks of time, which its own operator joins."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jax_cudnn._tiled import passes
from jax_cudnn._tiled.problem import Join, Problem
from jax_cudnn._transforms.derivatives import only
from jax_cudnn._transforms.kernel import Arrays


def run(problem: Problem, join: Join, *operands: jax.Array) -> Arrays:
    """Returns the outputs. Constants and states have one entry along time."""
    step, axis = problem.step, problem.time_axis
    constants, states, inputs = step.split(operands)
    if (count := problem.chunks) > 1:
        constants, states = (
            [jnp.broadcast_to(a, (*a.shape[:axis], count, *a.shape[axis + 1 :])) for a in arrays]
            for arrays in (constants, states)
        )
        no_outputs = step.with_outputs((False,) * len(step.output_types))
        alone = dataclasses.replace(problem, step=no_outputs, output_dtypes=())
        finals = passes.run(alone, *constants, *states, *inputs)
        *totals, started = (lax.slice_in_dim(final, 0, -1, axis=axis) for final in finals)

        def combine(earlier: Arrays, later: Arrays) -> Arrays:
            pairs = zip(join.combine(earlier, later), later, strict=True)
            return [jnp.broadcast_to(result, like.shape) for result, like in pairs]

        before = *lax.associative_scan(combine, totals, axis=axis), started
        firsts = (lax.slice_in_dim(state, 0, 1, axis=axis) for state in states)
        states = [lax.concatenate(pair, axis) for pair in zip(firsts, before, strict=True)]
    # A state may serve only to join the chunks, as the product of the decays does.
    needed, stays = step.for_outputs()
    problem = dataclasses.replace(problem, step=needed)
    return passes.run(problem, *constants, *only(stays, states), *inputs)[needed.state_count :]
