"""The primitive that stands for fused scans until JAX has shown what it wants of them.

It keeps the scans as they were written. Those serve whatever the kernels can't do in the same way:
transposing, checking, second derivatives, and any transformation in which our own code fails.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching

from jax_cudnn._jax import jaxprs
from jax_cudnn._jax.forwarding import enclosing_copies
from jax_cudnn._notes import Note, notes_on
from jax_cudnn._scan.call import Call, with_all_results
from jax_cudnn._scan.ir.body import NotACell
from jax_cudnn._scan.loop import Flags
from jax_cudnn._scan.members import Members
from jax_cudnn._select.decision import TRAINING_IS_FUSED, Decision, Schedule
from jax_cudnn._select.scans import decide
from jax_cudnn._transforms import checking, derivatives, mapping
from jax_cudnn._transforms.derivatives import hold_others, only, spread
from jax_cudnn._transforms.kernel import Arrays, Function, define_as
from jax_cudnn._transforms.shortcut import shortcut

_RECORD = "decision"  # the operation of a note that holds a decision


def run_fused(members: Members, operands: Sequence[Any]) -> Arrays:
    """Runs the members' scans, and returns their results.

    Raises:
        NotACell: XLA's loop is the better one, in inference and in training.
    """
    call = Call(members, _types_of(operands), jax.enable_x64.value, enclosing_copies())
    failed = Decision("xla", "jax_cudnn failed to read it")
    decision = call.attempt(lambda: _first_decision(call), lambda _: failed)
    if not (decision.schedule or decision.reason.endswith(TRAINING_IS_FUSED)):
        raise NotACell(decision.reason)
    return call.attempt(lambda: _bind(call, decision, operands), lambda f: f(*operands))


def recorded_decision(equation: JaxprEqn) -> Decision | None:
    """The last decision for the loops that an equation stands for, or is a part of."""
    for inner in (equation, *jaxprs.inner_equations(equation)):
        runs = itertools.groupby(notes_on(inner), lambda note: note.operation == _RECORD)
        for is_record, notes in runs:
            if is_record:  # Any after these are those of a loop inside.
                return list(notes)[-1].decide(None)
    return None


def _recording(decision: Decision) -> contextlib.AbstractContextManager[Any]:
    return jax.named_scope(Note(_RECORD, lambda _: decision))


def _types_of(operands: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(map(jax.typeof, operands))


def _first_decision(call: Call) -> Decision:
    """The decision for inference, which says so if only training gains."""
    decision, moves = decide(call), tuple(map(jaxprs.is_float, call.types))
    with contextlib.suppress(Exception):  # JAX may have no derivative of the loop.
        if not decision.schedule and decide(call, moves).schedule:
            return decision._replace(reason=f"{decision.reason}; {TRAINING_IS_FUSED}")
    return decision


def _bind(call: Call, decision: Decision, operands: Sequence[Any]) -> Arrays:
    members, schedule = call.members, decision.schedule
    function = call.fused(members.plan(), schedule) if schedule else call.declined
    if any(isinstance(operand, jax.core.Tracer) for operand in operands):
        program = call.forward(schedule) if schedule else jax.make_jaxpr(function)(*call.types)
        with _recording(decision):
            return loop_p.bind(*operands, call=call, program=program)
    if not schedule or schedule.steps == members.scan.length:
        return function(*operands)
    key = members.loop, members.scan.length, members.scan.reverse, members.is_named, members.tiling
    return _run_compiled(_Keyed((*key, schedule), function), *operands)


@dataclasses.dataclass(frozen=True)
class _Keyed:
    key: Any
    function: Function = dataclasses.field(compare=False)


@functools.partial(jax.jit, static_argnums=0)
def _run_compiled(keyed: _Keyed, *operands: jax.Array) -> Arrays:
    """Runs under `jit`, or else the loop over segments would compile anew at each eager call."""
    return keyed.function(*operands)


def _evaluate(*operands: jax.Array, call: Call, program: ClosedJaxpr) -> Arrays:
    return jaxpr_as_fun(program)(*operands)


def _vmap(operands: Arrays, dims: Sequence[int | None], *, call: Call, **_: Any) -> Any:
    size = next(a.shape[dim] for a, dim in zip(operands, dims, strict=True) if dim is not None)
    # A result that JAX leaves unmapped must stay so, or a `cond` on it would take both branches.
    is_mapped = mapping.mapped_results(call.as_written, operands, dims)
    result_dims = [0 if flag else None for flag in is_mapped]
    if size == 0:
        return jax.vmap(call.as_written, tuple(dims), result_dims)(*operands), result_dims
    vmap = functools.partial(mapping.vmap_only, dims=dims, is_mapped=is_mapped)
    mapped = call.mapped(size, dims, vmap, _types_of(operands))
    results = mapped.attempt(
        lambda: _bind(mapped, decide(mapped), operands), lambda f: f(*operands)
    )
    return results, result_dims


def _jvp(primals: Arrays, tangents: Sequence[Any], *, call: Call, program: ClosedJaxpr) -> Any:
    def differentiate() -> Any:
        decision = decide(call, tuple(map(derivatives.moves, tangents)))
        with _recording(decision):
            if decision.schedule:
                return _differentiate(call, decision.schedule, program, primals, tangents)
            return derivatives.push_forward(call.declined, primals, tangents)

    return call.attempt(differentiate, lambda f: derivatives.push_forward(f, primals, tangents))


def _differentiate(
    call: Call, schedule: Schedule, program: Any, primals: Arrays, tangents: Sequence[Any]
) -> Any:
    members, moves = call.members, tuple(map(derivatives.moves, tangents))
    has_tangent, function = members.with_tangents(moves), call.fused(members.plan(moves), schedule)
    needs_operands = members.needs_operands(moves)
    # A second derivative must then not reach the kernels.
    fixed = list(map(_without_tangent, primals)) if needs_operands else primals
    moving_results = with_all_results(function, moves, fixed, has_tangent)
    try:
        _, linear, results = jax.linearize(moving_results, *only(moves, fixed), has_aux=True)
    except NotImplementedError:  # Before JAX 0.12, some "hijax" primitives have only a `vjp`.
        linear, results, needs_operands = None, function(*primals), True
    if needs_operands:
        results = _with_slopes_as_written(call, moves, primals, results)
    types = [jax.typeof(result).to_tangent_aval() for result in results]
    residuals, tree = jax.tree.flatten((linear, primals if needs_operands else None))
    derivative = _Derivative(tree, tuple(only(has_tangent, types)), call, schedule, moves)
    found = derivative.bind(residuals, only(moves, tangents), program) if any(has_tangent) else ()
    return results, spread(has_tangent, found, list(map(ad.Zero, types)))


def _without_tangent(array: jax.Array) -> jax.Array:
    return jax.lax.stop_gradient(array) if jaxprs.is_float(jax.typeof(array)) else array


def _with_slopes_as_written(call: Call, moves: Flags, primals: Arrays, results: Arrays) -> Arrays:
    """Gives the results the slopes of the scans as written.

    A second derivative needs those: it meets the bodies of the rules that the first has applied.
    """

    def differentiated(*operands: jax.Array) -> Arrays:
        function = hold_others(call.as_written, moves, primals := operands[len(results) :])
        return jax.vjp(
            lambda *moving: ((), function(*moving)), *only(moves, primals), has_aux=True
        )[2]

    return shortcut(lambda *a: list(a[: len(results)]), differentiated, [*results, *primals])


@dataclasses.dataclass(frozen=True, eq=False)
class _Derivative(derivatives.Derivative):
    """Its residuals are the kernels' linear function, and the operands if it may start over."""

    call: Call
    schedule: Schedule
    moves: Flags

    def push_forward(self, residuals: Any, tangents: Arrays) -> Arrays:
        linear, primals = residuals
        if primals is None:
            return linear(*tangents)
        has_tangent = self.call.members.with_tangents(self.moves)
        function = self._restricted(self.call.as_written, primals, has_tangent)
        return jax.jvp(function, only(self.moves, primals), list(tangents))[1]

    def pull_back(
        self, residuals: Any, cotangents: Sequence[Any], types: Sequence[Any]
    ) -> list[Any]:
        members = self.call.members
        is_given = tuple(not isinstance(cotangent, ad.Zero) for cotangent in cotangents)
        is_used = tuple(map(bool, spread(members.with_tangents(self.moves), is_given)))
        plan = members.plan(self.moves, is_used)
        operands, tree = jax.tree.flatten((*residuals, only(is_given, cotangents)))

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

        if residuals[1] is None:
            gradients = on_kernels(*operands)
        else:
            as_written = functools.partial(start_over, self.call.as_written)
            gradients = shortcut(on_kernels, as_written, operands)
        is_reached = only(self.moves, members.with_gradients(is_used))
        return spread(tuple(is_reached), list(itertools.compress(gradients, is_reached)))

    def _restricted(self, function: Function, primals: Arrays, wanted: Flags) -> Function:
        """Restricts a function to the operands that move and the wanted results."""
        return lambda *moving: only(wanted, hold_others(function, self.moves, primals)(*moving))


def _transpose(cotangents: Sequence[Any], *operands: Any, call: Call, **_: Any) -> list[Any]:
    cotangents = list(map(ad.instantiate_zeros, cotangents))
    return derivatives.transpose_linear(call.as_written, operands, cotangents)


loop_p = Primitive("jax_cudnn_loop")
define_as(loop_p, _evaluate)
loop_p.def_abstract_eval(lambda *_, call, program: program.out_avals)
ad.primitive_jvps[loop_p] = _jvp
ad.primitive_transposes[loop_p] = _transpose
batching.primitive_batchers[loop_p] = _vmap
checking.check_as(loop_p, lambda call, program: call.as_written)
