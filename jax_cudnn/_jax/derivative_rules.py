"""Traces the rule of a `custom_jvp` or a `custom_vjp`, and tells whether it is linear."""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from jax_cudnn._errors import UnsupportedError
from jax_cudnn._jax import jaxprs

_SCALINGS = {"mul", "div", "dot_general", "conv_general_dilated"}
_COPIES = {"broadcast_in_dim", "convert_element_type", "copy", "pvary"}


def trace_rule(equation: JaxprEqn, moving: Sequence[int]) -> Any:
    if jaxprs.is_reverse_only(equation):
        return trace_derivative(
            equation, moving, lambda f, primals, given: jax.vjp(f, *primals)[1](given)
        )
    return trace_derivative(equation, moving, jax.jvp)


def trace_derivative(
    equation: JaxprEqn, moving: Sequence[int], differentiate: Callable[..., Any]
) -> Any:
    """Traces `differentiate(function, moving operands, tangents or cotangents)`."""
    types = jaxprs.operand_types(equation)

    def derivative(operands: list[jax.Array], given: list[jax.Array]) -> Any:
        def function(*moved: jax.Array) -> list[jax.Array]:
            replaced = dict(enumerate(operands)) | dict(zip(moving, moved, strict=True))
            return jaxprs.evaluate(equation, *replaced.values())

        return differentiate(function, [operands[n] for n in moving], given)

    results = [v.aval.to_tangent_aval() for v in equation.outvars]
    given = results if jaxprs.is_reverse_only(equation) else [types[n] for n in moving]
    try:
        return jax.make_jaxpr(derivative)(types, given)
    except Exception as error:  # the user's own, which `jax.lax.scan` shows only under `grad`
        raise UnsupportedError(f"a function whose derivative raises {error!r}") from None


class _Form(enum.Enum):
    """How a value of the rule depends on the gradient that it is given."""

    ZERO = enum.auto()
    FIXED = enum.auto()
    SCALED = enum.auto()
    OFFSET = enum.auto()  # something else may have been added


def has_linear_rules(equation: JaxprEqn) -> bool:
    """Whether each `custom_vjp` in it may run once, on the sum of all steps' gradients."""
    return all(map(_has_linear_rule, (equation, *jaxprs.inner_equations(equation))))


def _has_linear_rule(equation: JaxprEqn) -> bool:
    if not jaxprs.is_reverse_only(equation):
        return True
    types = jaxprs.operand_types(equation)
    moving = [n for n, aval in enumerate(types) if jaxprs.is_float(aval)]
    if not moving:
        return True

    def transposed(*operands: jax.Array) -> Any:
        primals, cotangents = operands[: len(types)], operands[len(types) :]
        pull_back = functools.partial(jaxpr_as_fun(rule), *primals)
        return jax.linear_transpose(pull_back, *cotangents)(pull_back(*cotangents))

    try:
        rule = trace_rule(equation, moving)
        jax.eval_shape(transposed, *rule.in_avals)
    except Exception:  # JAX has many ways to find no transpose
        return False
    # Transposing overlooks a constant term.
    forms = [_Form.FIXED] * len(types) + [_Form.SCALED] * (len(rule.in_avals) - len(types))
    return set(_forms(rule, forms)) <= {_Form.ZERO, _Form.SCALED}


def _forms(program: Any, operands: Sequence[_Form]) -> list[_Form]:
    def of_constant(value: Any, aval: Any) -> _Form:
        is_number = aval.shape == () and not isinstance(value, jax.core.Tracer)
        return _Form.ZERO if is_number and value == 0 else _Form.FIXED

    return jaxprs.interpret(program, operands, _apply, of_constant)


def _apply(equation: JaxprEqn, operands: list[_Form]) -> list[_Form]:
    if called := jaxprs.called_program(equation):
        return _forms(called, operands)
    name, types = equation.primitive.name, jaxprs.operand_types(equation)
    forms = {form for form, aval in zip(operands, types, strict=True) if jaxprs.is_float(aval)}
    if _Form.OFFSET in forms or ({_Form.SCALED, _Form.FIXED} <= forms and name not in _SCALINGS):
        form = _Form.OFFSET
    elif _Form.SCALED in forms:
        form = _Form.OFFSET if _rounds(equation) else _Form.SCALED
    else:
        form = operands[0] if name in _COPIES else _Form.FIXED
    return [form] * len(equation.outvars)


def _rounds(equation: JaxprEqn) -> bool:
    """JAX takes rounding to be linear, but a rounded sum is not the sum of rounded terms."""
    if equation.primitive.name == "convert_element_type":
        (old,), (new,) = jaxprs.operand_types(equation), jaxprs.result_types(equation)
        return new.dtype.itemsize < old.dtype.itemsize
    return equation.primitive.name == "reduce_precision"
