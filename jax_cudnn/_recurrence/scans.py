"""The two passes of the kernels as scans, which keep and read the same arrays.

Unlike JAX's own derivative of a scan, the backward one leaves the matrices' gradients to one large
product after it. Each function takes one direction of one member: sequences are
`[time, batch, features]`, and `flags` is `[time, batch]` or None.
"""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jax_cudnn._arguments import accumulator_dtype
from jax_cudnn._dispatch import scan_unroll
from jax_cudnn._precision import product
from jax_cudnn._recurrence.cell import Arrays
from jax_cudnn._recurrence.problem import RESET, SKIP, Kept, Problem, StepGradients
from jax_cudnn._shapes import resize_units


def forward(
    problem: Problem, reverse: bool, fixed: tuple[Arrays, jax.Array, Arrays], sequences: Any
) -> tuple[Arrays, tuple[jax.Array, Kept]]:
    """From `(matrices, biases, state)` and `(flags, from_input)`, to the state and `(y, kept)`."""
    cell, (matrices, biases, state) = problem.cell, fixed

    def multiply(k: int, operand: jax.Array) -> jax.Array:
        _, operand_units, result_units = problem.shapes[k]
        return _product(problem, operand, matrices[k], operand_units, result_units)

    def step(state: Arrays, now: Any) -> tuple[Arrays, Any]:
        flags, from_input = now
        if problem.has_resets:
            state = _select(flags == RESET, cell.after_reset, state)
        # A skipped step starts from zeros, or a NaN that it holds would reach the gradients.
        old = _if_skipped(problem, flags, (0.0,) * len(state), state)
        sums = cell.sums(from_input.astype(biases.dtype), old, multiply, biases[None])
        y, *rest = cell.step(sums, old)
        recorded = _recorded(problem, flags, (y, Kept(jnp.concatenate(sums, -1), old)))
        return _if_skipped(problem, flags, state, (y, *rest)), recorded

    return _scan(step, state, sequences, reverse)


def backward(
    problem: Problem, reverse: bool, fixed: tuple[Arrays, Arrays], sequences: Any
) -> tuple[Arrays, StepGradients]:
    """From `(matrices, dstate)` and `(flags, kept, dy)`."""
    cell, (matrices, dfinal) = problem.cell, fixed

    def multiply(k: int, dgates: jax.Array) -> jax.Array:
        _, operand_units, result_units = problem.shapes[k]
        return _product(problem, dgates, matrices[k].T, result_units, operand_units)

    def step(dstate: Arrays, now: Any) -> tuple[Arrays, StepGradients]:
        flags, kept, dy = now
        point, dh = _unpacked(problem, kept), dstate[0] + dy.astype(dstate[0].dtype)
        dsums, dold = jax.vjp(cell.step, *point)[1]((dh, *dstate[1:]))

        def joined(sums: Iterable[int]) -> jax.Array:
            return jnp.concatenate([dsums[n] for n in sums], axis=-1)

        for k in reversed(range(1, len(cell.products))):
            _, pullback = jax.vjp(functools.partial(cell.operand, k), *point)
            more = pullback(multiply(k, joined(cell.products[k].sums)))
            dsums, dold = jax.tree.map(jnp.add, (dsums, dold), more)
        dh = multiply(0, joined(cell.products[0].sums))
        dold = (dh + dold[0] if cell.reads_state[0] else dh, *dold[1:])
        if problem.has_resets:
            dold = _select(flags == RESET, (0.0,) * len(dold), dold)
        pairs = zip(cell.products, cell.has_own_gradient, strict=True)
        own = tuple(joined(each.sums) if is_own else None for each, is_own in pairs)
        gradients = StepGradients(joined(range(cell.input_gates)), own)
        return _if_skipped(problem, flags, dstate, dold), _recorded(problem, flags, gradients)

    return _scan(step, dfinal, sequences, not reverse)


def operand(problem: Problem, k: int, kept: Kept) -> jax.Array:
    """That of product `k` at all steps."""
    whole = kept.states[0] if k == 0 else problem.cell.operand(k, *_unpacked(problem, kept))
    return whole[..., : problem.shapes[k].operand_units].astype(problem.dtype)


def _unpacked(problem: Problem, kept: Kept) -> tuple[Arrays, Arrays]:
    """The sums and the old states, with zeros for a state that it doesn't read."""
    kept = jax.tree.map(lambda array: array.astype(accumulator_dtype(problem.dtype)), kept)
    sums = tuple(jnp.split(kept.sums, problem.cell.sum_count, axis=-1))
    return sums, tuple(jnp.zeros_like(sums[0]) if each is None else each for each in kept.states)


def _product(
    problem: Problem, x: jax.Array, matrix: jax.Array, takes: int, gives: int
) -> jax.Array:
    """Of each plane's first `takes` units, to each plane's first `gives`."""
    x = resize_units(x, problem.hidden, takes)
    return resize_units(product(x, matrix, problem.dtype, problem.precision), gives, problem.hidden)


def _select(condition: jax.Array, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition[:, None], a, b), if_true, if_false)


def _if_skipped(problem: Problem, flags: Any, if_true: Any, if_false: Any) -> Any:
    return _select(flags == SKIP, if_true, if_false) if problem.has_skips else if_false


def _recorded(problem: Problem, flags: Any, values: Any) -> Any:
    return jax.tree.map(lambda a: _if_skipped(problem, flags, 0.0, a).astype(problem.dtype), values)


def _scan(step: Any, state: Arrays, sequences: Any, reverse: bool) -> Any:
    unroll = scan_unroll(sequences[-1].shape[0])
    return jax.lax.scan(step, state, sequences, reverse=reverse, unroll=unroll)
