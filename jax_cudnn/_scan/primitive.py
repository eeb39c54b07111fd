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
from jax_cudnn._notes import Note, notes_on
from jax_cudnn._scan.call import Call
from jax_cudnn._scan.derivative import differentiate
from jax_cudnn._scan.ir.body import NotACell
from jax_cudnn._scan.members import Members
from jax_cudnn._select.costs import bytes_of
from jax_cudnn._select.decision import Decision, Schedule
from jax_cudnn._select.scans import decide
from jax_cudnn._select.thresholds import Scan
from jax_cudnn._transforms import checking, derivatives, mapping
from jax_cudnn._transforms.kernel import Arrays, Function, define_as

_RECORD = "decision"  # the operation of a note that holds a decision


def run_fused(members: Members, operands: Sequence[Any]) -> Arrays:
    """Runs the members' scans, and returns their results.

    Raises:
        NotACell: XLA's loop is the better one, in inference and in training.
    """
    call = Call.of(members, operands)
    failed = Decision("xla", "jax_cudnn failed to read it")
    decision = call.attempt(lambda: _first_decision(call), lambda _: failed)
    if not decision.may_gain:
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


def _first_decision(call: Call) -> Decision:
    """The decision for inference, which says so if only training gains."""
    decision, moves = decide(call), tuple(map(jaxprs.is_float, call.types))
    with contextlib.suppress(Exception):  # JAX may have no derivative of the loop.
        if not decision.schedule and (training := decide(call, moves)).schedule:
            return decision._replace(in_training=training.implementation)
    return decision


def _program(call: Call, schedule: Schedule | None) -> ClosedJaxpr:
    if schedule:
        return call.on(schedule).forward(schedule)
    return jax.make_jaxpr(call.declined)(*call.types)


def _bind(call: Call, decision: Decision, operands: Sequence[Any]) -> Arrays:
    schedule = decision.schedule
    members = call.on(schedule).members
    function = call.on(schedule).fused(members.plan(), schedule) if schedule else call.declined
    if any(isinstance(operand, jax.core.Tracer) for operand in operands):
        with _recording(decision):
            return loop_p.bind(*operands, call=call, program=_program(call, schedule))
    if call.maps or not schedule or schedule.steps == members.scan.length:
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
    size = mapping.size_of(operands, dims)
    # A result that JAX leaves unmapped must stay so, or a `cond` on it would take both branches.
    is_mapped = mapping.mapped_results(call.as_written, operands, dims)
    result_dims = [0 if flag else None for flag in is_mapped]
    if size == 0:
        return jax.vmap(call.as_written, tuple(dims), result_dims)(*operands), result_dims
    vmap = functools.partial(mapping.vmap_only, dims=dims, is_mapped=is_mapped)
    mapped = call.mapped(size, dims, vmap, tuple(map(jax.typeof, operands)))
    results = mapped.attempt(
        lambda: _bind(mapped, decide(mapped), operands), lambda f: f(*operands)
    )
    return results, result_dims


def _jvp(primals: Arrays, tangents: Sequence[Any], *, call: Call, program: ClosedJaxpr) -> Any:
    def decided() -> Any:
        decision = decide(call, tuple(map(derivatives.moves, tangents)))
        with _recording(decision):
            if schedule := decision.schedule:
                return differentiate(call.on(schedule), schedule, program, primals, tangents)
            return derivatives.push_forward(call.declined, primals, tangents)

    return call.attempt(decided, lambda f: derivatives.push_forward(f, primals, tangents))


def _transpose(cotangents: Sequence[Any], *operands: Any, call: Call, **_: Any) -> list[Any]:
    cotangents = list(map(ad.instantiate_zeros, cotangents))
    return derivatives.transpose_linear(call.as_written, operands, cotangents)


def _without_results(equation: JaxprEqn, is_used: list[bool]) -> JaxprEqn:
    """Decides again if a large result is dropped: a kernel may still write it, where XLA won't."""
    call, types = equation.params["call"], jaxprs.result_types(equation)
    dropped = {n for n, aval in enumerate(types) if not is_used[n] and jaxprs.is_float(aval)}
    if sum(bytes_of(types[n]) for n in dropped - call.dropped) <= Scan.MOST_UNREAD_BYTES:
        return equation
    call = dataclasses.replace(call, dropped=frozenset(dropped))

    def decided_again() -> JaxprEqn:
        with equation.ctx.manager:
            program = _program(call, decide(call).schedule)
        return equation.replace(params={"call": call, "program": program})

    return call.attempt(decided_again, lambda _: equation)


loop_p = Primitive("jax_cudnn_loop")
define_as(loop_p, _evaluate)
loop_p.def_abstract_eval(lambda *_, call, program: program.out_avals)
ad.primitive_jvps[loop_p] = _jvp
ad.primitive_transposes[loop_p] = _transpose
batching.primitive_batchers[loop_p] = _vmap
jaxprs.when_pruned(loop_p, _without_results)
checking.check_as(loop_p, lambda call, program: call.as_written)
