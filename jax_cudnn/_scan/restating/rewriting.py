"""Exchanges a jaxpr's associative scans, and its scans of large broadcasts, for the kernels."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from jax_cudnn._jax import editing, jaxprs
from jax_cudnn._scan.associative.calls import calls_in
from jax_cudnn._scan.associative.steps import core_of_call
from jax_cudnn._scan.ir.body import NotACell
from jax_cudnn._scan.restating import respelling
from jax_cudnn._scan.restating.core import Core, core_of_scan
from jax_cudnn._scan.restating.inlining import inlined, opened, wraps_loop
from jax_cudnn._scan.restating.restate import Restated
from jax_cudnn._scan.restating.surroundings import Surroundings, built_of_smaller, surroundings
from jax_cudnn._shapes import is_symbolic

Rewritten = tuple[list[JaxprEqn], JaxprEqn]  # all the equations, and the new one among them
_STACKS = "it reads or writes each step's state"


def stacks_matrices(equation: JaxprEqn) -> bool:
    """Whether it is a scan with an input or an output that is as large as a matrix state.

    A `jit` of one loop counts too, if it may take or return such an array.
    """
    return _is_stacking_scan(equation) or wraps_loop(equation)


def _is_stacking_scan(equation: JaxprEqn) -> bool:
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
    lengths = {equation.params["length"] for equation in live if _is_stacking_scan(equation)}
    for call in calls_in(live):
        types = (aval for equation in call for aval in jaxprs.operand_types(equation))
        lengths.update(size for aval in types for size in aval.shape)
    return inlined(live, lengths)


def fuse_call(
    equations: Sequence[JaxprEqn], results: Sequence[Any], call: Sequence[JaxprEqn], is_named: bool
) -> Rewritten:
    """Fuses one of `calls_in(equations)`, or raises `NotACell`."""
    core = core_of_call(equations, results, call, is_named)
    if _stacks_states(core, surroundings(equations, results, core, takes_small=True)):
        with contextlib.suppress(NotACell):
            return _spliced(equations, results, core, is_named)
    return _widest(equations, results, core, is_named)


def fuse_scan(equations: Sequence[JaxprEqn], results: Sequence[Any], scan: JaxprEqn) -> Rewritten:
    """Fuses what `stacks_matrices` with the work around it, if no array of all states is left."""
    if scan.primitive.name == "scan":
        core = core_of_scan(scan)
    else:
        equations, core = _out_of_jit(equations, results, scan)
    if _stacks_states(core, surroundings(equations, results, core, takes_small=True)):
        return _spliced(equations, results, core, is_named=False)
    return _widest(equations, results, core, is_named=False)


def _out_of_jit(
    equations: Sequence[JaxprEqn], results: Sequence[Any], jit: JaxprEqn
) -> tuple[list[JaxprEqn], Core]:
    largest = max(aval.size for aval in jaxprs.all_types(jit))

    def is_large(atom: Any) -> bool:
        return not is_symbolic(size := atom.aval.size) and 2 * size > largest

    _require_built(equations, jit.invars, is_large)
    parts = prepared(list(opened(jit)), jit.outvars)
    scans, calls = list(filter(_is_stacking_scan, parts)), list(calls_in(parts))
    found = prepared([p for e in equations for p in (parts if e is jit else [e])], results)
    if not (scans or calls):
        raise NotACell("its loop is out of reach")
    core = core_of_scan(*scans) if scans else core_of_call(found, results, calls[0], is_named=False)
    if not any(map(core.is_large, (*jit.invars, *jit.outvars))):
        raise NotACell("it gains as much inside its jit")
    return found, core


def _require_built(
    equations: Sequence[JaxprEqn], atoms: Iterable[Any], is_large: Callable[[Any], bool]
) -> None:
    """Declines quickly if broadcasts can't make all large inputs, as for most diagonal states."""
    is_built = built_of_smaller(equations, is_large, is_hopeful=True)
    if not all(is_built(id(atom)) for atom in atoms if is_large(atom)):
        raise NotACell(_STACKS)


def _stacks_states(core: Core, around: Surroundings) -> bool:
    return not around.streams or any(core.is_large(timed.atom) for timed in around.streams)


def _spliced(
    equations: Sequence[JaxprEqn], results: Sequence[Any], core: Core, is_named: bool
) -> Rewritten:
    """Takes in splices too. They cost copies and selections, so they must save all large arrays."""
    _require_built(equations, (t.atom for t in core.inputs if t.axis is not None), core.is_large)
    equations = inlined(equations, {core.steps - 1})
    loops = set(map(id, itertools.chain(filter(stacks_matrices, equations), *calls_in(equations))))
    equations = respelling.with_loops_read_apart(equations, results, core, loops)
    around = surroundings(equations, results, core, takes_small=True, takes_splices=True)
    if _stacks_states(core, around):
        raise NotACell(_STACKS)
    equations = respelling.with_steps_built_alone(equations, core, loops, around.before)
    return _widest(equations, results, core, is_named, takes_splices=True)


def _widest(
    equations: Sequence[JaxprEqn],
    results: Sequence[Any],
    core: Core,
    is_named: bool,
    takes_splices: bool = False,
) -> Rewritten:
    widest, narrowest = (
        surroundings(equations, results, core, flag, takes_splices) for flag in (True, False)
    )
    if len(widest.externals) > len(narrowest.externals):
        with contextlib.suppress(NotACell):  # It may have too many operands.
            return _replaced(equations, results, core, widest, is_named)
        widest = narrowest
    return _replaced(equations, results, core, widest, is_named)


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
