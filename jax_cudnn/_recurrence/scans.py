"""The two passes of the kernels as scans, which keep and read the same arrays.

Unlike JAX's own derivative of a scan, the backward one leaves the matrices' gradients to one large
product after it. Each function takes one direction of one member: sequences are
`[time, batch, features]`, and `flags` is `[time, batch]` or None.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jax_cudnn._arguments import accumulator_dtype
from jax_cudnn._dispatch import scan_unroll
from jax_cudnn._precision import product
from jax_cudnn._recurrence.cell import Arrays
from jax_cudnn._recurrence.problem import RESET, SKIP, Kept, Matrices, Problem, StepGradients


def forward(
    problem: Problem, reverse: bool, fixed: tuple[Matrices, jax.Array, Arrays], sequences: Any
) -> tuple[Arrays, tuple[jax.Array, Kept]]:
    """From `(matrices, biases, state)` and `(flags, from_input)`, to the state and `(y, kept)`."""
    cell, (matrices, biases, state) = problem.cell, fixed

    def step(state: Arrays, now: Any) -> tuple[Arrays, Any]:
        flags, from_input = now
        if problem.has_resets:
            state = _select(flags == RESET, cell.after_reset, state)
        # A skipped step starts from zeros, or a NaN that it holds would reach the gradients.
        old = _if_skipped(problem, flags, (0.0,) * len(state), state)
        from_state = _product(problem, old[0], matrices.recurrent)
        sums = cell.sums(from_input.astype(from_state.dtype), from_state)
        sums = tuple(map(jnp.add, sums, jnp.split(biases[None], len(sums), axis=-1)))
        y, *rest = cell.step(sums, old)
        if problem.has_projection:
            y = _product(problem, y, matrices.projection)
        recorded = _recorded(problem, flags, (y, Kept(jnp.concatenate(sums, -1), old)))
        return _if_skipped(problem, flags, state, (y, *rest)), recorded

    return _scan(step, state, sequences, reverse)


def backward(
    problem: Problem, reverse: bool, fixed: tuple[Matrices, Arrays], sequences: Any
) -> tuple[Arrays, StepGradients]:
    """From `(matrices, dstate)` and `(flags, kept, dy)`."""
    cell, (matrices, dfinal) = problem.cell, fixed

    def step(dstate: Arrays, now: Any) -> tuple[Arrays, StepGradients]:
        flags, kept, dy = now
        dh = dprojected = dstate[0] + dy.astype(dstate[0].dtype)
        if problem.has_projection:
            dh = _product(problem, dh, matrices.projection.T)
        dsums, dold = jax.vjp(cell.step, *_operands(problem, kept))[1]((dh, *dstate[1:]))
        dfrom_input, dfrom_state = cell.product_gradients(dsums)
        dh = _product(problem, dfrom_state, matrices.recurrent.T)
        dold = (dh + dold[0] if cell.reads_state[0] else dh, *dold[1:])
        if problem.has_resets:
            dold = _select(flags == RESET, (0.0,) * len(dold), dold)
        gradients = StepGradients(
            dfrom_input,
            dfrom_state if cell.products_differ else None,
            dprojected if problem.has_projection else None,
        )
        return _if_skipped(problem, flags, dstate, dold), _recorded(problem, flags, gradients)

    return _scan(step, dfinal, sequences, not reverse)


def unprojected(problem: Problem, kept: Kept) -> jax.Array:
    """The operand of the projection at all steps."""
    return problem.cell.step(*_operands(problem, kept))[0].astype(problem.dtype)


def _operands(problem: Problem, kept: Kept) -> tuple[Arrays, Arrays]:
    """Those of the cell's step, with zeros for a state that it doesn't read."""
    kept = jax.tree.map(lambda array: array.astype(accumulator_dtype(problem.dtype)), kept)
    sums = tuple(jnp.split(kept.sums, problem.cell.sum_count, axis=-1))
    return sums, tuple(jnp.zeros_like(sums[0]) if each is None else each for each in kept.states)


def _product(problem: Problem, x: jax.Array, matrix: jax.Array) -> jax.Array:
    return product(x, matrix, problem.dtype, problem.precision)


def _select(condition: jax.Array, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition[:, None], a, b), if_true, if_false)


def _if_skipped(problem: Problem, flags: Any, if_true: Any, if_false: Any) -> Any:
    return _select(flags == SKIP, if_true, if_false) if problem.has_skips else if_false


def _recorded(problem: Problem, flags: Any, values: Any) -> Any:
    return jax.tree.map(lambda a: _if_skipped(problem, flags, 0.0, a).astype(problem.dtype), values)


def _scan(step: Any, state: Arrays, sequences: Any, reverse: bool) -> Any:
    unroll = scan_unroll(sequences[-1].shape[0])
    return jax.lax.scan(step, state, sequences, reverse=reverse, unroll=unroll)
