"""Looks into the rules of custom derivatives, which JAX traces only when it needs them."""

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jax_cudnn._accelerate.state import State
from jax_cudnn._errors import UnsupportedError
from jax_cudnn._jax import jaxprs
from jax_cudnn._jax.derivative_rules import trace_rule

_PLAIN_PACKAGES = "jax", "jaxlib", "builtins", "enum", "functools"


class RuleError(Exception):
    """A custom derivative would not be the same in the jaxpr of the function that calls it."""

    def __init__(self, equation: JaxprEqn, fault: str) -> None:
        function = jaxprs.called_program(equation).jaxpr.debug_info.func_src_info
        super().__init__(f"the derivative of {function} {fault}.")


def forward_rule(equation: JaxprEqn) -> Any:
    """Traces the part of a rule that JAX runs at the function's call."""
    if not jaxprs.is_reverse_only(equation):
        return trace_rule(equation, _moving(equation))

    def values(*operands: Any) -> Any:
        count = jaxprs.closed_over_count(equation)
        function = functools.partial(jaxprs.evaluate, equation, *operands[:count])
        return jax.vjp(function, *operands[count:])[0]

    return jax.make_jaxpr(values)(*jaxprs.operand_types(equation))


def whole_rule(equation: JaxprEqn) -> list[Any]:
    """Traces all of a rule. Plain JAX wouldn't run it now, so we take back what it does."""
    before = State(equation.params)
    try:
        # A `custom_vjp`'s gradients don't tell which value its forward rule returns.
        rule = trace_rule(equation, _moving(equation))
        return [rule, forward_rule(equation)] if jaxprs.is_reverse_only(equation) else [rule]
    finally:
        before.restore()


def are_jax_s_own(functions: Any) -> bool:
    """Whether they reach no code of the user's and no tracer, as `relu` and its rule don't."""

    def is_own(value: Any) -> bool:
        is_function = isinstance(value, types.FunctionType)
        module = value.__globals__.get("__name__", "") if is_function else type(value).__module__
        is_safe = not callable(value) or module.split(".")[0] in _PLAIN_PACKAGES
        return is_safe and not isinstance(value, jax.core.Tracer)

    return all(map(is_own, State(functions).objects))


def _moving(equation: JaxprEqn) -> list[int]:
    """The positions of the operands that can have a derivative."""
    fixed, avals = jaxprs.closed_over_count(equation), jaxprs.operand_types(equation)
    return [n for n in range(fixed, len(avals)) if jaxprs.is_float(avals[n])]


def find_dangling(jaxpr: Any, is_dead: Callable[[Any], bool]) -> RuleError | None:
    """Finds a rule that closes over a tracer that won't last until JAX needs the rule."""
    for equation in with_rules(jaxpr, set()):
        # To run a rule that JAX wouldn't could shift the random numbers that it draws.
        if not any(map(is_dead, State(equation.params).objects)):
            continue
        try:
            dangles = any(is_dead(value) for rule in whole_rule(equation) for value in rule.consts)
        except UnsupportedError as error:
            dangles = isinstance(error.__context__, jax.errors.UnexpectedTracerError)
        if dangles:
            fault = "closes over an array that is traced. Pass it that array as an argument"
            return RuleError(equation, fault)
    return None


def with_rules(jaxpr: Any, seen: set[Any]) -> Iterator[JaxprEqn]:
    """Yields the calls of functions with rules, at any depth, skipping jaxprs that were `seen`."""
    if jaxpr not in seen:
        seen.add(jaxpr)
        for equation in jaxpr.eqns:
            if jaxprs.has_own_rule(equation):
                yield equation
            for inner in jaxprs.inner_programs(equation):
                yield from with_rules(inner, seen)
