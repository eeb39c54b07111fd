"""Exchanges a jaxpr's associative scans, and its scans of large broadcasts, for the kernels."""

import contextlib
from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from jax_cudnn._jax import editing, jaxprs
from jax_cudnn._scan.associative.calls import calls_in
from jax_cudnn._scan.associative.steps import core_of_call
from jax_cudnn._scan.ir.body import NotACell
from jax_cudnn._scan.restating.core import Core, core_of_scan
from jax_cudnn._scan.restating.restate import Restated
from jax_cudnn._scan.restating.surroundings import Surroundings, inlined, surroundings
from jax_cudnn._shapes import is_symbolic

Rewritten = tuple[list[JaxprEqn], JaxprEqn]  # all the equations, and the new one among them


def stacks_matrices(equation: JaxprEqn) -> bool:
    """Whether it is a scan with an input or an output that is as large as a matrix state."""
    if equation.primitive.name != "scan" or jaxprs.unknown_parameter(equation):
        return False
    scan, types = jaxprs.scan_of(equation), jaxprs.result_types(equation)
    streams = *scan.split_operands(jaxprs.operand_types(equation))[2], *types[scan.carry_count :]
    if is_symbolic(*(size for aval in (*streams, *types) for size in aval.shape)):
        return False
    size = max((aval.size for aval in types[: scan.carry_count] if aval.ndim > 1), default=0)
    return scan.length > 1 and any(aval.size == scan.length * size > 0 for aval in streams)


def prepared(equations: Sequence[JaxprEqn], results: Sequence[Any]) -> list[JaxprEqn]:
    """The live equations, with JAX's own functions inlined where they may be on a loop's steps."""
    live = jaxprs.live_equations(equations, results)
    lengths = {equation.params["length"] for equation in live if stacks_matrices(equation)}
    for call in calls_in(live):
        types = (aval for equation in call for aval in jaxprs.operand_types(equation))
        lengths.update(size for aval in types for size in aval.shape)
    return inlined(live, lengths)


def fuse_call(
    equations: Sequence[JaxprEqn], results: Sequence[Any], call: Sequence[JaxprEqn], is_named: bool
) -> Rewritten:
    """Fuses one of `calls_in(equations)`, or raises `NotACell`."""
    core = core_of_call(equations, results, call, is_named)
    widest, narrowest = (surroundings(equations, results, core, flag) for flag in (True, False))
    if len(widest.externals) > len(narrowest.externals):
        with contextlib.suppress(NotACell):  # It may have too many operands.
            return _replaced(equations, results, core, widest, is_named)
        widest = narrowest
    return _replaced(equations, results, core, widest, is_named)


def fuse_scan(equations: Sequence[JaxprEqn], results: Sequence[Any], scan: JaxprEqn) -> Rewritten:
    """Fuses a scan with the work around it, if no array of all steps' states is then left."""
    core = core_of_scan(scan)
    around = surroundings(equations, results, core, takes_small=True)
    streams = [timed for timed in (*around.externals, *around.outputs) if timed.axis is not None]
    if not streams or any(timed.atom.aval.size >= core.all_states for timed in streams):
        raise NotACell("it reads or writes each step's state")
    return _replaced(equations, results, core, around, is_named=False)


def _replaced(
    equations: Sequence[JaxprEqn],
    results: Sequence[Any],
    core: Core,
    around: Surroundings,
    is_named: bool,
) -> Rewritten:
    restated = Restated(core, around, equations, is_named)
    if not (sides := editing.around(equations, restated.replaced)):
        raise NotACell("the work around it can't be moved")
    fused = restated.equation()
    return jaxprs.live_equations([*sides[0], fused, *sides[1]], results), fused
