"""The pointwise primitives of a tiled scan: a cell's, and those on complex values."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jax_cudnn._errors import UnsupportedError
from jax_cudnn._jax import jaxprs
from jax_cudnn._jax.sources import is_from_jax
from jax_cudnn._recurrence.codegen import primitives
from jax_cudnn._recurrence.codegen.primitives import Operation

# A cell's own selection hides its condition from the compiler, which here often knows it.
_SELECTION = "{0} ? {2} : {1}"
_OF_COMPLEX = {
    **{name: primitives.operation(name).form for name in ("add", "add_any", "sub", "mul", "neg")},
    "square": "{0} * {0}",
    "exp": "ComplexExp({0})",
    "conj": "Complex{{{0}.real, -{0}.imag}}",
    "real": "{0}.real",
    "imag": "{0}.imag",
    "complex": "Complex{{{0}, {1}}}",
    "select_n": _SELECTION,
    "stop_gradient": "{0}",
}
_OF_INTEGERS = {"max": "{0} > {1} ? {0} : {1}", "min": "{0} < {1} ? {0} : {1}"}
# JAX's own functions with a derivative rule. They can be called again at any shape.
_WITH_RULES: dict[str, Callable[..., Any]] = {"logaddexp": jnp.logaddexp, "relu": jax.nn.relu}
# Each of these takes one instruction.
CHEAP = {"add", "sub", "mul", "neg", "convert_element_type", "select_n", "max", "min", "square"}
CHEAP |= {"conj", "real", "imag", "complex", "stop_gradient", "not", "and", "or", "abs"}
CHEAP |= {"eq", "ne", "lt", "le", "gt", "ge", "add_any"}


def function_of(equation: JaxprEqn, rounds: bool = True) -> Any:
    """A pointwise equation at any shape, on the working dtypes. Equal ones give equal functions.

    Raises:
        UnsupportedError: With a noun phrase for what is in the way.
    """
    if not jaxprs.has_own_rule(equation):
        return operation_of(equation, rounds)
    program = jaxprs.called_program(equation)
    function = _WITH_RULES.get(program.jaxpr.debug_info.func_name.lstrip("_"))
    if not function or not is_from_jax(jaxprs.file_of(program)) or _has_complex(equation):
        raise UnsupportedError("a function with a derivative of its own")
    return function


def operation_of(equation: JaxprEqn, rounds: bool = True) -> Operation:
    name, types = jaxprs.name_of(equation), jaxprs.operand_types(equation)
    if name == "select_n" and types[0].dtype == np.bool_ and len(types) == 3:
        return Operation(name, _SELECTION)
    if name in _OF_INTEGERS and types[0].dtype == np.int32:
        return Operation(name, _OF_INTEGERS[name])
    if not _has_complex(equation):
        return primitives.operation_of(equation, rounds)
    old, new = types[0].dtype.kind, jaxprs.result_types(equation)[0].dtype.kind
    if name == "convert_element_type" and new == "c":
        form = "{0}" if old == "c" else "Complex{{float({0}), 0}}"
        return Operation(name, form, (np.dtype(np.complex64),))
    if name == "convert_element_type" and equation.params["new_dtype"] == np.float32:
        name = "real"
    elif name == "integer_pow" and equation.params["y"] == 2:
        name = "square"
    elif any(v is not None for k, v in equation.params.items() if k != "input_dtype"):
        name += " with a parameter"
    if name not in _OF_COMPLEX or (name == "select_n" and old != "b"):
        raise UnsupportedError(f"the operation {name} on complex values")
    return Operation(name, _OF_COMPLEX[name])


def _has_complex(equation: JaxprEqn) -> bool:
    return any(aval.dtype.kind == "c" for aval in jaxprs.all_types(equation))


def working_dtype(aval: Any) -> np.dtype:
    """What a unit holds a value in."""
    is_python_number = aval.weak_type and aval.shape == ()
    if aval.dtype == np.complex64 or (aval.dtype == np.complex128 and is_python_number):
        return np.dtype(np.complex64)
    if aval.dtype == np.int64 and is_python_number:
        return np.dtype(np.int32)
    if aval.dtype == np.float64 and not is_python_number:
        raise UnsupportedError("values of type float64")
    return primitives.working_dtype(aval.dtype)


def apply(function: Callable[..., Any], *operands: jax.Array) -> jax.Array:
    """Applies a function from `function_of` to operands that broadcast against each other."""
    shape = lax.broadcast_shapes(*map(jnp.shape, operands))
    return function(*(jnp.broadcast_to(operand, shape) for operand in operands))
