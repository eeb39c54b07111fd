"""`explain`: what runs each of a function's loops and convolutions, and why."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jax_cudnn import _extension
from jax_cudnn._accelerate import differentiated
from jax_cudnn._accelerate.calls import without_effects
from jax_cudnn._accelerate.rules import convolutions, experimental_lstm, other_loops
from jax_cudnn._accelerate.tracing import Arguments, trace, unbound
from jax_cudnn._dispatch import assuming_gpu, cuda_devices
from jax_cudnn._jax import jaxprs
from jax_cudnn._jax.sources import source_of
from jax_cudnn._notes import Note, Verdict, notes_on
from jax_cudnn._scan import choice
from jax_cudnn._shapes import Size
from jax_cudnn._transforms import Use, use_of

Calls = tuple[JaxprEqn, ...]  # those that lead to an equation, and then itself


@dataclasses.dataclass(frozen=True)
class Entry:
    """One loop, convolution or operation of ours.

    Attributes:
        operation: `"scan"`, `"associative_scan"`, `"while"`, `"conv"`, or the name of one of our
            functions.
        implementation: `"fused"`, `"cudnn"` or `"xla"`.
        reason: Why it doesn't take a faster one; else empty.
        source: The user's file and line.
    """

    operation: str
    implementation: str
    reason: str
    source: str


class Explanation(tuple[Entry, ...]):
    """A sequence of entries that prints as a table."""

    def __repr__(self) -> str:
        names = "operation", "implementation", "source", "reason"
        rows = [names, *([getattr(entry, name) for name in names] for entry in self)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        note = "There is no NVIDIA GPU here, so this is for an H100."
        return "\n".join(lines if cuda_devices() else [*lines, note])


def explain(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Traces `f`, runs nothing, and says what `accelerate(f)` takes for each operation.

    Arguments may be `jax.ShapeDtypeStruct`s. Those that aren't arrays are passed as they are.
    """
    f, bound = unbound(f)
    f = without_effects(f)
    cause = _extension.why_unavailable()
    with jax.disable_jit(False), assuming_gpu(not cuda_devices() and cause is None):
        traced = trace(f, Arguments.of((*bound, *args), kwargs, also=(jax.ShapeDtypeStruct,)))
    entries = _entries(traced.program.jaxpr, (), 1)
    if cause and cuda_devices():
        unloaded = {"implementation": "xla", "reason": f"the extension can't load: {cause}"}
        entries = (dataclasses.replace(each, **unloaded) for each in entries)
    elif cause:
        entries = map(_unconfirmed, entries)
    return Explanation(entries)


def _unconfirmed(entry: Entry) -> Entry:
    """Only the extension knows how much a chip holds."""
    if entry.implementation != "fused" or entry.operation == "conv":
        return entry
    return dataclasses.replace(
        entry, reason="whether its weights fit is unknown without the extension"
    )


def _entries(
    jaxpr: Any, calls: Calls, copies: Size, is_used: Sequence[bool] = ()
) -> Iterator[Entry]:
    """`copies` counts the steps of the fused loops around it, which run it on all at once."""
    results = list(itertools.compress(jaxpr.outvars, is_used)) or jaxpr.outvars
    live = jaxprs.live_equations(jaxpr.eqns, results)
    used = {id(v) for each in live for v in each.invars} | set(map(id, results))
    # A derivative moves parts of a call out of the loop that it is in.
    scans = (each for each in jaxpr.eqns if each.primitive.name == "scan")
    inner = itertools.chain.from_iterable(map(jaxprs.inner_equations, scans))
    seen = {id(note) for each in inner for note in notes_on(each)}
    associative = set(map(id, other_loops.associative_scans(jaxpr.eqns)))
    for equation in jaxpr.eqns:
        path, note = (*calls, equation), next(iter(notes_on(equation)), None)
        if differentiated.is_backward(equation):
            continue
        if note is None and id(equation) in associative:
            yield _entry("associative_scan", Verdict("xla", other_loops.ASSOCIATIVE), path)
        elif note is None:
            yield from _of_equation(path, copies, [id(each) in used for each in equation.outvars])
        elif id(note) not in seen:
            seen.add(id(note))
            yield from _of_call(path, copies, note)
        if note and note.operation == equation.primitive.name == "scan" and not note.replaced:
            yield from _inside(path, copies)  # the body of one that was asked to stay on "xla"


def _of_equation(path: Calls, copies: Size, is_used: list[bool]) -> Iterator[Entry]:
    equation, verdict = path[-1], _out_of_reach(path)
    if convolutions.is_convolution(equation):
        verdict = verdict or convolutions.verdict_by_use(equation)(_use(path, copies))
        yield _entry("conv", verdict, path)
    elif lstm := jaxprs.experimental_lstm_of(equation):
        yield _entry("scan", experimental_lstm.replaced(equation, *lstm)[1], path)
    elif equation.primitive.name == "scan":
        verdict = verdict or _scan_verdict(path, is_used)
        yield _entry("scan", verdict, path)
        if verdict.implementation == "fused":
            copies *= jaxprs.scan_of(equation).length
    elif other_loops.is_users_while(equation):
        yield _entry("while", Verdict("xla", other_loops.WHILE), path)
    is_plain_call = jaxprs.called_program(equation) and not jaxprs.has_own_rule(equation)
    yield from _inside(path, copies, is_used if is_plain_call else ())


def _of_call(path: Calls, copies: Size, note: Note) -> Iterator[Entry]:
    verdict = note.verdict(_use(path, copies))
    if not note.replaced:
        yield _entry(note.operation, verdict, path)
    for scan in note.replaced:
        yield _entry(note.operation, verdict, (*path[:-1], scan))
        yield from _inside((*path[:-1], scan), copies * jaxprs.scan_of(scan).length)


def _entry(operation: str, verdict: Verdict, path: Calls) -> Entry:
    return Entry(operation, *verdict, source_of(path, or_caller=True))


def _inside(path: Calls, copies: Size, is_used: Sequence[bool] = ()) -> Iterator[Entry]:
    for inner in jaxprs.inner_programs(path[-1]):
        yield from _entries(inner, path, copies, is_used)


def _use(path: Calls, copies: Size) -> Use:
    use = use_of(path[-1]).mapped(copies, maps_weights=False)
    return use._replace(training=differentiated.is_differentiated(*path))


def _out_of_reach(path: Calls) -> Verdict | None:
    if any(map(jaxprs.has_device_of_its_own, path)):
        return Verdict("xla", "compute_on places it")
    if unknown := jaxprs.unknown_parameter(path[-1]):
        return Verdict("xla", f"it has {unknown}, which is new to this version of jax_cudnn")
    if closed := [jaxprs.name_of(each) for each in path[:-1] if not jaxprs.holds_programs(each)]:
        return Verdict("xla", f"accelerate doesn't enter {closed[0]}; use jax_cudnn.lax inside it")
    return None


def _scan_verdict(path: Calls, is_used: list[bool]) -> Verdict:
    if other_loops.is_optax_ctc(path[-1]):
        return Verdict("xla", other_loops.CTC)
    if differentiated.is_differentiated(*path):
        return Verdict("xla", differentiated.reason_for(path[-1]))
    scan = jaxprs.with_results(path[-1], is_used)
    for is_named in (True, False):  # that it can't run says more than that it wouldn't gain
        if isinstance(loop := choice.loop_or_reason(scan, is_named), str):
            return Verdict("xla", loop)
    return Verdict("fused")
