"""Puts the kernels in the place of scans. Those that are alike and independent share a launch."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jax_cudnn._accelerate import signatures
from jax_cudnn._jax import editing, jaxprs
from jax_cudnn._scan.api import fused_note
from jax_cudnn._scan.loop import Loop
from jax_cudnn._scan.members import Members
from jax_cudnn._scan.primitive import run_fused
from jax_cudnn._transforms.kernel import Function


@dataclasses.dataclass(frozen=True, eq=False)
class FusibleScan:
    equation: JaxprEqn
    loop: Loop

    @functools.cached_property
    def scan(self) -> jaxprs.Scan:
        return jaxprs.scan_of(self.equation)

    @functools.cached_property
    def types(self) -> Any:
        counts = self.scan.constant_count, self.scan.carry_count, self.scan.length
        operands = map(signatures.of_type, jaxprs.operand_types(self.equation))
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
            and first.loop.may_share_launch
        ):
            group.append(other)
            cells.remove(other)
            sides = wider
    return sides[0], group, sides[1]


def fused(group: Sequence[FusibleScan], wrap: Callable[[Function], Function]) -> JaxprEqn:
    """One equation for the results of them all. `wrap` goes around what is moved out of them."""
    equations = [member.equation for member in group]
    members = Members(equations, group[0].loop, wrap=wrap)

    def fused_scan(*operands: jax.Array) -> Sequence[jax.Array]:
        return run_fused(members, operands)

    invars = [v for equation in equations for v in equation.invars]
    outvars = [v for equation in equations for v in equation.outvars]
    (equation,) = editing.equations_like(equations[0], jax.jit(fused_scan), invars, outvars)
    return editing.noted(equation, fused_note(equations))
