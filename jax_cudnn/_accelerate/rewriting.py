"""Walks a program, and exchanges the equations that gain. All others stay the same objects."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from jax.extend.core import JaxprEqn

from jax_cudnn import _jaxprs
from jax_cudnn._accelerate import convolutions, editing, experimental_lstm, loops
from jax_cudnn._accelerate.differentiated import is_backward, is_differentiated
from jax_cudnn._accelerate.final_states import without_stacking
from jax_cudnn._accelerate.loops import FusibleScan
from jax_cudnn._accelerate.tracing import Arguments, Traced, trace
from jax_cudnn._dispatch import has_choice, warn_of_fallback
from jax_cudnn._notes import notes_on
from jax_cudnn._scan import choice
from jax_cudnn._sources import source_of


def rewrite(program: Any, tangent_count: int = 0) -> Any:
    """The same program, if nothing in it gains.

    What depends on the last `tangent_count` operands is left alone, since JAX may transpose it.
    """

    def if_it_gains(jaxpr: Any) -> Any:
        pruned = _jaxprs.pruned(jaxpr)
        values = getattr(program, "consts", ())
        constants = dict(zip(map(id, jaxpr.constvars), values, strict=False))
        rewritten = _Rewriter(constants).rewrite(pruned, tangent_count=tangent_count)
        return jaxpr if rewritten is pruned else rewritten

    return _jaxprs.with_jaxpr(program, if_it_gains) if has_choice(None) else program


def _rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        arguments = Arguments.of(args, {})
        traced = trace(function, arguments)
        return Traced(rewrite(traced.program), traced.results)(*arguments.arrays)

    return call


@contextlib.contextmanager
def _or_leaving(equation: JaxprEqn) -> Iterator[None]:
    """The user's program is right as it is, so no fault of ours may stop it."""
    try:
        yield
    except Exception as error:
        where = f"{equation.primitive.name} at {source_of([equation])}"
        warn_of_fallback(RuntimeError(f"it failed to rewrite the {where}: {error!r}"))


class _Rewriter:
    def __init__(self, constants: dict[int, Any]) -> None:
        self._constants = constants
        # A function that is called twice stays one function.
        self.rewrite = functools.cache(self._rewrite)

    def _rewrite(self, jaxpr: Any, in_derivative: bool = False, tangent_count: int = 0) -> Any:
        tangents = jaxpr.invars[len(jaxpr.invars) - tangent_count :]
        linear = set(map(id, editing.downstream(jaxpr.eqns, tangents)))
        equations, cells = [], []
        for equation in jaxpr.eqns:
            new: JaxprEqn | FusibleScan = equation
            if id(equation) not in linear:
                with _or_leaving(equation):
                    new = self._visit(equation, in_derivative or is_differentiated(equation))
            if isinstance(new, FusibleScan):
                cells.append(new)
            equations.append(equation if isinstance(new, FusibleScan) else new)
        equations = self._fuse(equations, jaxpr.outvars, cells)
        is_same = list(map(id, equations)) == list(map(id, jaxpr.eqns))
        return jaxpr if is_same else jaxpr.replace(eqns=equations)

    def _fuse(
        self, equations: list[JaxprEqn], results: Any, cells: list[FusibleScan]
    ) -> list[JaxprEqn]:
        for n, cell in enumerate(cells):
            with _or_leaving(cell.equation):
                if shorter := without_stacking(equations, results, cell, self._constants):
                    equations, cells[n] = shorter
        while cells:
            with _or_leaving(cells[0].equation):
                before, group, after = loops.take_siblings(equations, cells)
                # What was moved out of the loop may hold loops and convolutions too.
                equations = [*before, self._enter(loops.fused(group), False), *after]
        return equations

    def _visit(self, equation: JaxprEqn, in_derivative: bool) -> JaxprEqn | FusibleScan:
        # What a call of ours has chosen stands, but a scan's body is the user's.
        notes = notes_on(equation)
        is_ours = any(each.operation != "scan" for each in notes)
        if is_ours or is_backward(equation) or _jaxprs.has_device_of_its_own(equation):
            return equation
        if convolutions.is_convolution(equation):
            return convolutions.replaced(equation)
        if lstm := _jaxprs.experimental_lstm_of(equation):
            return experimental_lstm.replaced(equation, *lstm)[0]
        is_free = not in_derivative and (not notes or notes[-1].replaced)
        if equation.primitive.name == "scan" and is_free:
            loop = choice.loop_or_reason(equation, is_named=False)
            if not isinstance(loop, str):
                return FusibleScan(equation, loop)
        return self._enter(equation, in_derivative)

    def _enter(self, equation: JaxprEqn, in_derivative: bool) -> JaxprEqn:
        if not _jaxprs.holds_programs(equation):
            return equation
        new = _jaxprs.with_programs(equation, lambda jaxpr: self.rewrite(jaxpr, in_derivative))
        if new is not equation and _jaxprs.has_own_rule(equation):
            return _jaxprs.with_rules(new, rewrite, _rewritten)
        return new
