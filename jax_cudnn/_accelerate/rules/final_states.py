"""Spares a loop the outputs that only serve to pick each sequence's final state.

Given lengths, Flax stacks the states of all steps and takes `states[lengths - 1, arange(batch)]`.
A loop that holds each sequence's state from that step on ends with the same.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal, jaxpr_as_fun

from jax_cudnn._accelerate import signatures
from jax_cudnn._accelerate.rules.scans import FusibleScan, compiled
from jax_cudnn._jax import editing, jaxprs
from jax_cudnn._jax.indices import columns_of, counting_axis

_MOST_INDEX_OPERATIONS = 8


def without_stacking(
    equations: Sequence[JaxprEqn],
    results: Sequence[Any],
    cell: FusibleScan,
    constants: dict[int, Any],
) -> tuple[list[JaxprEqn], FusibleScan] | None:
    """Replaces `cell` with a loop that has no outputs. Returns the new equations and that loop.

    `constants` holds the values of those variables that have one, by their ids.
    """
    own = set(map(id, cell.equation.outvars))
    picks = [equation for equation in equations if not own.isdisjoint(map(id, equation.invars))]
    if not cell.loop.recurrences:
        return None
    if not picks or not own.isdisjoint(map(id, results)) or not all(map(jaxprs.is_pick, picks)):
        return None
    makers = {id(v): equation for equation in equations for v in equation.outvars}
    carries, indices = [_picked_carry(cell, pick) for pick in picks], picks[0].invars[1]
    if (
        None in carries
        or not _takes_each_sequence(makers, indices)
        or not all(_are_equal(makers, constants, indices, pick.invars[1]) for pick in picks)
        or not (sides := editing.around(equations, [cell.equation, *picks]))
    ):
        return None
    holding = _holding(cell, picks, carries)
    holder = next(equation for equation in holding if equation.primitive.name == "scan")
    shorter = compiled(holder)
    return ([*sides[0], *holding, *sides[1]], shorter) if isinstance(shorter, FusibleScan) else None


def _picked_carry(cell: FusibleScan, pick: JaxprEqn) -> int | None:
    """The carry that a pick reads, if that is a state of the loop's one recurrence."""
    body, (recurrence, *others) = cell.loop.body, cell.loop.recurrences.values()
    stacked = cell.equation.outvars[cell.scan.carry_count :]
    picked = [
        v for v, output in zip(body.outputs, stacked, strict=True) if output is pick.invars[0]
    ]
    cycle, batches = recurrence.region.cycle, recurrence.region.batches
    starts_with_batch = all(batches[old][:1] == (0,) for old in cycle.old)
    if others or any(body.source.packing.counts) or not starts_with_batch or cell.scan.reverse:
        return None
    if jaxprs.operand_types(pick)[1].shape[0] != cycle.old[0].aval.shape[0]:
        return None
    return next((n for n in cycle.carries if body.new[n] in picked), None)


def _takes_each_sequence(makers: dict[int, JaxprEqn], indices: Any) -> bool:
    """Whether the second column of indices is `arange(batch)`."""
    columns = columns_of(makers, indices)
    return len(columns) == 2 and counting_axis(makers, columns[1]) == 0


def _are_equal(
    makers: dict[int, JaxprEqn],
    constants: dict[int, Any],
    a: Any,
    b: Any,
    depth: int = _MOST_INDEX_OPERATIONS,
) -> bool:
    if a is b or a.aval != b.aval:
        return a is b
    x, y = (atom.val if isinstance(atom, Literal) else constants.get(id(atom)) for atom in (a, b))
    if x is not None and y is not None:
        return signatures.of_constant(x) == signatures.of_constant(y)
    first, second = makers.get(id(a)), makers.get(id(b))
    return (
        depth > 0
        and first is not None
        and second is not None
        and not first.effects
        and len(first.outvars) == 1
        and len(first.invars) == len(second.invars)
        and signatures.of_operation(first) == signatures.of_operation(second)
        and all(
            _are_equal(makers, constants, *ab, depth - 1)
            for ab in zip(first.invars, second.invars, strict=True)
        )
    )


def _holding(
    cell: FusibleScan, picks: Sequence[JaxprEqn], carries: Sequence[Any]
) -> list[JaxprEqn]:
    scan, (held,) = cell.scan, cell.loop.recurrences

    def where(flags: jax.Array, chosen: jax.Array, other: jax.Array) -> jax.Array:
        return jnp.where(jnp.expand_dims(flags, range(1, chosen.ndim)), chosen, other)

    def run(indices: jax.Array, *operands: jax.Array) -> list[jax.Array]:
        constants, initial, inputs = scan.split_operands(operands)
        last = jnp.clip(indices[:, 0], 0, scan.length - 1)

        def step(old: list[jax.Array], given: Any) -> Any:
            is_running, inputs = given
            new = jaxpr_as_fun(scan.body)(*constants, *old, *inputs)
            for n in held:
                new[n] = where(is_running, new[n], old[n])
            return new[: len(old)], ()

        is_running = jnp.arange(scan.length, dtype=last.dtype)[:, None] <= last
        final, _ = jax.lax.scan(step, initial, (is_running, inputs))
        # JAX clamps an index that is out of bounds, but drops its gradient.
        is_inside = last == indices[:, 0]
        return [where(is_inside, final[n], jax.lax.stop_gradient(final[n])) for n in carries]

    invars = [picks[0].invars[1], *cell.equation.invars]
    return editing.equations_like(cell.equation, run, invars, [pick.outvars[0] for pick in picks])
