"""The two passes of the fused kernels as scans, which keep and read the same arrays.

Unlike JAX's own derivative of a scan, the backward one leaves the matrices' gradients to one large
product after it. Each function takes one direction of one member: sequences are
`[time, batch, features]`, and `flags` is `[time, batch]`.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_cudnn._arguments import accumulator_dtype
from jax_cudnn._dispatch import scan_unroll
from jax_cudnn._rnn import cells
from jax_cudnn._rnn.problem import Problem, State
from jax_cudnn._rnn.xla import product, select, zeros_like

SKIP, RESET = 1, 2  # the flags


class Matrices(NamedTuple):
    recurrent: jax.Array
    projection: jax.Array | None = None


class Kept(NamedTuple):
    """What a step started from; zeros at a skipped one."""

    sums: jax.Array | None  # a plain cell's derivative follows from y instead
    h: jax.Array
    c: jax.Array | None


class StepGradients(NamedTuple):
    from_input: jax.Array
    from_state: jax.Array | None  # only in a GRU does it differ
    projected: jax.Array | None  # of a projection's result


def forward(
    problem: Problem,
    reverse: bool,
    matrices: Matrices,
    biases: jax.Array,
    state: State,
    flags: jax.Array,
    from_inputs: jax.Array,
) -> tuple[State, tuple[jax.Array, Kept]]:
    """The final state, and for each step y and what is kept."""
    b_ih, b_hh = biases[:, None]
    is_plain = problem.architecture.cell == "rnn"

    def step(state: State, now: tuple[jax.Array, jax.Array]) -> tuple[State, Any]:
        flags, from_input = now
        skip = flags == SKIP
        if problem.has_resets:
            state = select(flags == RESET, problem.clip_state(zeros_like(state)), state)
        h, *c = start = select(skip, zeros_like(state), state)
        from_state = product(problem, h, matrices.recurrent) + b_hh
        sums = cells.sums(problem, from_input.astype(h.dtype) + b_ih, from_state)
        y, *new_c = cells.step(problem, sums, start[-1])
        if matrices.projection is not None:
            y = product(problem, y, matrices.projection)
        kept = Kept(None if is_plain else jnp.concatenate(sums, -1), h, c[0] if c else None)
        return select(skip, state, (y, *new_c)), _recorded(problem, skip, (y, kept))

    return _scan(step, state, (flags, from_inputs), reverse)


def backward(
    problem: Problem,
    reverse: bool,
    matrices: Matrices,
    dfinal: State,
    *sequences: jax.Array,
) -> tuple[State, StepGradients]:
    """`sequences` are the flags, the sums (or y), the old state's last part, and dy."""

    def step(dstate: State, now: tuple[jax.Array, ...]) -> tuple[State, StepGradients]:
        flags, *rest = now
        skip = flags == SKIP
        sums, last, dy = (each.astype(dstate[0].dtype) for each in rest)
        dh = dprojected = dstate[0] + dy
        if matrices.projection is not None:
            dh = product(problem, dh, matrices.projection.T)
        dinput, dfrom_state, dlast = _pull_back(problem, sums, last, (dh, *dstate[1:]))
        dh = product(problem, dfrom_state, matrices.recurrent.T)
        dold: State = (dh, dlast) if problem.mode == "lstm" else (dh + dlast,)
        if problem.has_resets:
            dold = select(flags == RESET, zeros_like(dold), dold)
        gradients = StepGradients(
            dinput,
            dfrom_state if problem.mode == "gru" else None,
            None if matrices.projection is None else dprojected,
        )
        return select(skip, dstate, dold), _recorded(problem, skip, gradients)

    return _scan(step, dfinal, sequences, not reverse)


def unprojected(problem: Problem, sums: jax.Array, last: jax.Array) -> jax.Array:
    """The operand of an LSTM's projection at all steps, from what was kept."""
    sums, last = (each.astype(accumulator_dtype(problem.dtype)) for each in (sums, last))
    return cells.step(problem, jnp.split(sums, 4, axis=-1), last)[0].astype(problem.dtype)


def _pull_back(problem: Problem, sums: jax.Array, last: jax.Array, dnew: State) -> Any:
    """The gradients of the two products, and of `last`."""
    if problem.architecture.cell == "rnn":
        y, (dy,) = sums, dnew
        dsum = dy * (1 - y * y) if problem.mode == "tanh" else jnp.where(y > 0, dy, 0)
        return dsum, dsum, jnp.zeros_like(dy)
    parts = jnp.split(sums, cells.SUM_COUNTS[problem.mode], axis=-1)
    dsums, dlast = jax.vjp(functools.partial(cells.step, problem), parts, last)[1](dnew)
    if problem.mode == "lstm":
        return *[jnp.concatenate(dsums, -1)] * 2, dlast
    return *(jnp.concatenate([*dsums[:2], own], -1) for own in dsums[2:]), dlast


def _recorded(problem: Problem, skip: jax.Array, values: Any) -> Any:
    return jax.tree.map(lambda a: jnp.where(skip[:, None], 0, a).astype(problem.dtype), values)


def _scan(step: Any, state: State, sequences: tuple[jax.Array, ...], reverse: bool) -> Any:
    unroll = scan_unroll(sequences[0].shape[0])
    return jax.lax.scan(step, state, sequences, reverse=reverse, unroll=unroll)
