"""Inlines a body's calls, and restates what a cell can hold only in other words."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jax_cudnn._jax import jaxprs
from jax_cudnn._jax.sources import source_of
from jax_cudnn._scan.hoisting import with_all_digits
from jax_cudnn._scan.ir.body import Body, Node, NotACell, Source, Value

MOST_EQUATIONS = 2000

# `vmap` can't run these on all steps, or gives other numbers.
_STEP_BY_STEP = {
    "pure_callback",
    "ffi_call",
    "custom_vmap_call",
    "rng_bit_generator",
    "rng_uniform",
}


def canonicalize(source: Source) -> Body:
    _check_order_is_free(source.program.jaxpr.eqns)
    body = _inlined(source, ())
    # A carry that comes back as it was, such as a weight, is a constant.
    fixed = [n for n, old in enumerate(body.old) if body.new[n] is old]
    return _inlined(source, fixed) if fixed else body


def _inlined(source: Source, fixed: Sequence[int]) -> Body:
    jaxpr, nodes = source.program.jaxpr, list[Node]()
    given = [Value(variable.aval) for variable in jaxpr.invars]
    constants, old, inputs = jaxprs.split_operands(given, source.constant_count, source.carry_count)
    for n, value in enumerate(old):
        if n not in fixed:
            value.per_step, value.carries = True, 1 << n
    for value in inputs:
        value.per_step = True

    def inline(calls: tuple[JaxprEqn, ...], program: Any, operands: list[Value]) -> list[Value]:
        def apply(equation: JaxprEqn, operands: list[Value]) -> list[Value]:
            if called := _program_for(equation, operands):
                return inline((*calls, equation), called, operands)
            moving = [n for n, operand in enumerate(operands) if operand.per_step]
            side = moving[0] if len(moving) == 1 else None
            exact = with_all_digits(equation, side, source.copies) if moving else equation
            nodes.append(node := Node((*calls, exact), operands, is_narrow=exact is not equation))
            carries = functools.reduce(int.__or__, (operand.carries for operand in operands), 0)
            node.outvars = [Value(v.aval, node, None, bool(moving), carries) for v in exact.outvars]
            return node.outvars

        return jaxprs.interpret(program, operands, apply, lambda c, aval: Value(aval, None, c))

    results = inline((), source.program, given)
    live = jaxprs.live_equations(nodes, results)
    made = [value for node in live for value in node.outvars]
    for letter, values in {"c": constants, "h": old, "x": inputs, "v": made}.items():
        for n, value in enumerate(values):
            value.name = f"{letter}{n}"
    return Body(source, live, constants, old, inputs, results[: len(old)], results[len(old) :])


def _program_for(equation: JaxprEqn, operands: list[Value]) -> Any:
    """A closed jaxpr to inline for an equation, with the same values and derivatives; or None."""
    called = jaxprs.called_program(equation)
    if called and (not jaxprs.has_own_rule(equation) or jaxprs.only_restates_derivative(equation)):
        return called
    if not any(operand.carries for operand in operands):
        return None
    function = _other_words(equation, [operand.per_step for operand in operands])
    return function and jax.make_jaxpr(function)(*jaxprs.operand_types(equation))


def _check_order_is_free(equations: Sequence[JaxprEqn]) -> None:
    """Refuses a body that is too long, or that must run one step at a time."""
    count = 0
    for outer in equations:
        for equation in itertools.chain([outer], jaxprs.inner_equations(outer)):
            if (count := count + 1) > MOST_EQUATIONS:
                raise NotACell(f"the body has more than {MOST_EQUATIONS:,} operations")
            name = equation.primitive.name
            if outer.effects or name in _STEP_BY_STEP or any(map(_is_rbg_key, equation.invars)):
                what = "an effect" if outer.effects else "work that must run step by step"
                raise NotACell(f"the body has {what} ({name} at {source_of([outer])})")


def _is_rbg_key(variable: Any) -> bool:
    dtype = getattr(variable.aval, "dtype", None)
    is_key = dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    return is_key and "rbg" in str(dtype)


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
        case "dynamic_slice" if all(isinstance(index, Literal) for index in equation.invars[1:]):
            places = zip(
                equation.invars[1:], parameters["slice_sizes"], types[0].shape, strict=True
            )
            cuts = tuple(_cut(*place) for place in places)
            return lambda x, *_: x[cuts]
    return None


def _cut(start: Any, size: Any, whole: Any) -> slice:
    """As in `dynamic_slice`, a start is moved so that the slice fits."""
    first = 0 if size == whole else min(max(int(start.val), 0), whole - size)
    return slice(first, first + size)


def _needs_no_matrix(equation: JaxprEqn, per_step: Sequence[bool]) -> bool:
    """Whether a matmul contracts nothing, or gives one number for each vector."""
    contracted, shared = equation.params["dimension_numbers"]
    types = jaxprs.operand_types(equation)
    if not all(jaxprs.is_float(aval) and not aval.sharding.mesh.explicit_axes for aval in types):
        return False
    is_vector = [
        math.prod(size for n, size in enumerate(aval.shape) if n not in (*own, *common)) == 1
        for aval, own, common in zip(types, contracted, shared, strict=True)
    ]
    return not contracted[0] or (all(is_vector) if all(per_step) else is_vector[per_step[0]])


def _multiply_and_sum(equation: JaxprEqn, *operands: jax.Array) -> jax.Array:
    (contracted, shared), (result,) = (
        equation.params["dimension_numbers"],
        jaxprs.result_types(equation),
    )
    last = result.ndim
    factors, start = [], len(shared[0])
    for array, own, common in zip(operands, contracted, shared, strict=True):
        rest = [n for n in range(array.ndim) if n not in (*own, *common)]
        lacking = [n for n in range(len(common), last) if not start <= n < start + len(rest)]
        ordered = array.astype(result.dtype).transpose(*common, *rest, *own)
        factors.append(jax.lax.expand_dims(ordered, lacking))
        start += len(rest)
    product = jnp.multiply(*factors)
    return product.sum(range(last, product.ndim)) if product.ndim > last else product
