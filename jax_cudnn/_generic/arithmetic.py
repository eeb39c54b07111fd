"""JAX's pointwise primitives on single elements of any real type, with XLA's results."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jax_cudnn._errors import UnsupportedError
from jax_cudnn._generic.scalars import KEY, Scalar, apply, constant, kind_of, lifted, where
from jax_cudnn._jax import jaxprs

Form = tuple[str, int]  # C++, and about how many instructions it takes in 32 bits

_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OF_ALL: dict[str, Form] = {
    **{name: (f"{{0}} {sign} {{1}}", 1) for name, sign in _COMPARISONS.items()},
    "max": ("Max({0}, {1})", 1),
    "min": ("Min({0}, {1})", 1),
    "clamp": ("Min(Max({1}, {0}), {2})", 2),
    "sign": ("Sign({0})", 3),
    "div": ("Divide({0}, {1})", 8),
}
_LIBRARY = {
    8: "exp exp2",
    20: "acos asin atan cbrt cosh erf expm1 log log1p log2 sinh tanh",
    50: "acosh asinh atanh cos erfc sin tan",
    120: "lgamma",
    1: "ceil floor",
}
_OF_FLOATS: dict[str, Form] = {
    **{name: (f"{name}({{0}})", n) for n, names in _LIBRARY.items() for name in names.split()},
    **dict.fromkeys(("add", "add_any"), ("{0} + {1}", 1)),
    "sub": ("{0} - {1}", 1),
    "mul": ("{0} * {1}", 1),
    "neg": ("-{0}", 1),
    "abs": ("fabs({0})", 1),
    "square": ("{0} * {0}", 1),
    "one_minus_square": ("(1 - {0}) * (1 + {0})", 3),
    "is_finite": ("{0} - {0} == 0", 2),
    "logistic": ("Logistic({0})", 12),
    "sqrt": ("Sqrt({0})", 5),
    "rsqrt": ("InverseSqrt({0})", 5),
    "digamma": ("Digamma({0})", 200),
    "erf_inv": ("erfinv({0})", 30),
    "pow": ("pow({0}, {1})", 70),
    "rem": ("fmod({0}, {1})", 60),
    "atan2": ("atan2({0}, {1})", 50),
}
_OF_BITS: dict[str, Form] = {"and": ("{0} & {1}", 1), "or": ("{0} | {1}", 1)}
_OF_BITS["xor"] = "{0} ^ {1}", 1
# In C++ only unsigned integers wrap around.
_OF_INTEGERS: dict[str, Form] = {
    "add": ("Bits({0}) + Bits({1})", 1),
    "sub": ("Bits({0}) - Bits({1})", 1),
    "mul": ("Bits({0}) * Bits({1})", 1),
    "square": ("Bits({0}) * Bits({0})", 1),
    "neg": ("0 - Bits({0})", 1),
    "abs": ("{0} < 0 ? 0 - Bits({0}) : Bits({0})", 2),
    "not": ("~{0}", 1),
    "rem": ("Remainder({0}, {1})", 20),
    "shift_left": ("ShiftLeft({0}, {1})", 2),
    "shift_right_logical": ("ShiftRight({0}, {1})", 2),
    "shift_right_arithmetic": ("ShiftRightWithSign({0}, {1})", 2),
}
_FORMS = {
    "floats": _OF_ALL | _OF_FLOATS,
    "integers": _OF_ALL | _OF_BITS | _OF_INTEGERS,
    "flags": _OF_ALL | _OF_BITS | {"not": ("!{0}", 1)},
}
# Known indices must stay known, or each use of one becomes a search.
_FOLDS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in (*_COMPARISONS, "add", "sub", "mul", "neg")},
    **{"and": operator.and_, "or": operator.or_, "max": max, "min": min},
    "clamp": lambda low, x, high: min(max(x, low), high),
    "div": lambda a, b: a // b if a >= 0 and b > 0 else None,
    "rem": lambda a, b: a % b if a >= 0 and b > 0 else None,
}
_ROUNDINGS = {"float16": "RoundToHalf({0})", "bfloat16": "RoundToBFloat16({0})"}
_EXACT = {"max", "min", "clamp", "sign", "neg", "abs", "select_n"}
_WITH_PARAMETERS = {"convert_element_type", "bitcast_convert_type", "integer_pow", "round"}
POINTWISE = {*_FORMS["floats"], *_FORMS["integers"], *_WITH_PARAMETERS, "select_n"}


def pointwise(equation: JaxprEqn, *operands: Scalar) -> Scalar:
    name, parameters = jaxprs.name_of(equation), equation.params
    types, result = jaxprs.operand_types(equation), jaxprs.result_type(equation)
    if name == "select_n":
        return _selected(*operands)
    if name == "convert_element_type":
        return converted(operands[0], types[0], result)
    if name == "bitcast_convert_type":
        if types[0].dtype.itemsize != result.dtype.itemsize or result.dtype.itemsize < 4:
            raise UnsupportedError("a bitcast of narrow values")
        return apply(kind_of(result), f"BitCast<{kind_of(result)}>({{0}})", *operands)
    if name == "integer_pow":
        return rounded(_power(operands[0], types[0], parameters["y"]), result)
    if name == "round":
        is_even = parameters["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
        return apply(kind_of(result), "rint({0})" if is_even else "round({0})", *operands)
    if name == "pow":
        operands = operands[0], converted(operands[1], types[1], types[0])
    found = operate(name, types[0], *operands)
    return found if name in _EXACT else rounded(found, result)


def operate(name: str, aval: Any, *operands: Scalar) -> Scalar:
    """Applies a primitive to elements of this type, and leaves a 16-bit result in 32."""
    family = "flags" if aval.dtype == bool else "floats" if jaxprs.is_float(aval) else "integers"
    if name not in _FORMS[family] or str(aval.dtype) == KEY:
        raise UnsupportedError(f"the operation {name} on {family}")
    kind = "bool" if name in _COMPARISONS or name == "is_finite" else kind_of(aval)
    values = [operand.value for operand in operands]
    if name in _FOLDS and None not in values and _holds(aval, value := _FOLDS[name](*values)):
        return constant(value, kind)
    form, instructions = _FORMS[family][name]
    is_slow = aval.dtype.itemsize == 8 and instructions > 3
    return apply(kind, form, *operands, instructions=instructions * (3 if is_slow else 1))


def rounded(scalar: Scalar, aval: Any) -> Scalar:
    form = _ROUNDINGS.get(str(aval.dtype))
    return apply("float", form, scalar, instructions=2) if form else scalar


def converted(scalar: Scalar, old: Any, new: Any) -> Scalar:
    kind = kind_of(new)
    if old.dtype == new.dtype:
        return scalar
    if scalar.value is not None and not jaxprs.is_float(new) and _holds(new, scalar.value):
        return constant(scalar.value, kind)
    saturates = jaxprs.is_float(old) and jnp.issubdtype(new.dtype, jnp.integer)
    form = f"{'Saturate' if saturates else 'Cast'}<{kind}>({{0}})"
    return rounded(scalar if scalar.kind == kind else apply(kind, form, scalar), new)


def _holds(aval: Any, value: int | None) -> bool:
    if value is None or aval.dtype == bool:
        return value in (0, 1)
    return bool(jnp.iinfo(aval.dtype).min <= value <= jnp.iinfo(aval.dtype).max)


def _selected(which: Scalar, *cases: Scalar) -> Scalar:
    if which.kind == "bool":
        return where(which, cases[-1], cases[0])
    found = cases[0]
    for n, case in enumerate(cases[1:]):
        found = where(which > n if which.value is None else which.value > n, case, found)
    return found


def _power(x: Scalar, aval: Any, exponent: int) -> Scalar:
    """Squares and multiplies, as JAX does."""
    multiply, factors = functools.partial(operate, "mul", aval), []
    for bit in reversed(f"{abs(exponent):b}"):
        factors += [x] * int(bit)
        x = multiply(x, x)
    power = functools.reduce(multiply, factors) if factors else lifted(1, x.kind)
    return operate("div", aval, lifted(1, x.kind), power) if exponent < 0 else power
