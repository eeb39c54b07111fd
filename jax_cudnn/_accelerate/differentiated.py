"""Loops that JAX differentiated before we met them. They are left as they are."""

from collections.abc import Iterator
from typing import Any

from jax.extend.core import JaxprEqn

from jax_cudnn._jax import jaxprs
from jax_cudnn._jax.sources import source_of
from jax_cudnn._notes import notes_on
from jax_cudnn._select.scans import loop_or_reason

REASON = (
    "it is already differentiated; move jax_cudnn.accelerate inside the derivative, as in "
    "jax.grad(jax_cudnn.accelerate(loss))"
)


def is_differentiated(*calls: JaxprEqn) -> bool:
    return any("jvp" in jaxprs.transformations_of(call) for call in calls) or is_backward(*calls)


def is_backward(*calls: JaxprEqn) -> bool:
    return any("transpose" in jaxprs.transformations_of(call) for call in calls)


def reason_for(equation: JaxprEqn) -> str:
    """Why a differentiated scan is not fused. It may not have been a cell to begin with."""
    carries = jaxprs.scan_of(equation).carry_count
    without_residuals = [n < carries for n in range(len(equation.outvars))]
    loop = loop_or_reason(jaxprs.with_results(equation, without_residuals), is_named=False)
    return loop if isinstance(loop, str) else REASON


def advice(jaxpr: Any) -> str | None:
    source = next(_missed(jaxpr, ()), None)
    return source and f"The loop at {source} stays slow, as {REASON}."


def _missed(jaxpr: Any, calls: tuple[JaxprEqn, ...]) -> Iterator[str]:
    for equation in jaxpr.eqns:
        if not jaxprs.holds_programs(equation) or notes_on(equation) or is_backward(equation):
            continue
        path, is_scan = (*calls, equation), equation.primitive.name == "scan"
        if is_scan and is_differentiated(*path) and reason_for(equation) == REASON:
            yield source_of(path, or_caller=True)
        for inner in jaxprs.inner_programs(equation):
            yield from _missed(inner, path)
