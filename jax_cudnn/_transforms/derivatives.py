"""Derivatives of kernels: reverse mode by `jax.custom_vjp`, and forward mode by its transpose.

JAX derives both modes from one JVP rule, which can't know which is meant. So the rule emits a
linear primitive that decides later: transposed, it calls the kernel's pullback, and evaluated, the
transpose of that pullback. Either way it needs nothing but the pullback's residuals.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Primitive
from jax.interpreters import ad, batching, mlir

from jax_cudnn._transforms.kernel import Arrays, DifferentiableKernel, Function, Kernel
from jax_cudnn._transforms.widths import keeping_float64


def differentiate(
    kernel: Kernel,
    placeholder: ClosedJaxpr,
    call: Function,
    primals: Arrays,
    tangents: Sequence[Any],
) -> tuple[Arrays, list[Any]]:
    """The JVP rule of `call`, which runs `kernel`."""
    if not isinstance(kernel, DifferentiableKernel):
        return call(*primals), push_forward(kernel.reference, primals, tangents)[1]

    wanted = tuple(map(_moves, tangents))
    with_gradient = jax.custom_vjp(lambda *operands: call(*operands))
    with_gradient.defvjp(
        functools.partial(kernel.forward, wanted), functools.partial(kernel.backward, wanted)
    )
    function = _hold_others(with_gradient, wanted, primals)
    results, pullback = jax.vjp(function, *_only(wanted, primals))
    residuals, pullback_tree = jax.tree.flatten(pullback)
    types = tuple(jax.typeof(each).to_tangent_aval() for each in results)
    derivative = _Derivative(pullback_tree, types)
    operands = (*residuals, *_only(wanted, tangents))
    return results, tangent_p.bind(*operands, derivative=derivative, placeholder=placeholder)


def push_forward(
    function: Function, primals: Arrays, tangents: Sequence[Any]
) -> tuple[Arrays, list[Any]]:
    """`jax.jvp` as a primitive's rule, where tangents may be symbolic zeros."""
    wanted = tuple(map(_moves, tangents))
    results, tangents = jax.jvp(
        _hold_others(function, wanted, primals), _only(wanted, primals), _only(wanted, tangents)
    )
    return results, [
        tangent
        if jnp.issubdtype(result.dtype, jnp.floating)
        else ad.Zero(jax.typeof(result).to_tangent_aval())
        for result, tangent in zip(results, tangents, strict=True)
    ]


def transpose_kernel(kernel: Kernel, operands: Sequence[Any], cotangents: Arrays) -> list[Any]:
    """A kernel's transpose rule. One with no gradient of its own is a backward pass, so linear."""
    wanted = tuple(map(ad.is_undefined_primal, operands))
    if isinstance(kernel, DifferentiableKernel):
        known = [None if moves else each for each, moves in zip(operands, wanted, strict=True)]
        return _spread(wanted, _only(wanted, kernel.transpose(known, cotangents)))
    function = _hold_others(lambda *each: tuple(kernel.reference(*each)), wanted, operands)
    _, pullback = jax.vjp(function, *(_zeros(each.aval) for each in _only(wanted, operands)))
    return _spread(wanted, pullback(tuple(cotangents)))


def transpose_linear(function: Function, operands: Sequence[Any], cotangents: Arrays) -> list[Any]:
    """`jax.linear_transpose` as a primitive's rule."""
    wanted = tuple(map(ad.is_undefined_primal, operands))
    linear = _hold_others(lambda *each: tuple(function(*each)), wanted, operands)
    like = (_zeros(each.aval) for each in _only(wanted, operands))
    return _spread(wanted, jax.linear_transpose(linear, *like)(tuple(cotangents)))


def _moves(tangent: Any) -> bool:
    return not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0


def _zeros(aval: Any) -> jax.Array:
    return ad.instantiate_zeros(ad.Zero(aval))


def _only(wanted: tuple[bool, ...], values: Sequence[Any]) -> list[Any]:
    return [each for each, moves in zip(values, wanted, strict=True) if moves]


def _spread(
    wanted: tuple[bool, ...], values: Sequence[Any], others: Sequence[Any] | None = None
) -> list[Any]:
    """The inverse of `_only`, with the gaps filled from `others`, or with None."""
    rest, others = iter(values), others or [None] * len(wanted)
    return [next(rest) if moves else other for moves, other in zip(wanted, others, strict=True)]


def _hold_others(function: Function, wanted: tuple[bool, ...], operands: Sequence[Any]) -> Function:
    """`function` of its wanted operands alone."""
    return lambda *moving: function(*_spread(wanted, moving, operands))


@dataclasses.dataclass(frozen=True, eq=False)
class _Derivative:
    """A kernel's derivative at a point. Its operands are the residuals, and then the tangents."""

    pullback_tree: Any = dataclasses.field(repr=False)
    result_types: tuple[Any, ...] = dataclasses.field(repr=False)

    def split(self, operands: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
        """The pullback, and the tangents."""
        count = self.pullback_tree.num_leaves
        return jax.tree.unflatten(self.pullback_tree, operands[:count]), operands[count:]

    @keeping_float64
    def __call__(self, *operands: jax.Array) -> Arrays:
        pullback, tangents = self.split(operands)
        like = tuple(map(_zeros, self.result_types))
        return list(jax.linear_transpose(pullback, like)(tuple(tangents))[0])


def _evaluate(*operands: jax.Array, derivative: _Derivative, **_: Any) -> Arrays:
    return derivative(*operands)


@keeping_float64
def _transpose(
    cotangents: Sequence[Any], *operands: Any, derivative: _Derivative, **_: Any
) -> list[Any]:
    pullback, tangents = derivative.split(operands)
    gradients = pullback(tuple(map(ad.instantiate_zeros, cotangents)))
    return [None] * (len(operands) - len(tangents)) + [
        gradient if ad.is_undefined_primal(tangent) else None
        for gradient, tangent in zip(gradients, tangents, strict=True)
    ]


def _jvp(
    primals: Arrays, tangents: Sequence[Any], *, derivative: _Derivative, **_: Any
) -> tuple[Any, Any]:
    return push_forward(derivative, primals, tangents)


def _vmap(
    operands: Arrays, dims: Sequence[int | None], *, derivative: _Derivative, **_: Any
) -> tuple[Arrays, list[int]]:
    results = jax.vmap(derivative, in_axes=tuple(dims))(*operands)
    return results, [0] * len(results)


# It carries its kernel's placeholder, since it may lower to kernels where no other is left.
tangent_p = Primitive("jax_cudnn_tangent")
tangent_p.multiple_results = True
tangent_p.def_impl(_evaluate)
tangent_p.def_abstract_eval(lambda *_, derivative, placeholder: list(derivative.result_types))
ad.primitive_jvps[tangent_p] = _jvp
ad.primitive_transposes[tangent_p] = _transpose
batching.primitive_batchers[tangent_p] = _vmap
mlir.register_lowering(tangent_p, mlir.lower_fun(_evaluate, multiple_results=True))
