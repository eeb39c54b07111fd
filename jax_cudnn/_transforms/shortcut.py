"""A quick way to a function's values. Whatever needs more than the values gets the function."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching

from jax_cudnn._transforms import checking, derivatives, mapping
from jax_cudnn._transforms.kernel import Arrays, Function, define_as


def shortcut(quick: Function, function: Function, operands: Arrays) -> Arrays:
    """Runs `quick(*operands)`, which is differentiated, transposed and checked as `function`."""
    if not any(isinstance(operand, jax.core.Tracer) for operand in operands):
        return quick(*operands)
    program = jax.make_jaxpr(quick)(*operands)
    return shortcut_p.bind(*operands, program=program, function=function)


def _evaluate(*operands: jax.Array, program: ClosedJaxpr, **_: Any) -> Arrays:
    return jaxpr_as_fun(program)(*operands)


def _jvp(primals: Arrays, tangents: Sequence[Any], *, function: Function, **_: Any) -> Any:
    return derivatives.push_forward(function, primals, tangents)


def _transpose(cotangents: Sequence[Any], *operands: Any, function: Function, **_: Any) -> Any:
    cotangents = list(map(ad.instantiate_zeros, cotangents))
    return derivatives.transpose_linear(function, operands, cotangents)


def _vmap(
    operands: Arrays, dims: Sequence[int | None], *, program: ClosedJaxpr, function: Function
) -> Any:
    is_mapped = mapping.mapped_results(jaxpr_as_fun(program), operands, dims)
    result_dims = [0 if flag else None for flag in is_mapped]
    quick = jax.vmap(jaxpr_as_fun(program), tuple(dims), result_dims)
    return shortcut(quick, mapping.vmap_only(function, dims, is_mapped), operands), result_dims


shortcut_p = Primitive("jax_cudnn_shortcut")
define_as(shortcut_p, _evaluate)
shortcut_p.def_abstract_eval(lambda *_, program, function: program.out_avals)
ad.primitive_jvps[shortcut_p] = _jvp
ad.primitive_transposes[shortcut_p] = _transpose
batching.primitive_batchers[shortcut_p] = _vmap
checking.check_as(shortcut_p, lambda program, function: function)
