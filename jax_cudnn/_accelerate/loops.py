"""Puts the kernels in the place of scans. Those that are alike and independent share a launch."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jax_cudnn import _jaxprs
from jax_cudnn._accelerate import editing, signatures
from jax_cudnn._scan.api import fused_note, run_fused
from jax_cudnn._scan.running import Loop
from jax_cudnn._shapes import typed_like


@dataclasses.dataclass(frozen=True, eq=False)
class FusibleScan:
    equation: JaxprEqn
    loop: Loop

    @functools.cached_property
    def scan(self) -> _jaxprs.Scan:
        return _jaxprs.scan_of(self.equation)

    @functools.cached_property
    def types(self) -> Any:
        counts = self.scan.constant_count, self.scan.carry_count, self.scan.length
        operands = map(signatures.of_type, _jaxprs.operand_types(self.equation))
        return counts, self.equation.ctx, list(operands)

    @functools.cached_property
    def signature(self) -> Any:
        return signatures.of_program(self.scan.body)


def take_siblings(
    equations: Sequence[JaxprEqn], cells: list[FusibleScan]
) -> tuple[list[JaxprEqn], list[FusibleScan], list[JaxprEqn]]:
    """Removes the first of `cells`, and all that can run with it.

    Returns them between the equations that must then come before, and those that come after.
    """
    group = [first := cells.pop(0)]
    sides: Any = editing.around(equations, [first.equation])
    for other in list(cells):
        members = [each.equation for each in (*group, other)]
        if (
            other.types == first.types
            and not editing.downstream(members, [v for each in members for v in each.outvars])
            and (wider := editing.around(equations, members))
            and other.signature == first.signature
        ):
            group.append(other)
            cells.remove(other)
            sides = wider
    return sides[0], group, sides[1]


def fused(group: Sequence[FusibleScan]) -> JaxprEqn:
    """One equation for the results of them all."""
    equations = [each.equation for each in group]
    count = len(equations[0].invars)

    def fused_scan(*operands: jax.Array) -> list[jax.Array]:
        if len(group) == 1:
            return run_fused(equations[0], group[0].loop, operands)
        starts = range(0, len(operands), count)
        return _run_together(group, [operands[n : n + count] for n in starts])

    invars = [v for each in equations for v in each.invars]
    outvars = [v for each in equations for v in each.outvars]
    (equation,) = editing.equations_like(equations[0], jax.jit(fused_scan), invars, outvars)
    return editing.noted(equation, fused_note(equations))


def _run_together(
    group: Sequence[FusibleScan], operands: Sequence[Sequence[Any]]
) -> list[jax.Array]:
    """Maps the first loop over all their operands, so that even the inputs' products are one."""
    first = group[0]
    carries, fixed = first.scan.carry_count, first.scan.constant_count + first.scan.carry_count

    def in_order(cell: FusibleScan, arrays: Sequence[Any], start: int) -> list[Any]:
        """Turns the arrays with an axis of steps, if the loop runs the other way."""
        if cell.scan.reverse == first.scan.reverse:
            return list(arrays)
        return [*arrays[:start], *(jnp.flip(each, 0) for each in arrays[start:])]

    def is_shared(n: int) -> bool:
        # Only constants: the kernels take a state and inputs for each member.
        atom = first.equation.invars[n]
        may_be_shared = n < first.scan.constant_count and not first.loop.nonlinear
        return may_be_shared and all(each.equation.invars[n] is atom for each in group)

    columns = list(zip(*map(in_order, group, operands, itertools.repeat(fixed)), strict=True))
    axes = [None if is_shared(n) else 0 for n in range(len(columns))]
    stacked = [
        a[0] if axis is None else jnp.stack(a) for a, axis in zip(columns, axes, strict=True)
    ]
    results = jax.vmap(functools.partial(run_fused, first.equation, first.loop), (axes,))(stacked)
    rows = zip(*map(jnp.unstack, results), strict=True)
    return [
        typed_like(variable.aval, array)
        for cell, row in zip(group, rows, strict=True)
        for variable, array in zip(cell.equation.outvars, in_order(cell, row, carries), strict=True)
    ]
