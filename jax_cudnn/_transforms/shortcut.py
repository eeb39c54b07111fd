"""A quick way to a function's values. Whatever needs more than the values gets the function."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching

from jax_cudnn._shapes import Size
from jax_cudnn._transforms import checking, derivatives, mapping
from jax_cudnn._transforms.kernel import Arrays, Function, define_as

# From a program and the size of a `vmap`, to how many items may run at once and the next such rule.
Chunking = Callable[[ClosedJaxpr, Size], tuple[Size, Any]]


def shortcut(
    quick: Function, function: Function, operands: Arrays, chunking: Chunking | None = None
) -> Arrays:
    """Runs `quick(*operands)`, which is differentiated, transposed and checked as `function`."""
    if not any(isinstance(operand, jax.core.Tracer) for operand in operands):
        return quick(*operands)
    program = jax.make_jaxpr(quick)(*operands)
    return shortcut_p.bind(*operands, program=program, function=function, chunking=chunking)


def _evaluate(*operands: jax.Array, program: ClosedJaxpr, **_: Any) -> Arrays:
    return jaxpr_as_fun(program)(*operands)


def _jvp(primals: Arrays, tangents: Sequence[Any], *, function: Function, **_: Any) -> Any:
    return derivatives.push_forward(function, primals, tangents)


def _transpose(cotangents: Sequence[Any], *operands: Any, function: Function, **_: Any) -> Any:
    cotangents = list(map(ad.instantiate_zeros, cotangents))
    return derivatives.transpose_linear(function, operands, cotangents)


def _vmap(
    operands: Arrays,
    dims: Sequence[int | None],
    *,
    program: ClosedJaxpr,
    function: Function,
    chunking: Chunking | None,
) -> Any:
    size = at_once = mapping.size_of(operands, dims)
    is_mapped = mapping.mapped_results(jaxpr_as_fun(program), operands, dims)
    result_dims = [0 if flag else None for flag in is_mapped]
    # A loop can't go along an axis that is sharded explicitly.
    if chunking and size != 0 and not jax.typeof(operands[0]).sharding.mesh.explicit_axes:
        at_once, chunking = chunking(program, size)

    def quick(*operands: jax.Array) -> Arrays:
        if at_once == size:
            return jax.vmap(jaxpr_as_fun(program), tuple(dims), result_dims)(*operands)
        results = mapping.loop(jaxpr_as_fun(program), operands, dims, at_once)
        return [a if flag else a[0] for a, flag in zip(results, is_mapped, strict=True)]

    mapped = mapping.vmap_only(function, dims, is_mapped)
    return shortcut(quick, mapped, operands, chunking), result_dims


shortcut_p = Primitive("jax_cudnn_shortcut")
define_as(shortcut_p, _evaluate)
shortcut_p.def_abstract_eval(lambda *_, program, **__: program.out_avals)
ad.primitive_jvps[shortcut_p] = _jvp
ad.primitive_transposes[shortcut_p] = _transpose
batching.primitive_batchers[shortcut_p] = _vmap
checking.check_as(shortcut_p, lambda function, **_: function)
