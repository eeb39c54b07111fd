"""Derivatives of kernels: reverse mode by `jax.custom_vjp`, forward mode by the reference.

JAX derives both modes from one JVP rule, which can't know which is meant. So the rule emits a
linear primitive that decides later: transposed, it calls the kernel's backward pass, and evaluated,
it takes the reference's JVP.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_cudnn._transforms.kernel import Arrays, DifferentiableKernel, Function, Kernel


def differentiate(
    kernel: Kernel, call: Function, primals: Arrays, tangents: Sequence[Any]
) -> tuple[Arrays, list[Any]]:
    """The JVP rule of `call`, which runs `kernel`."""
    wanted, moving_tangents = _drop_zeros(tangents)
    if not isinstance(kernel, DifferentiableKernel):
        return call(*primals), _push_forward(kernel.reference, wanted, primals, moving_tangents)

    with_gradient = jax.custom_vjp(lambda *operands: call(*operands))
    with_gradient.defvjp(kernel.forward, functools.partial(kernel.backward, wanted))
    function, moving_primals = _hold_others(with_gradient, wanted, primals)
    results, pullback = jax.vjp(function, *moving_primals)
    residuals, pullback_tree = jax.tree.flatten(pullback)
    types = tuple(jax.typeof(each).to_tangent_aval() for each in results)
    derivative = _Derivative(kernel, wanted, pullback_tree, types)
    return results, tangent_p.bind(*residuals, *primals, *moving_tangents, derivative=derivative)


def _drop_zeros(tangents: Sequence[Any]) -> tuple[tuple[bool, ...], Arrays]:
    wanted = tuple(
        not isinstance(each, ad.Zero) and each.dtype != jax.dtypes.float0 for each in tangents
    )
    return wanted, [each for each, moves in zip(tangents, wanted, strict=True) if moves]


def _hold_others(
    function: Function, wanted: tuple[bool, ...], operands: Arrays
) -> tuple[Function, Arrays]:
    """`function` of its wanted operands alone, and those operands."""

    def of_wanted(*moving: jax.Array) -> Arrays:
        rest = iter(moving)
        pairs = zip(operands, wanted, strict=True)
        return function(*(next(rest) if moves else held for held, moves in pairs))

    return of_wanted, [each for each, moves in zip(operands, wanted, strict=True) if moves]


def _push_forward(
    function: Function, wanted: tuple[bool, ...], primals: Arrays, moving_tangents: Arrays
) -> list[Any]:
    of_wanted, moving_primals = _hold_others(function, wanted, primals)
    results, tangents = jax.jvp(of_wanted, list(moving_primals), list(moving_tangents))
    return [
        tangent
        if jnp.issubdtype(result.dtype, jnp.floating)
        else ad.Zero(jax.typeof(result).to_tangent_aval())
        for result, tangent in zip(results, tangents, strict=True)
    ]


@dataclasses.dataclass(frozen=True, eq=False)
class _Derivative:
    """A kernel's derivative at a point. Its operands: residuals, then primals, then tangents."""

    kernel: DifferentiableKernel
    wanted: tuple[bool, ...]
    pullback_tree: Any = dataclasses.field(repr=False)
    result_types: tuple[Any, ...] = dataclasses.field(repr=False)

    def split(self, operands: Sequence[Any]) -> tuple[Sequence[Any], ...]:
        start = self.pullback_tree.num_leaves
        end = start + len(self.wanted)
        return operands[:start], operands[start:end], operands[end:]

    def __call__(self, *operands: jax.Array) -> Arrays:
        _, primals, tangents = self.split(operands)
        return _push_forward(self.kernel.reference, self.wanted, primals, tangents)


def _evaluate(*operands: jax.Array, derivative: _Derivative) -> Arrays:
    return derivative(*operands)


def _transpose(cotangents: Sequence[Any], *operands: Any, derivative: _Derivative) -> list[Any]:
    residuals, primals, tangents = derivative.split(operands)
    pullback = jax.tree.unflatten(derivative.pullback_tree, residuals)
    gradients = pullback(tuple(map(ad.instantiate_zeros, cotangents)))
    return [None] * (len(residuals) + len(primals)) + [
        gradient if ad.is_undefined_primal(tangent) else None
        for gradient, tangent in zip(gradients, tangents, strict=True)
    ]


def _jvp(primals: Arrays, tangents: Sequence[Any], *, derivative: _Derivative) -> tuple[Any, Any]:
    wanted, moving_tangents = _drop_zeros(tangents)
    of_wanted, moving_primals = _hold_others(derivative, wanted, primals)
    return jax.jvp(of_wanted, list(moving_primals), list(moving_tangents))


def _vmap(
    operands: Arrays, dims: Sequence[int | None], *, derivative: _Derivative
) -> tuple[Arrays, list[int]]:
    results = jax.vmap(derivative, in_axes=tuple(dims))(*operands)
    return results, [0] * len(results)


tangent_p = Primitive("jax_cudnn_tangent")
tangent_p.multiple_results = True
tangent_p.def_impl(_evaluate)
tangent_p.def_abstract_eval(lambda *_, derivative: list(derivative.result_types))
ad.primitive_jvps[tangent_p] = _jvp
ad.primitive_transposes[tangent_p] = _transpose
batching.primitive_batchers[tangent_p] = _vmap
mlir.register_lowering(tangent_p, mlir.lower_fun(_evaluate, multiple_results=True))
