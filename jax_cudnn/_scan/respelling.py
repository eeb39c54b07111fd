"""Says an equation in other words, where those are ones that a cell may hold."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jax_cudnn._jax import jaxprs


def respelled(equation: JaxprEqn, per_step: Sequence[bool]) -> Any:
    """A closed jaxpr with the same values and derivatives, or None."""
    function, types = _other_words(equation, per_step), jaxprs.operand_types(equation)
    return function and jax.make_jaxpr(function)(*types)


def _other_words(equation: JaxprEqn, per_step: Sequence[bool]) -> Callable[..., Any] | None:
    types, parameters = jaxprs.operand_types(equation), equation.params
    match jaxprs.name_of(equation):
        case _ if jaxprs.unknown_parameter(equation):
            return None
        case "dot_general" if _needs_no_matrix(equation, per_step):
            return functools.partial(_multiply_and_sum, equation)
        case "select_n" if len(types) == 3 and types[0].dtype != np.bool_:  # a mapped `cond`
            return lambda which, *cases: jax.lax.select_n(which > 0, *cases)
        case "reduce_or" if types[0].dtype == np.bool_:
            return lambda flags: flags.astype(np.float32).sum(parameters["axes"]) > 0
        case "reduce_and" if types[0].dtype == np.bool_:
            return lambda flags: (~flags).astype(np.float32).sum(parameters["axes"]) == 0
        case "dynamic_slice" if all(isinstance(each, Literal) for each in equation.invars[1:]):
            places = zip(
                equation.invars[1:], parameters["slice_sizes"], types[0].shape, strict=True
            )
            cuts = tuple(_cut(*each) for each in places)
            return lambda x, *_: x[cuts]
    return None


def _cut(start: Any, size: Any, whole: Any) -> slice:
    """As in `dynamic_slice`, a start is moved so that the slice fits."""
    first = 0 if size == whole else min(max(int(start.val), 0), whole - size)
    return slice(first, first + size)


def _needs_no_matrix(equation: JaxprEqn, per_step: Sequence[bool]) -> bool:
    """Whether a product contracts nothing, or gives one number for each vector."""
    contracted, shared = equation.params["dimension_numbers"]
    types = jaxprs.operand_types(equation)
    if not all(jaxprs.is_float(each) and not each.sharding.mesh.explicit_axes for each in types):
        return False
    is_vector = [
        math.prod(size for n, size in enumerate(each.shape) if n not in (*own, *common)) == 1
        for each, own, common in zip(types, contracted, shared, strict=True)
    ]
    return not contracted[0] or (all(is_vector) if all(per_step) else is_vector[per_step[0]])


def _multiply_and_sum(equation: JaxprEqn, *operands: jax.Array) -> jax.Array:
    (contracted, shared), (result,) = (
        equation.params["dimension_numbers"],
        jaxprs.result_types(equation),
    )
    last = result.ndim
    factors, start = [], len(shared[0])
    for each, own, common in zip(operands, contracted, shared, strict=True):
        rest = [n for n in range(each.ndim) if n not in (*own, *common)]
        lacking = [n for n in range(len(common), last) if not start <= n < start + len(rest)]
        ordered = each.astype(result.dtype).transpose(*common, *rest, *own)
        factors.append(jax.lax.expand_dims(ordered, lacking))
        start += len(rest)
    product = jnp.multiply(*factors)
    return product.sum(range(last, product.ndim)) if product.ndim > last else product
