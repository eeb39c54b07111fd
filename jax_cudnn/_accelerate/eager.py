"""Accelerates a call outside `jit`, operation by operation, as the function reaches them.

The function runs on the values that it would see in plain JAX, so it may branch on them, print
them and store them anywhere.
"""

import contextlib
import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import linear_util, source_info_util
from jax.extend.core import (
    JaxprEqn,
    find_top_trace,
    jaxpr_as_fun,
    new_jaxpr_eqn,
    no_effects,
    set_current_trace,
)

from jax_cudnn._accelerate import caching
from jax_cudnn._accelerate.calls import Call
from jax_cudnn._accelerate.pinning import Rules
from jax_cudnn._accelerate.rules import convolutions
from jax_cudnn._dispatch import is_debugging
from jax_cudnn._jax import jaxprs
from jax_cudnn._jax.forwarding import Forwarding, is_top_level
from jax_cudnn._notes import notes_on

# An operation that we only hand on takes some 80 µs more, and a fused step saves some 20 µs.
_FREE_OPERATIONS = 32
_STEPS_PER_OPERATION = 4
_MOST_REFERENCES = 100_000  # Each one that the function reaches takes up to 1 µs.

_steps = weakref.WeakKeyDictionary[Any, int]()  # of the loops in each jaxpr that we have rewritten
_of_thread = threading.local()


def run(call: Call) -> None:
    rewriter = _Rewriter(call)
    with _intercepting(rewriter):
        is_small = call.run().size <= _MOST_REFERENCES
    rewriter.rules.check()
    is_cheap = is_small and rewriter.cost <= _FREE_OPERATIONS + rewriter.gain
    call.is_worthwhile = is_cheap and rewriter.gain > 0


def is_running() -> bool:
    """Whether the next operation will reach us anyway, as this call is directly inside another."""
    return isinstance(find_top_trace(()), _Intercepting)


class _Rewriter:
    """Rewrites one call's operations. It counts its cost and its gain in operations."""

    def __init__(self, call: Call) -> None:
        self.cost, self.gain, self.rules = 0.0, 0.0, Rules(call)
        self._call, self._outer_scopes = call, len(source_info_util.current_name_stack().stack)

    def rewritten(self, primitive: Any, operands: Any, parameters: Any) -> caching.Rewritten:
        # The equation has no variables, and only the scopes that the function has entered.
        scopes = source_info_util.current_name_stack()[self._outer_scopes :]
        source = source_info_util.new_source_info().replace(name_stack=scopes)
        equation = new_jaxpr_eqn([], [], primitive, parameters, no_effects, source)
        self._call.is_repeatable &= not _has_effects(equation, operands)
        is_transformed = any(isinstance(operand, jax.core.Tracer) for operand in operands)
        self.cost += not is_transformed  # Under `grad` or `vmap`, JAX's own cost hides ours.
        self._call.has_fast_loop |= any(note.operation != "conv" for note in notes_on(equation))
        may_gain = jaxprs.holds_programs(equation) or convolutions.is_convolution(equation)
        if may_gain and not notes_on(equation) and not is_debugging():
            with self._call.or_going_on():
                make = functools.partial(self._rewrite, equation, operands)
                if function := caching.cached(make, equation, operands):
                    self._note(equation, is_transformed)
                    return function
        return None

    def _note(self, equation: JaxprEqn, is_transformed: bool) -> None:
        gain = _gain_of(equation)
        self.gain += gain
        self._call.has_fast_loop |= gain > 1  # Its rewriting may have been cached.
        # JAX reads a jitted function's rules only when it is new.
        if is_transformed and (equation.primitive.name != "jit" or gain == math.inf):
            for jaxpr in jaxprs.inner_programs(equation):
                self.rules.watch(jaxpr)

    def _rewrite(self, equation: JaxprEqn, operands: Sequence[Any]) -> caching.Rewritten:
        def operation(*operands: Any) -> Any:
            with source_info_util.set_name_stack(equation.source_info.name_stack):
                return equation.primitive.bind(*operands, **equation.params)

        program = jax.make_jaxpr(operation)(*map(jax.typeof, operands))
        if (rewritten := self._call.rewrite(program)) is program:
            return None
        # Another `jit` around the user's own would undo its donation and placement.
        is_jit = equation.primitive.name == "jit" and len(rewritten.eqns) == 1
        return jaxpr_as_fun(rewritten) if is_jit else jax.jit(jaxpr_as_fun(rewritten))


class _Intercepting(Forwarding):
    rewriter: Any = None

    def process_primitive(self, primitive: Any, operands: Any, parameters: Any, /) -> Any:
        with set_current_trace(self.parent_trace):
            if function := self.rewriter.rewritten(primitive, operands, parameters):
                results = function(*operands)
                return results if primitive.multiple_results else results[0]
        return super().process_primitive(primitive, operands, parameters)

    def process_custom_jvp_call(self, primitive: Any, *args: Any, **parameters: Any) -> Any:
        function, *rest = args
        function = _intercepted(function, self.rewriter)
        return super().process_custom_jvp_call(primitive, function, *rest, **parameters)

    def process_custom_vjp_call(self, primitive: Any, *args: Any, **parameters: Any) -> Any:
        function, forward, *rest = args
        functions = _intercepted(function, self.rewriter), _intercepted(forward, self.rewriter)
        return super().process_custom_vjp_call(primitive, *functions, *rest, **parameters)


@contextlib.contextmanager
def _intercepting(rewriter: _Rewriter) -> Iterator[None]:
    trace = _Intercepting()
    if is_top_level():
        # `jit` keeps an entry for each trace that calls it, and searches them one by one.
        trace = vars(_of_thread).setdefault("trace", trace)
    outer, trace.rewriter = trace.rewriter, rewriter
    try:
        with set_current_trace(trace):
            yield
    finally:
        trace.rewriter = outer


@linear_util.transformation2
def _intercepted(function: Callable[..., Any], rewriter: _Rewriter, *args: Any) -> Any:
    with _intercepting(rewriter):
        return function(*args)


def _has_effects(equation: JaxprEqn, operands: Sequence[Any]) -> bool:
    return (
        jaxprs.must_keep_its_place(equation)
        or any(isinstance(operand, jax.Ref) for operand in operands)
        or any(jaxpr.effects for jaxpr in jaxprs.inner_programs(equation))
    )


def _gain_of(equation: JaxprEqn) -> float:
    jaxpr = next(jaxprs.inner_programs(equation), None)
    if jaxpr is None:
        return 1
    if jaxpr in _steps:
        return 1 + _steps[jaxpr] / _STEPS_PER_OPERATION
    equations = equation, *jaxprs.inner_equations(equation)
    _steps[jaxpr] = sum(jaxprs.scan_of(e).length for e in equations if e.primitive.name == "scan")
    return math.inf  # Plain JAX would compile a program that is new, which takes far longer.
