"""Whether a loop can run on the kernels, and whether it should."""

import math
from collections.abc import Iterator
from typing import Any

from jax.extend.core import JaxprEqn

from jax_cudnn._dispatch import warn_of_fallback, warn_of_fault
from jax_cudnn._errors import CompilationError
from jax_cudnn._jax import jaxprs
from jax_cudnn._recurrence import device
from jax_cudnn._scan.loop import Loop, read_loop
from jax_cudnn._scan.staging import Recurrence
from jax_cudnn._select.recurrence import kernels_beat_scans
from jax_cudnn._select.thresholds import Fused, Scan
from jax_cudnn._shapes import exceeds, is_symbolic

EMPTY = "it is empty"


def _is_empty(equation: JaxprEqn) -> bool:
    """Whether there is nothing to launch."""
    scan = jaxprs.scan_of(equation)
    _, carries, _ = scan.split_operands(equation.invars)
    sizes = [each.aval.size for each in carries if jaxprs.is_float(each.aval)]
    return scan.length == 0 or (bool(sizes) and all(size == 0 for size in sizes))


def loop_or_reason(equation: JaxprEqn, is_named: bool, tiling: str | None = None) -> Loop | str:
    """A named implementation doesn't ask what is faster."""
    try:
        return _loop_or_reason(equation, is_named, tiling)
    except Exception as error:
        warn_of_fault(equation, error)
        return f"jax_cudnn failed to read it: {error!r}"


def _loop_or_reason(equation: JaxprEqn, is_named: bool, tiling: str | None) -> Loop | str:
    if unknown := jaxprs.unknown_parameter(equation):
        return f"it has {unknown}, which is new to this version of jax_cudnn"
    scan = jaxprs.scan_of(equation)
    if _is_empty(equation):
        return EMPTY
    if not is_named and not is_symbolic(scan.length) and scan.length < Fused.FEWEST_CHEAP_STEPS:
        return f"it has fewer than {Fused.FEWEST_CHEAP_STEPS} steps"
    loop = read_loop(scan.body, scan.constant_count, scan.carry_count)
    if isinstance(loop, str):
        return loop
    try:
        reasons = [r for each in loop.recurrences.values() for r in _refusals(each, tiling)]
    except CompilationError as error:
        if not is_named:
            warn_of_fallback(error)
        return str(error)
    return next(iter(reasons if is_named else [*reasons, *_losses(loop, scan)]), loop)


def _refusals(each: Recurrence, tiling: str | None) -> Iterator[str]:
    return device.refusals(each.layer, each.dtype, each.precision, tiling)


def _losses(loop: Loop, scan: jaxprs.Scan) -> Iterator[str]:
    """Why `jax.lax.scan` should be the better."""
    if all(each.cycle.increment for each in loop.recurrences.values()):
        yield "its state is only a running sum, whose terms may be meant to come one at a time"
    if len(loop.stepwise) > 1:
        yield "several operations beside its recurrence would each need a loop of their own"
    for each in loop.recurrences.values():
        first = each.cycle.old[0]
        batch = math.prod(first.aval.shape[axis] for axis in each.batches[first])
        sizes = each.layer, each.dtype, each.precision, scan.length, each.heads, batch
        if each.shapes and not kernels_beat_scans(*sizes, training=True):
            yield "XLA's products are as fast, with so many sequences for this many units and steps"

    def largest(values: Any) -> int:
        sizes = (getattr(each.aval, "size", 0) for each in values if each.per_step)
        return max((size for size in sizes if not is_symbolic(size)), default=0)

    body = loop.body
    inner = largest(each for node in body.nodes for each in node.outvars)
    outer = largest((*body.old, *body.inputs, *body.outputs))
    if inner > Scan.MOST_GROWTH * outer and exceeds(inner * scan.length, Scan.MOST_HOISTED_VALUES):
        yield "a value inside the body would take too much memory for all steps at once"
