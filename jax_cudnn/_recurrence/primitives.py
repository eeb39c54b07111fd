"""JAX's primitives on scalars, as C++.

Their parameters change between releases, so only this file reads them. It refuses what it doesn't
know.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from jax_cudnn._errors import UnsupportedError

_TYPES = {"float32": "float", "bool": "bool"}

_EXPRESSIONS = {
    "add": "{0} + {1}",
    "add_any": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "square": "{0} * {0}",
    "one_minus_square": "(1 - {0}) * (1 + {0})",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "gt": "{0} > {1}",
    "ge": "{0} >= {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "not": "!{0}",
    "select_n": "Select({0}, {2}, {1})",
    "max": "Max({0}, {1})",
    "min": "Min({0}, {1})",
    "abs": "Abs({0})",
    "exp": "Exp({0})",
    "log1p": "Log1p({0})",
    "logistic": "Sigmoid({0})",
    "tanh": "Tanh({0})",
    # Each value is declared with its type, which makes these conversions.
    "convert_element_type": "{0}",
    "broadcast_in_dim": "{0}",
    "copy": "{0}",
    "stop_gradient": "{0}",
}

# The forms through which a factor can be pulled out.
PRODUCT, SUMS = _EXPRESSIONS["mul"], {_EXPRESSIONS[name] for name in ("add", "sub", "neg")}

# Parameters that the types of the operands and the result already account for.
_IMPLIED = {"new_dtype", "weak_type", "shape", "broadcast_dimensions", "sharding"}

# The primitives that only wrap a program, and the parameter that holds it.
_CALLS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


def called_program(equation: JaxprEqn) -> Any:
    """The closed jaxpr that an equation calls, if that is all that it does."""
    parameter = _CALLS.get(equation.primitive.name)
    return parameter and equation.params[parameter]


def with_inner_program(equation: JaxprEqn, rewrite: Callable[[Any], Any]) -> JaxprEqn:
    """Rewrites what a `jit` calls. A function with a derivative of its own is left alone."""
    if equation.primitive.name != "jit":
        return equation
    return equation.replace(params=equation.params | {"jaxpr": rewrite(equation.params["jaxpr"])})


def type_of(aval: Any) -> str:
    if aval.shape != () or aval.dtype.name not in _TYPES:
        raise UnsupportedError(
            f"a cell works on float32 and boolean scalars, got {aval.str_short()}"
        )
    return _TYPES[aval.dtype.name]


def constant(value: Any, kind: str) -> str:
    """As a bit pattern, which keeps every digit, infinity and NaN."""
    if kind == "bool":
        return "true" if value else "false"
    return f"FromBits({np.asarray(value, np.float32).view(np.uint32):#010x}u)"


def form_of(equation: JaxprEqn) -> str:
    """A C++ expression, with `{0}` and so on for the operands."""
    name, parameters = equation.primitive.name, dict(equation.params)
    form = _power(parameters.pop("y")) if name == "integer_pow" else _EXPRESSIONS.get(name)
    if form is None:
        raise UnsupportedError(f"a cell can't hold the operation {name}")
    if unknown := [
        key for key, value in parameters.items() if value is not None and key not in _IMPLIED
    ]:
        raise UnsupportedError(
            f"a cell can't hold {name} with {unknown[0]}={parameters[unknown[0]]}"
        )
    return form


def _power(exponent: int) -> str | None:
    if abs(exponent) > 8:
        return None
    product = " * ".join(["{0}"] * abs(exponent)) or "1"
    return product if exponent >= 0 else f"1 / ({product})"
