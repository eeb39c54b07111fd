"""A call of fused loops with each `vmap` around it, and the programs that could run it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from jax_cudnn._dispatch import with_fallback
from jax_cudnn._jax import jaxprs
from jax_cudnn._jax.forwarding import enclosing_copies, is_in_forward_mode, is_linearizing
from jax_cudnn._jax.sources import source_of
from jax_cudnn._notes import Note
from jax_cudnn._scan.loop import Flags, WholeLoop
from jax_cudnn._scan.members import Members, Plan
from jax_cudnn._scan.pipeline import compile_loop, reschedule
from jax_cudnn._select.costs import Backward, nominal
from jax_cudnn._select.decision import Decision, Schedule
from jax_cudnn._shapes import Size
from jax_cudnn._transforms.derivatives import hold_others, only
from jax_cudnn._transforms.kernel import Arrays, Function
from jax_cudnn._transforms.x64 import needs_x64

Transform = Callable[[Function], Function]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Call:
    members: Members
    types: tuple[Any, ...]
    has_x64: bool  # A rule may run after the caller has left its context.
    # The `vmap`s that it was traced under and has yet to meet. One outside `grad` comes too late.
    unseen_copies: int
    was_in_forward_mode: bool
    maps: tuple[Transform, ...] = ()
    seen_copies: int = 1
    dropped: frozenset[int] = frozenset()  # the results that its caller doesn't read
    _programs: dict[Schedule | None, ClosedJaxpr] = dataclasses.field(
        default_factory=dict, init=False
    )

    @classmethod
    def of(cls, members: Members, operands: Sequence[Any]) -> "Call":
        types, has_x64 = tuple(map(jax.typeof, operands)), needs_x64(members.scan.body)
        return cls(members, types, has_x64, enclosing_copies(), is_in_forward_mode())

    @property
    def is_forward_mode(self) -> bool:
        """Whether the derivative that meets it now is a `jvp`. JAX may have traced it earlier."""
        return self.was_in_forward_mode and not is_linearizing()

    def __repr__(self) -> str:
        return f"{len(self.members.equations)} loops"

    @property
    def as_written(self) -> Function:
        return self._mapped(self.members.as_written)

    @property
    def declined(self) -> Function:
        """The scans as written, but with the loops and convolutions in them still rewritten."""

        def marked(*operands: jax.Array) -> Arrays:
            with jax.named_scope(Note("scan", lambda _: Decision("xla"))):
                return self.members.as_written(*operands)

        return self._mapped(self.members.wrap(marked))

    @functools.cached_property
    def generic(self) -> "Call | None":
        """The same call on the generic kernels, if it is now on a cell's."""
        loop = self.members.loop
        if not loop.recurrences:
            return None
        copies = loop.body.source.copies
        return self._with(compile_loop(self.members.equations[0], copies=copies, is_generic=True))

    @functools.cached_property
    def rescheduled(self) -> "Call | None":
        """The same call as XLA's loop with less in it, if it has weights that it could gain by."""
        members, source = self.members, self.members.loop.body.source
        if members.loop.is_rescheduled or source.join or members.original:
            return self if members.loop.is_rescheduled else None
        return self._with(reschedule(members.equations[0], "no kernel is faster", source.copies))

    def on(self, schedule: Schedule | None) -> "Call":
        """The form of the call that a schedule is for."""
        if schedule and schedule.unroll:
            return self.rescheduled or self
        return (self.generic if schedule and schedule.is_generic else None) or self

    def _with(self, loop: object) -> "Call | None":
        if not isinstance(loop, WholeLoop):
            return None
        return dataclasses.replace(self, members=dataclasses.replace(self.members, loop=loop))

    def fused(self, plan: Plan, schedule: Schedule) -> Function:
        return self._mapped(functools.partial(self.members.run, plan, schedule))

    def mapped(self, size: Size, dims: Sequence[int | None], vmap: Transform, types: Any) -> "Call":
        members = self.members.mapped(size, tuple(dim is not None for dim in dims))
        input_dims = members.scan.split_operands(dims[: len(members.equations[0].invars)])[2]
        if members.outer is None and not self.maps and not any(input_dims):
            members = dataclasses.replace(members, outer=())
        copies = max(self.unseen_copies // nominal(size), 1)
        maps = *self.maps, vmap
        seen = self.seen_copies * nominal(size)
        return dataclasses.replace(
            self, members=members, types=types, unseen_copies=copies, seen_copies=seen, maps=maps
        )

    def forward(self, schedule: Schedule | None) -> ClosedJaxpr:
        """Traces the forward pass. With no schedule, the loops run as written."""
        if schedule not in self._programs:
            function = self.fused(self.members.plan(), schedule) if schedule else self.as_written

            def without_dropped(*operands: jax.Array) -> Arrays:
                results = enumerate(function(*operands))
                return [jax.lax.full_like(a, 0) if n in self.dropped else a for n, a in results]

            program = jax.make_jaxpr(without_dropped)(*self.types)
            self._programs[schedule] = (
                jaxprs.with_jaxpr(program, jaxprs.pruned) if self.dropped else program
            )
        return self._programs[schedule]

    def both_passes(self, schedule: Schedule | None, moves: Flags) -> tuple[Any, Backward]:
        """The jaxprs of its forward and backward passes, as `estimate` takes them."""
        function = self.fused(self.members.plan(moves), schedule) if schedule else self.as_written
        has_tangent = self.members.with_tangents(moves)

        def forward(*operands: jax.Array) -> Any:
            moving_results = with_all_results(function, moves, operands, has_tangent)
            wanted, pullback, results = jax.vjp(
                moving_results, *only(moves, operands), has_aux=True
            )
            return pullback, wanted, results

        first, shapes = jax.make_jaxpr(forward, return_shape=True)(*self.types)
        pullback, cotangents, _ = jax.tree.unflatten(jax.tree.structure(shapes), first.out_avals)
        second = jax.make_jaxpr(lambda f, given: f(given))(pullback, cotangents)
        if isinstance(self.members.loop, WholeLoop):  # The zeros of its products are never read.
            first = jaxprs.with_jaxpr(first, jaxprs.pruned)
        return first, Backward(jaxprs.pruned(second.jaxpr), len(jax.tree.leaves(pullback)))

    def attempt(self, task: Callable[[], Any], fallback: Callable[[Function], Any]) -> Any:
        """Does a task with the kernels. If that fails, `fallback` gets the scans as written."""
        task = jax.enable_x64(self.has_x64)(task)
        if self.members.is_named:
            return task()
        what = f"rewrite the scan at {source_of(self.members.equations[:1])}"
        return with_fallback(task, lambda: fallback(self.as_written), what)

    def _mapped(self, function: Function) -> Function:
        function = functools.reduce(lambda inner, vmap: vmap(inner), self.maps, function)
        return jax.enable_x64(self.has_x64)(function)


def with_all_results(function: Function, moves: Flags, operands: Arrays, wanted: Flags) -> Any:
    """Makes a function of the moving operands that returns `(wanted results, all results)`."""

    def restricted(*moving: jax.Array) -> tuple[Arrays, Arrays]:
        results = hold_others(function, moves, operands)(*moving)
        return only(wanted, results), results

    return restricted
