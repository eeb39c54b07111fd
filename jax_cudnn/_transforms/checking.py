"""Lets `checkify` look into our primitives, which it would otherwise pass over."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive

from jax_cudnn._transforms.kernel import Function

try:  # JAX has no public table of these rules.
    from jax._src.checkify import error_checks
except ImportError:
    error_checks = {}


def check_as(primitive: Primitive, function_of: Callable[..., Function]) -> None:
    """Has a primitive checked as the function that `function_of` makes of its parameters."""

    def rule(*arguments: Any, **parameters: Any) -> Any:
        return _checked(function_of(**parameters), *_split(arguments))

    error_checks[primitive] = rule


def check_results(primitive: Primitive, applies: Callable[..., bool]) -> None:
    """Has a primitive's results checked for NaN, where `applies(**parameters)` is true."""

    def rule(*arguments: Any, **parameters: Any) -> Any:
        context, operands = _split(arguments)
        results, factor = primitive.bind(*operands, **parameters), applies(**parameters)
        # `checkify` looks at what a multiplication gives.
        error, _ = _checked(lambda *given: [a * 1 for a in given if factor], context, results)
        return error, results

    error_checks[primitive] = rule


def _split(arguments: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
    """Splits off what precedes the operands. It varies by release, but ends with the checks."""
    count = next(n for n, given in enumerate(arguments) if isinstance(given, frozenset)) + 1
    return arguments[:count], arguments[count:]


def _checked(function: Function, context: Sequence[Any], operands: Sequence[Any]) -> Any:
    *_, call = jax.make_jaxpr(jax.jit(function))(*operands).eqns
    return error_checks[call.primitive](*context, *operands, **call.params)
