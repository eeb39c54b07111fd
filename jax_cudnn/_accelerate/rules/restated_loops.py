"""Puts the tiled kernels in the place of associative scans, and of scans of large broadcasts."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from jax_cudnn._dispatch import warn_of_fault
from jax_cudnn._jax import jaxprs
from jax_cudnn._notes import notes_on
from jax_cudnn._scan.associative.calls import calls_in
from jax_cudnn._scan.ir.body import NotACell
from jax_cudnn._scan.primitive import recorded_decision
from jax_cudnn._scan.restating import rewriting
from jax_cudnn._select.decision import Decision

_FAILED = Decision("xla", "jax_cudnn failed to rewrite it")
Outcomes = list[tuple[JaxprEqn, str, Decision]]  # each loop's first equation, and its operation


def restated(
    equations: Sequence[JaxprEqn], results: Sequence[Any], may_change: Callable[[JaxprEqn], bool]
) -> tuple[Sequence[JaxprEqn], Outcomes]:
    """Returns the same equations if nothing gains. A scan that is left alone has no outcome."""
    if not any(calls_in(equations)) and not any(map(rewriting.stacks_matrices, equations)):
        return equations, []
    current = rewriting.prepared(equations, results)
    scans = [[equation] for equation in current if rewriting.stacks_matrices(equation)]
    outcomes: Outcomes = []
    for loop in (*calls_in(current), *scans):
        # A scan here may be a `jit` around a loop of either kind.
        first, is_scan = loop[0], len(loop) == 1
        inner = jaxprs.inner_equations(first) if first.primitive.name == "jit" else ()
        if not all(may_change(e) and not notes_on(e) for e in (*loop, *inner)):
            continue
        operation = "associative_scan"
        try:
            if is_scan:
                new, fused = rewriting.fuse_scan(current, results, first)
            else:
                new, fused = rewriting.fuse_call(current, results, loop, is_named=False)
            operation, decision = notes_on(fused)[-1].operation, recorded_decision(fused) or _FAILED
        except NotACell as reason:
            decision = Decision("xla", str(reason))
        except Exception as error:
            warn_of_fault(first, error)
            decision = _FAILED
        if decision.may_gain:
            current = new
        if decision.may_gain or not is_scan:
            outcomes.append((first, operation, decision))
    has_gained = any(decision.may_gain for *_, decision in outcomes)
    return current if has_gained else equations, outcomes
