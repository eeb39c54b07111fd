"""The primitive that stands for fused scans until JAX has shown what it wants of them.

It keeps the scans as they were written. Those serve whatever the kernels can't do in the same way:
transposing, checking, second derivatives, and any transformation in which our own code fails.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching

from jax_cudnn._dispatch import with_fallback
from jax_cudnn._jax import jaxprs
from jax_cudnn._jax.sources import source_of
from jax_cudnn._notes import Note, notes_on
from jax_cudnn._scan.ir.body import NotACell
from jax_cudnn._scan.loop import Flags
from jax_cudnn._scan.members import Members, Plan
from jax_cudnn._select.costs import Backward
from jax_cudnn._select.decision import TRAINING_IS_FUSED, Decision, Schedule
from jax_cudnn._select.scans import decide
from jax_cudnn._transforms import checking, derivatives, mapping
from jax_cudnn._transforms.derivatives import hold_others, only, spread
from jax_cudnn._transforms.kernel import Arrays, Function, define_as
from jax_cudnn._transforms.shortcut import shortcut

_RECORD = "decision"  # the operation of a note that holds one


def run_fused(members: Members, operands: Sequence[Any]) -> Arrays:
    """The results of the members' equations.

    Raises:
        NotACell: XLA's loop is the better one, in inference and in training.
    """
    call = _Call(members, _types_of(operands), jax.enable_x64.value)
    failed = Decision("xla", "jax_cudnn failed to read it")
    decision = call.attempt(call.first_decision, lambda _: failed)
    if not (decision.schedule or decision.reason.endswith(TRAINING_IS_FUSED)):
        raise NotACell(decision.reason)
    return call.attempt(lambda: call.bind(decision, operands), lambda f: f(*operands))


def recorded_decision(equation: JaxprEqn) -> Decision | None:
    """The last that was made for the loops which an equation stands for, or is a part of."""
    for inner in (equation, *jaxprs.inner_equations(equation)):
        for is_record, notes in itertools.groupby(
            notes_on(inner), lambda n: n.operation == _RECORD
        ):
            if is_record:  # Any after these are those of a loop inside.
                return list(notes)[-1].decide(None)
    return None


def _recording(decision: Decision) -> contextlib.AbstractContextManager[Any]:
    return jax.named_scope(Note(_RECORD, lambda _: decision))


def _types_of(operands: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(map(jax.typeof, operands))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Call:
    members: Members
    types: tuple[Any, ...]
    has_x64: bool  # A rule may run after the caller has left its context.
    maps: tuple[Callable[[Function], Function], ...] = ()
    _programs: dict[Schedule | None, ClosedJaxpr] = dataclasses.field(default_factory=dict)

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

    def fused(self, plan: Plan, schedule: Schedule) -> Function:
        return self._mapped(functools.partial(self.members.run, plan, schedule))

    def first_decision(self) -> Decision:
        """That for inference, which says so if only training gains."""
        decision, moves = decide(self), tuple(map(jaxprs.is_float, self.types))
        with contextlib.suppress(Exception):  # JAX may have no derivative of the loop.
            if not decision.schedule and decide(self, moves).schedule:
                return decision._replace(reason=f"{decision.reason}; {TRAINING_IS_FUSED}")
        return decision

    def bind(self, decision: Decision, operands: Sequence[Any]) -> Arrays:
        schedule = decision.schedule
        function = self.fused(self.members.plan(), schedule) if schedule else self.declined
        if not any(isinstance(operand, jax.core.Tracer) for operand in operands):
            return function(*operands)
        program = self.forward(schedule) if schedule else jax.make_jaxpr(function)(*self.types)
        with _recording(decision):
            return loop_p.bind(*operands, call=self, program=program)

    def forward(self, schedule: Schedule | None) -> ClosedJaxpr:
        if schedule not in self._programs:
            function = self.fused(self.members.plan(), schedule) if schedule else self.as_written
            self._programs[schedule] = jax.make_jaxpr(lambda *a: function(*a))(*self.types)
        return self._programs[schedule]

    def both_passes(self, schedule: Schedule | None, moves: Flags) -> tuple[Any, Backward]:
        function = self.fused(self.members.plan(moves), schedule) if schedule else self.as_written
        has_tangent = self.members.with_tangents(moves)

        def forward(*operands: jax.Array) -> Any:
            moving_results = _with_all_results(function, moves, operands, has_tangent)
            wanted, pullback, results = jax.vjp(
                moving_results, *only(moves, operands), has_aux=True
            )
            return pullback, wanted, results

        first, shapes = jax.make_jaxpr(forward, return_shape=True)(*self.types)
        pullback, cotangents, _ = jax.tree.unflatten(jax.tree.structure(shapes), first.out_avals)
        second = jax.make_jaxpr(lambda f, given: f(given))(pullback, cotangents)
        return first, Backward(jaxprs.pruned(second.jaxpr), len(jax.tree.leaves(pullback)))

    def attempt(self, task: Callable[[], Any], fallback: Callable[[Function], Any]) -> Any:
        """Does a task with the kernels. If that fails, `fallback` gets the scans as written."""
        if self.members.is_named:
            return task()
        what = f"rewrite the scan at {source_of(self.members.equations[:1])}"
        return with_fallback(task, lambda: fallback(self.as_written), what)

    def _mapped(self, function: Function) -> Function:
        function = functools.reduce(lambda inner, vmap: vmap(inner), self.maps, function)
        return jax.enable_x64(self.has_x64)(function)


def _with_all_results(function: Function, moves: Flags, operands: Arrays, wanted: Flags) -> Any:
    """From the operands that move to the wanted results, and to all results as auxiliary data."""

    def restricted(*moving: jax.Array) -> tuple[Arrays, Arrays]:
        results = hold_others(function, moves, operands)(*moving)
        return only(wanted, results), results

    return restricted


def _evaluate(*operands: jax.Array, call: _Call, program: ClosedJaxpr) -> Arrays:
    return jaxpr_as_fun(program)(*operands)


def _vmap(operands: Arrays, dims: Sequence[int | None], *, call: _Call, **_: Any) -> Any:
    size = next(a.shape[dim] for a, dim in zip(operands, dims, strict=True) if dim is not None)
    # A result that JAX leaves unmapped must stay so, or a `cond` on it would take both branches.
    is_mapped = mapping.mapped_results(call.as_written, operands, dims)
    result_dims = [0 if flag else None for flag in is_mapped]
    if size == 0:
        return jax.vmap(call.as_written, tuple(dims), result_dims)(*operands), result_dims
    vmap = functools.partial(mapping.vmap_only, dims=dims, is_mapped=is_mapped)
    members = call.members.mapped(size, tuple(dim is not None for dim in dims))
    mapped = _Call(members, _types_of(operands), call.has_x64, (*call.maps, vmap))
    results = mapped.attempt(lambda: mapped.bind(decide(mapped), operands), lambda f: f(*operands))
    return results, result_dims


def _jvp(primals: Arrays, tangents: Sequence[Any], *, call: _Call, program: ClosedJaxpr) -> Any:
    def differentiate() -> Any:
        decision = decide(call, tuple(map(derivatives.moves, tangents)))
        with _recording(decision):
            if decision.schedule:
                return _differentiate(call, decision.schedule, program, primals, tangents)
            return derivatives.push_forward(call.declined, primals, tangents)

    return call.attempt(differentiate, lambda f: derivatives.push_forward(f, primals, tangents))


def _differentiate(
    call: _Call, schedule: Schedule, program: Any, primals: Arrays, tangents: Sequence[Any]
) -> Any:
    members, moves = call.members, tuple(map(derivatives.moves, tangents))
    has_tangent, function = members.with_tangents(moves), call.fused(members.plan(moves), schedule)
    needs_operands = members.needs_operands(moves)
    # A second derivative must then not reach the kernels.
    fixed = list(map(_without_tangent, primals)) if needs_operands else primals
    moving_results = _with_all_results(function, moves, fixed, has_tangent)
    try:
        _, linear, results = jax.linearize(moving_results, *only(moves, fixed), has_aux=True)
    except NotImplementedError:  # Before JAX 0.12, some "hijax" primitives have only a `vjp`.
        linear, results, needs_operands = None, function(*primals), True
    if needs_operands:
        results = _with_slopes_as_written(call, moves, primals, results)
    types = [jax.typeof(result).to_tangent_aval() for result in results]
    kept, tree = jax.tree.flatten((linear, primals if needs_operands else None))
    derivative = _Derivative(tree, tuple(only(has_tangent, types)), call, schedule, moves)
    found = derivative.bind(kept, only(moves, tangents), program) if any(has_tangent) else ()
    return results, spread(has_tangent, found, list(map(ad.Zero, types)))


def _without_tangent(array: jax.Array) -> jax.Array:
    return jax.lax.stop_gradient(array) if jaxprs.is_float(jax.typeof(array)) else array


def _with_slopes_as_written(call: _Call, moves: Flags, primals: Arrays, results: Arrays) -> Arrays:
    """For a second derivative, which meets the bodies of the rules that the first has applied."""

    def differentiated(*operands: jax.Array) -> Arrays:
        function = hold_others(call.as_written, moves, primals := operands[len(results) :])
        return jax.vjp(
            lambda *moving: ((), function(*moving)), *only(moves, primals), has_aux=True
        )[2]

    return shortcut(lambda *a: list(a[: len(results)]), differentiated, [*results, *primals])


@dataclasses.dataclass(frozen=True, eq=False)
class _Derivative(derivatives.Derivative):
    """It keeps the kernels' linear function, and the operands if it may have to start over."""

    call: _Call
    schedule: Schedule
    moves: Flags

    def push_forward(self, kept: Any, tangents: Arrays) -> Arrays:
        linear, primals = kept
        if primals is None:
            return linear(*tangents)
        has_tangent = self.call.members.with_tangents(self.moves)
        function = self._restricted(self.call.as_written, primals, has_tangent)
        return jax.jvp(function, only(self.moves, primals), list(tangents))[1]

    def pull_back(self, kept: Any, cotangents: Sequence[Any], types: Sequence[Any]) -> list[Any]:
        members = self.call.members
        is_given = tuple(not isinstance(cotangent, ad.Zero) for cotangent in cotangents)
        is_used = tuple(map(bool, spread(members.with_tangents(self.moves), is_given)))
        plan = members.plan(self.moves, is_used)
        operands, tree = jax.tree.flatten((*kept, only(is_given, cotangents)))

        def start_over(function: Function, *operands: jax.Array) -> Arrays:
            _, primals, given = jax.tree.unflatten(tree, operands)
            restricted = self._restricted(function, primals, is_used)
            return list(jax.vjp(restricted, *only(self.moves, primals))[1](given))

        def on_kernels(*operands: jax.Array) -> Arrays:
            linear, primals, given = jax.tree.unflatten(tree, operands)
            if primals is None or (linear and plan == members.plan(self.moves)):
                like = map(derivatives.zeros, types)
                return jax.linear_transpose(lambda *t: only(is_given, linear(*t)), *like)(given)
            return self.call.attempt(
                lambda: start_over(self.call.fused(plan, self.schedule), *operands),
                lambda function: start_over(function, *operands),
            )

        if kept[1] is None:
            gradients = on_kernels(*operands)
        else:
            as_written = functools.partial(start_over, self.call.as_written)
            gradients = shortcut(on_kernels, as_written, operands)
        is_reached = only(self.moves, members.with_gradients(is_used))
        return spread(tuple(is_reached), list(itertools.compress(gradients, is_reached)))

    def _restricted(self, function: Function, primals: Arrays, wanted: Flags) -> Function:
        """From the operands that move to the wanted results."""
        return lambda *moving: only(wanted, hold_others(function, self.moves, primals)(*moving))


def _transpose(cotangents: Sequence[Any], *operands: Any, call: _Call, **_: Any) -> list[Any]:
    cotangents = list(map(ad.instantiate_zeros, cotangents))
    return derivatives.transpose_linear(call.as_written, operands, cotangents)


loop_p = Primitive("jax_cudnn_loop")
define_as(loop_p, _evaluate)
loop_p.def_abstract_eval(lambda *_, call, program: program.out_avals)
ad.primitive_jvps[loop_p] = _jvp
ad.primitive_transposes[loop_p] = _transpose
batching.primitive_batchers[loop_p] = _vmap
checking.check_as(loop_p, lambda call, program: call.as_written)
