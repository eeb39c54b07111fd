"""Reads a scan's body as a loop: its cycles, their cells, and how all else leaves it."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax_cudnn._jax import jaxprs
from jax_cudnn._scan import flow, hoisting
from jax_cudnn._scan.body import Body, Node, NotACell, Value, flatten
from jax_cudnn._scan.cut import Cycle, cut
from jax_cudnn._scan.feeders import with_feeders
from jax_cudnn._scan.flow import Flow
from jax_cudnn._scan.linearity import has_linear_rules
from jax_cudnn._scan.staging import Recurrence, recurrence_of
from jax_cudnn._scan.unpacking import Packing, unpacked

MOST_RECURRENCES = 16

Flags = tuple[bool, ...]  # for each of a scan's operands, or each of its results


class Variant(NamedTuple):
    """A loop as one derivative needs it."""

    moving: frozenset[Value]  # the values that have tangents
    flows: tuple[Flow, ...]  # for each recurrence


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    body: Body
    cycles: list[Cycle]
    recurrences: dict[tuple[int, ...], Recurrence]  # by their carries
    packing: Packing | None  # if the body's carries are parts of the scan's
    # The nodes off the cycles that hold a `custom_vjp` that isn't linear. `vmap` would hand it the
    # sum of the gradients of an operand that isn't mapped, so all their floats must be.
    nonlinear: set[Node]
    stepwise: set[Node]  # the nodes off the cycles that need a loop of their own
    _cells: dict[Any, Recurrence] = dataclasses.field(default_factory=dict)

    @property
    def has_narrow_products(self) -> bool:
        return any(node.is_narrow for node in self.body.nodes)

    @property
    def may_share_launch(self) -> bool:
        hoisted = set(self.body.nodes) - _nodes_of([r.cycle for r in self.recurrences.values()])
        return not self.stepwise and all(map(hoisting.may_be_mapped, hoisted))

    def variant(self, moves: Flags, is_used: Flags) -> Variant:
        moving, reached = self._moving(moves), self._reached(is_used)
        cycles = (recurrence.cycle for recurrence in self.recurrences.values())
        flows = tuple(flow.flow_through(self.body, cycle, moving, reached) for cycle in cycles)
        return Variant(frozenset(moving), flows)

    def recurrences_for(self, variant: Variant | None) -> dict[tuple[int, ...], Recurrence]:
        if variant is None:
            return self.recurrences
        pairs = zip(self.recurrences.items(), variant.flows, strict=True)
        return {carries: self._cell(recurrence, flow) for (carries, recurrence), flow in pairs}

    def results_with_tangents(self, moves: Flags) -> Flags:
        moving = self._moving(moves)
        carries = self._packed([value in moving for value in self.body.old])
        return *carries, *(value in moving for value in self.body.outputs)

    def operands_with_gradients(self, is_used: Flags) -> Flags:
        body, reached = self.body, self._reached(is_used)
        constants, old, inputs = (
            [value in reached for value in values]
            for values in (body.constants, body.old, body.inputs)
        )
        return *constants, *self._packed(old), *inputs

    def needs_operands(self, moves: Flags) -> bool:
        """Whether forward mode, a second derivative or one result's gradient needs another run."""
        moving, cycles = self._moving(moves), [r.cycle for r in self.recurrences.values()]
        results = {*self.body.new, *self.body.outputs}
        alone = (flow.with_gradients(self.body, [value]) for value in results)
        return not all(flow.has_plain_slopes(cycle, moving) for cycle in cycles) or any(
            flow.flow_through(self.body, cycle, moving, reached).unreached
            for reached, cycle in itertools.product(alone, cycles)
        )

    def _cell(self, plain: Recurrence, flow: Flow) -> Recurrence:
        if flow == Flow():
            return plain
        if (key := (plain, flow)) not in self._cells:
            in_cycles = _nodes_of([c for c in self.cycles if c.carries in self.recurrences])
            self._cells[key] = recurrence_of(plain.cycle, in_cycles, flow)
        return self._cells[key]

    def _moving(self, moves: Flags) -> set[Value]:
        counts = len(self.body.constants), self._carry_count
        constants, carries, inputs = jaxprs.split_operands(moves, *counts)
        return flow.with_tangents(self.body, [*constants, *self._unpacked(carries), *inputs])

    def _reached(self, is_used: Flags) -> set[Value]:
        flags = *self._unpacked(is_used[: self._carry_count]), *is_used[self._carry_count :]
        results = itertools.compress((*self.body.new, *self.body.outputs), flags)
        return flow.with_gradients(self.body, results)

    @property
    def _carry_count(self) -> int:
        return len(self._sizes)

    @property
    def _sizes(self) -> list[int]:
        """How many of the body's carries each of the scan's holds."""
        return [n or 1 for n in self.packing.counts] if self.packing else [1] * len(self.body.old)

    def _unpacked(self, flags: Sequence[bool]) -> list[bool]:
        return [flag for flag, size in zip(flags, self._sizes, strict=True) for _ in range(size)]

    def _packed(self, flags: Sequence[bool]) -> list[bool]:
        rest = iter(flags)
        return [any([next(rest) for _ in range(size)]) for size in self._sizes]


def read_loop(program: Any, constant_count: int, carry_count: int, copies: int = 1) -> Loop | str:
    """Reads a scan's body, or returns why it can't be fused."""
    # JAX may call a backward rule anew for the same body, and it may then read other settings.
    inner = (held for eqn in program.eqns for held in (eqn, *jaxprs.inner_equations(eqn)))
    read = _read_loop.__wrapped__ if any(map(jaxprs.is_reverse_only, inner)) else _read_loop
    return read(program, constant_count, carry_count, copies)


@functools.lru_cache(maxsize=64)
def _read_loop(program: Any, constant_count: int, carry_count: int, copies: int) -> Loop | str:
    try:
        body = flatten(program, constant_count, carry_count, copies)
    except NotACell as reason:
        return str(reason)
    try:
        return _read(body, copies)
    except NotACell as reason:
        if not (found := unpacked(program, constant_count, carry_count)):
            return str(reason)
        program, packing = found
        with contextlib.suppress(NotACell):
            return _read(
                flatten(program, constant_count, packing.carry_count, copies), copies, packing
            )
        return str(reason)


def _read(body: Body, copies: int, packing: Packing | None = None) -> Loop:
    cycles = cut(body)
    of_floats = [cycle for cycle in cycles if cycle.has_floats and not cycle.is_delay]
    if not of_floats:
        raise NotACell("the body has no float state that feeds back into itself")
    if len(of_floats) > MOST_RECURRENCES:
        raise NotACell(f"the body has more than {MOST_RECURRENCES} separate recurrences")
    in_cycles = _nodes_of(of_floats)
    hoisted = [node for node in body.nodes if node not in in_cycles]
    for node in hoisted:
        if not node.outvars[0].per_step:
            hoisting.check_runs_once(node)
    per_step = [node for node in hoisted if node.outvars[0].per_step]
    stepwise = {node for node in per_step if hoisting.runs_step_by_step(node, copies)}
    nonlinear = {node for node in per_step if not has_linear_rules(node.equation)}
    cells = {c.carries: recurrence_of(with_feeders(body, c), in_cycles, Flow()) for c in of_floats}
    return Loop(body, cycles, cells, packing, nonlinear, stepwise)


def _nodes_of(cycles: Sequence[Cycle]) -> set[Node]:
    return {node for cycle in cycles for node in cycle.nodes}
