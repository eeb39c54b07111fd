"""Walks a program, and exchanges the equations that gain. All others stay the same objects."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from jax_cudnn._accelerate.differentiated import is_backward, is_differentiated
from jax_cudnn._accelerate.rules import convolutions, experimental_lstm, scans
from jax_cudnn._accelerate.rules.final_states import without_stacking
from jax_cudnn._accelerate.rules.scans import FusibleScan
from jax_cudnn._accelerate.tracing import Arguments, Traced, trace
from jax_cudnn._dispatch import has_choice, warn_of_fallback, warn_of_fault
from jax_cudnn._errors import UnsupportedError
from jax_cudnn._jax import editing, jaxprs
from jax_cudnn._notes import notes_on
from jax_cudnn._scan import choice
from jax_cudnn._scan.loop import Loop
from jax_cudnn._transforms.kernel import Function

# Their programs are not ours to change.
_LEFT_CLOSED = {
    *("custom_linear_solve", "linear_call", "custom_vmap_call", "custom_partitioning", "composite"),
    *("pallas_call", "compute_on", "run_state", "remat_opt", "custom_lin", "xla_metadata_call"),
    *("jax_cudnn", "jax_cudnn_choice", "jax_cudnn_loop", "jax_cudnn_shortcut"),
    *("jax_cudnn_tangent",),
}


def rewrite(program: Any, tangent_count: int = 0) -> Any:
    """The same program, if nothing in it gains.

    What depends on the last `tangent_count` operands is left alone, since JAX may transpose it.
    """

    def if_it_gains(jaxpr: Any) -> Any:
        try:
            pruned = jaxprs.pruned(jaxpr)
        except Exception as error:
            warn_of_fallback(RuntimeError(f"it failed to drop the program's dead code: {error!r}"))
            return jaxpr
        values = getattr(program, "consts", ())
        constants = dict(zip(map(id, jaxpr.constvars), values, strict=False))
        rewritten = _Rewriter(constants).rewrite(pruned, tangent_count=tangent_count)
        return jaxpr if rewritten is pruned else rewritten

    return jaxprs.with_jaxpr(program, if_it_gains) if has_choice(None) else program


def _rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        arguments = Arguments.of(args, {})
        traced = trace(function, arguments)
        return Traced(rewrite(traced.program), traced.results)(*arguments.arrays)

    return call


@contextlib.contextmanager
def _or_leaving(equation: JaxprEqn) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warn_of_fault(equation, error)


def _for_hoisted_work(loop: Loop) -> Callable[[Function], Function]:
    """What is moved out of a loop may hold loops and convolutions too."""

    def rewritten(function: Function) -> Function:
        return lambda *arrays: jaxpr_as_fun(rewrite(jax.make_jaxpr(function)(*arrays)))(*arrays)

    held = (e for n in loop.body.nodes for e in (n.equation, *jaxprs.inner_equations(n.equation)))
    may_gain = any(e.primitive.name == "scan" or convolutions.is_convolution(e) for e in held)
    return rewritten if may_gain else lambda function: function


def _hides_loops(equation: JaxprEqn) -> bool:
    """Whether it is a call that a later JAX has brought, with a scan inside."""
    inner = jaxprs.inner_equations(equation)
    return equation.primitive.name not in _LEFT_CLOSED and any(
        e.primitive.name == "scan" for e in inner
    )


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
                before, group, after = scans.take_siblings(equations, cells)
                fused = scans.fused(group, _for_hoisted_work(group[0].loop))
                equations = [*before, fused, *after]
        return equations

    def _visit(self, equation: JaxprEqn, in_derivative: bool) -> JaxprEqn | FusibleScan:
        # What a call of ours has chosen stands, but a scan's body is the user's.
        notes = notes_on(equation)
        is_ours = any(each.operation != "scan" for each in notes)
        if is_ours or is_backward(equation) or jaxprs.has_device_of_its_own(equation):
            return equation
        if convolutions.is_convolution(equation) and not jaxprs.unknown_parameter(equation):
            return convolutions.replaced(equation)
        if lstm := jaxprs.experimental_lstm_of(equation):
            return experimental_lstm.replaced(equation, *lstm)[0]
        is_free = not in_derivative and (not notes or notes[-1].replaced)
        if equation.primitive.name == "scan" and is_free:
            loop = choice.loop_or_reason(equation, is_named=False)
            if not isinstance(loop, str):
                return FusibleScan(equation, loop)
        return self._enter(equation, in_derivative)

    def _enter(self, equation: JaxprEqn, in_derivative: bool) -> JaxprEqn:
        if not jaxprs.holds_programs(equation):
            if _hides_loops(equation):
                raise UnsupportedError(
                    "it can't enter this call, so the loops inside stay as they are"
                )
            return equation
        new = jaxprs.with_programs(equation, lambda jaxpr: self.rewrite(jaxpr, in_derivative))
        if new is not equation and jaxprs.has_own_rule(equation):
            return jaxprs.with_rules(new, rewrite, _rewritten)
        return new
