"""JAX's pointwise primitives on scalars, as C++ and as `jax.lax`.

Their parameters change between releases, so only this file reads them. It refuses what it doesn't
know.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jax_cudnn._errors import UnsupportedError
from jax_cudnn._jax.jaxprs import name_of, operand_types

_TYPES = {"float32": "float", "bool": "bool", "int32": "int"}
_WORKING_DTYPES = {"bool": "bool", "int32": "int32"}
_WORKING_DTYPES |= dict.fromkeys(("float16", "bfloat16", "float32", "float64"), "float32")
_ROUNDINGS = {"float16": "RoundToHalf({0})", "bfloat16": "RoundToBFloat16({0})"}

_OF_ANY_TYPE = {
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "gt": "{0} > {1}",
    "ge": "{0} >= {1}",
    "select_n": "Select({0}, {2}, {1})",
    "stop_gradient": "{0}",
    # Each value is declared with its type, which makes this a conversion.
    "convert_element_type": "{0}",
}
_OF_NUMBERS = {
    "add": "{0} + {1}",
    "add_any": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "neg": "-{0}",
}
_LIBRARY = (
    "acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp2 expm1 floor log log1p log2 "
    "sin sinh tan"
)
_OF_FLOATS = {
    "div": "Divide({0}, {1})",
    "square": "{0} * {0}",
    "one_minus_square": "(1 - {0}) * (1 + {0})",
    "max": "Max({0}, {1})",
    "min": "Min({0}, {1})",
    "clamp": "Min(Max({1}, {0}), {2})",
    "abs": "fabsf({0})",
    "sign": "Select({0} > 0, 1.f, Select({0} < 0, -1.f, {0}))",
    "is_finite": "fabsf({0}) < FromBits(0x7f800000u)",
    "exp": "Exp<kIsExact>({0})",
    "logistic": "Sigmoid<kIsExact>({0})",
    "tanh": "Tanh<kIsExact>({0})",
    "sqrt": "Sqrt({0})",
    "rsqrt": "InverseSqrt({0})",
    "pow": "powf({0}, {1})",
    "rem": "fmodf({0}, {1})",
    "atan2": "atan2f({0}, {1})",
} | {name: f"{name}f({{0}})" for name in _LIBRARY.split()}
_OF_FLAGS = {"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}", "not": "!{0}"}
_FORMS = {
    "float": _OF_ANY_TYPE | _OF_NUMBERS | _OF_FLOATS,
    "int": _OF_ANY_TYPE | _OF_NUMBERS,
    "bool": _OF_ANY_TYPE | _OF_FLAGS,
}
# JAX passes no gradient through these.
FLAT = {"stop_gradient", "eq", "ne", "lt", "le", "gt", "ge", "is_finite"}
FLAT |= {"sign", "floor", "ceil", "round"}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(lax, f"bitwise_{name}") for name in _OF_FLAGS},
    "add_any": lax.add,
    "one_minus_square": lambda x: (1 - x) * (1 + x),
}

# The forms through which a factor can be pulled out.
PRODUCT, ADDITION, DIFFERENCE, NEGATION = (_OF_NUMBERS[n] for n in ("mul", "add", "sub", "neg"))

# These change nothing of a value but its name or its place on a mesh.
IDENTITIES = {"copy", "name", "pvary", "reshard", "mesh_cast", "sharding_constraint"}
# Parameters that the types of the operands and the result already account for.
_IMPLIED = {"weak_type", "sharding"}


class Operation(NamedTuple):
    """A pointwise primitive that a cell can hold. It works on floats in float32."""

    name: str
    form: str  # a C++ expression, with `{0}` and so on for the operands
    parameters: tuple[Any, ...] = ()

    @property
    def is_flat(self) -> bool:
        """Whether JAX passes no gradient through it."""
        is_conversion = self.name == "convert_element_type"
        return self.name in FLAT or (is_conversion and self.parameters[0].kind in "bi")

    def __call__(self, *operands: jax.Array) -> jax.Array:
        if self.form in _ROUNDINGS.values():
            return _rounded(self.parameters[0], operands[0].astype(np.float32))
        return (_FUNCTIONS.get(self.name) or getattr(lax, self.name))(*operands, *self.parameters)


def operation(name: str) -> Operation:
    """The operation of this name on floats. It must have no parameters."""
    return Operation(name, _FORMS["float"][name])


TO_FLOAT = Operation("convert_element_type", "{0}", (np.dtype(np.float32),))


@jax.custom_jvp
def with_slope_of(value: jax.Array, other: jax.Array) -> jax.Array:
    return value


with_slope_of.defjvp(lambda primals, tangents: (with_slope_of(*primals), tangents[1]))


def _rounded(dtype: Any, x: jax.Array) -> jax.Array:
    return with_slope_of(lax.stop_gradient(x).astype(dtype).astype(np.float32), x)


def operation_of(equation: JaxprEqn, rounds: bool = True) -> Operation:
    """Reads a pointwise equation, or raises `UnsupportedError` with a noun phrase for why not."""
    name, parameters = name_of(equation), dict(equation.params)
    kinds = list(map(type_of, operand_types(equation)))
    kind, found = kinds[-1] if kinds else "float", None
    if name == "convert_element_type":
        found = _conversion(operand_types(equation)[0].dtype, parameters.pop("new_dtype"), rounds)
    elif name == "integer_pow" and kind == "float":
        found = _power(parameters.pop("y"))
    elif name == "round":
        method = parameters.pop("rounding_method")
        is_even = method == lax.RoundingMethod.TO_NEAREST_EVEN
        found = Operation(name, "rintf({0})" if is_even else "roundf({0})", (method,))
    elif name == "select_n" and (kinds[0] != "bool" or len(kinds) != 3):
        raise UnsupportedError("a selection by an integer")
    elif name in ("is_finite", "eq") and operand_types(equation)[0].dtype == np.float16:
        raise UnsupportedError("a test that float16's overflow may decide")  # A cell has none.
    elif name in _FORMS[kind] or name == "pow":
        found = Operation(name, _FORMS["float" if name == "pow" else kind][name])
    if found is None:
        of_kind = f" on {kind}s" if name in _FORMS["float"] else ""
        raise UnsupportedError(f"the operation {name}{of_kind}")
    for key, value in parameters.items():
        if value is not None and key not in _IMPLIED:
            raise UnsupportedError(f"the operation {name} with {key}={value}")
    return found


def _conversion(old: np.dtype, new: np.dtype, rounds: bool) -> Operation:
    if rounds and new.name in _ROUNDINGS and old not in (new, np.bool_):
        return Operation("convert_element_type", _ROUNDINGS[new.name], (new,))
    return Operation("convert_element_type", "{0}", (working_dtype(new),))


def _power(exponent: int) -> Operation:
    product = " * ".join(["{0}"] * min(abs(exponent), 9)) or "1.f"
    form = product if exponent >= 0 else f"Divide(1.f, {product})"
    is_short = abs(exponent) <= 8
    return Operation("integer_pow", form if is_short else f"powf({{0}}, {exponent:d})", (exponent,))


def working_dtype(dtype: Any) -> np.dtype:
    """What a cell holds a value of this dtype in."""
    if dtype.name not in _WORKING_DTYPES:
        raise UnsupportedError(f"values of type {dtype}")
    return np.dtype(_WORKING_DTYPES[dtype.name])


def type_of(aval: Any) -> str:
    is_python_int = aval.weak_type and aval.dtype == np.int64
    return "int" if is_python_int else _TYPES[working_dtype(aval.dtype).name]


def constant(value: Any, kind: str) -> str:
    """Writes a literal. A float is a bit pattern, which keeps every digit, infinity and NaN."""
    if kind == "bool":
        return "true" if value else "false"
    if kind == "int":
        return f"({int(value):d})"
    return f"FromBits({np.asarray(value, np.float32).view(np.uint32):#010x}u)"
