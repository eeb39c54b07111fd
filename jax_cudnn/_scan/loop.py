"""A compiled loop, and what each derivative needs of it."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from jax_cudnn._jax import jaxprs
from jax_cudnn._scan import flow
from jax_cudnn._scan.ir.body import Body, Cycle, Partition, Value
from jax_cudnn._scan.ir.region import Flow
from jax_cudnn._scan.ir.step import Recurrence
from jax_cudnn._scan.ir.tiled import TiledRecurrence
from jax_cudnn._scan.whole import WholeRecurrence

Flags = tuple[bool, ...]  # for each of a scan's operands, or each of its results
Carries = tuple[int, ...]


class Variant(NamedTuple):
    """A loop as one derivative needs it."""

    moving: frozenset[Value]  # the values that have tangents
    flows: tuple[Flow, ...]  # for each recurrence


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    partition: Partition
    recurrences: dict[Carries, Recurrence]
    recompile: Callable[[Carries, Flow], Recurrence]
    dump: Callable[[str, object], None]

    @property
    def body(self) -> Body:
        return self.partition.body

    @property
    def cycles(self) -> list[Cycle]:
        """The cycles that run in kernels."""
        return [recurrence.region.cycle for recurrence in self.recurrences.values()]

    @functools.cached_property
    def policies(self) -> set[Any]:
        """The policy of each `jax.checkpoint` in the step. None is the one that saves nothing."""
        per_step = (node for node in self.body.nodes if node.outvars[0].per_step)
        calls = (call for node in per_step for call in node.calls)
        own = {jaxprs.policy_of(call) for call in calls if jaxprs.name_of(call) == "remat2"}
        return own | self.body.source.policies

    @property
    def is_rescheduled(self) -> bool:
        return bool(self.body.source.rescheduled_for)

    def variant(self, moves: Flags, is_used: Flags) -> Variant:
        moving, reached = self._moving(moves), self._reached(is_used)
        flows = (flow.flow_through(self.body, cycle, moving, reached) for cycle in self.cycles)
        return Variant(frozenset(moving), tuple(flows))

    def recurrences_for(self, variant: Variant | None) -> dict[Carries, Recurrence]:
        if variant is None:
            return self.recurrences
        pairs = zip(self.recurrences, variant.flows, strict=True)
        return {carries: self.recompile(carries, flow) for carries, flow in pairs}

    def results_with_tangents(self, moves: Flags) -> Flags:
        body, moving = self.body, self._moving(moves)
        carries = body.source.packing.pack_flags([value in moving for value in body.old])
        return *carries, *(value in moving for value in body.outputs)

    def operands_with_gradients(self, is_used: Flags) -> Flags:
        body, reached = self.body, self._reached(is_used)
        constants, old, inputs = (
            [value in reached for value in values]
            for values in (body.constants, body.old, body.inputs)
        )
        return *constants, *body.source.packing.pack_flags(old), *inputs

    def needs_operands(self, moves: Flags) -> bool:
        """Whether forward mode, a second derivative or one result's gradient needs another run."""
        moving, results = self._moving(moves), {*self.body.new, *self.body.outputs}
        alone = (flow.with_gradients(self.body, [value]) for value in results)
        return not all(flow.has_plain_slopes(cycle, moving) for cycle in self.cycles) or any(
            flow.flow_through(self.body, cycle, moving, reached).unreached
            for reached, cycle in itertools.product(alone, self.cycles)
        )

    def _moving(self, moves: Flags) -> set[Value]:
        packing, count = self.body.source.packing, len(self.body.constants)
        constants, carries, inputs = jaxprs.split_operands(moves, count, len(packing.counts))
        return flow.with_tangents(self.body, [*constants, *packing.unpack_flags(carries), *inputs])

    def _reached(self, is_used: Flags) -> set[Value]:
        packing = self.body.source.packing
        count = len(packing.counts)
        flags = *packing.unpack_flags(is_used[:count]), *is_used[count:]
        results = itertools.compress((*self.body.new, *self.body.outputs), flags)
        return flow.with_gradients(self.body, results)


@dataclasses.dataclass(frozen=True, eq=False)
class TiledLoop(Loop):
    """Its last cycle runs on the tiled kernels, whose own rule keeps symbolic zeros."""

    tiled: TiledRecurrence

    @property
    def cycles(self) -> list[Cycle]:
        return self.partition.cycles[-1:]

    def variant(self, moves: Flags, is_used: Flags) -> Variant:
        return Variant(frozenset(), ())

    def needs_operands(self, moves: Flags) -> bool:
        return True


@dataclasses.dataclass(frozen=True, eq=False)
class WholeLoop(Loop):
    """Its cycles are one step, for the generic kernels or for XLA. Both keep symbolic zeros."""

    recurrence: WholeRecurrence

    @property
    def cycles(self) -> list[Cycle]:
        return [self.recurrence.whole.cycle]

    def variant(self, moves: Flags, is_used: Flags) -> Variant:
        return Variant(frozenset(self._moving(moves)), ())

    def needs_operands(self, moves: Flags) -> bool:
        return True
