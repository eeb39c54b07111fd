"""Derivatives of kernels: reverse mode by `jax.custom_vjp`, and forward mode by its transpose.

JAX derives both modes from one JVP rule, which can't know which is meant. So the rule emits a
linear primitive that decides later: transposed, it calls the kernel's pullback, and evaluated, the
transpose of that pullback. Either way it needs nothing but the pullback's residuals.
"""

import abc
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, Primitive
from jax.interpreters import ad, batching

from jax_cudnn._transforms.kernel import Arrays, DifferentiableKernel, Function, Kernel, define_as
from jax_cudnn._transforms.x64 import keeping_float64


def differentiate(
    kernel: Kernel,
    placeholder: ClosedJaxpr,
    call: Function,
    primals: Arrays,
    tangents: Sequence[Any],
) -> tuple[Arrays, Sequence[Any]]:
    """The JVP rule of `call`, which runs `kernel`."""
    if not isinstance(kernel, DifferentiableKernel):
        return call(*primals), push_forward(kernel.reference, primals, tangents)[1]

    wanted = tuple(map(moves, tangents))
    with_gradient = jax.custom_vjp(lambda *operands: call(*operands))
    with_gradient.defvjp(
        functools.partial(kernel.forward, wanted), functools.partial(kernel.backward, wanted)
    )
    function = hold_others(with_gradient, wanted, primals)
    results, pullback = jax.vjp(function, *only(wanted, primals))
    jax.eval_shape(pullback, results)  # A fault must show now, while there is still another way.
    residuals, pullback_tree = jax.tree.flatten(pullback)
    types = tuple(jax.typeof(result).to_tangent_aval() for result in results)
    derivative = _Pullback(pullback_tree, types)
    return results, derivative.bind(residuals, only(wanted, tangents), placeholder)


def push_forward(
    function: Function, primals: Arrays, tangents: Sequence[Any]
) -> tuple[Arrays, list[Any]]:
    """`jax.jvp` as a primitive's rule, where tangents may be symbolic zeros."""
    wanted, has_tangent = tuple(map(moves, tangents)), list[bool]()
    probe = jax.custom_jvp(lambda _: ())

    # `jax.jvp` makes a symbolic zero real, and an infinite slope would then turn it into NaN.
    @functools.partial(probe.defjvp, symbolic_zeros=True)
    def note(_: Any, given: Any) -> Any:
        has_tangent.extend(not isinstance(t, SymbolicZero) and moves(t) for t in given[0])
        return (), ()

    def probed(*moving: jax.Array) -> Arrays:
        probe(list(results := hold_others(function, wanted, primals)(*moving)))
        return results

    results, found = jax.jvp(probed, only(wanted, primals), only(wanted, tangents))
    return results, [
        tangent if flag else ad.Zero(jax.typeof(result).to_tangent_aval())
        for result, tangent, flag in itertools.zip_longest(results, found, has_tangent)
    ]


def transpose_kernel(kernel: Kernel, operands: Sequence[Any], cotangents: Arrays) -> list[Any]:
    """A kernel's transpose rule. One with no gradient of its own is a backward pass, so linear."""
    wanted = tuple(map(ad.is_undefined_primal, operands))
    if isinstance(kernel, DifferentiableKernel):
        known = [None if flag else operand for operand, flag in zip(operands, wanted, strict=True)]
        return spread(wanted, only(wanted, kernel.transpose(known, cotangents)))
    function = hold_others(lambda *arrays: tuple(kernel.reference(*arrays)), wanted, operands)
    _, pullback = jax.vjp(function, *(zeros(operand.aval) for operand in only(wanted, operands)))
    return spread(wanted, pullback(tuple(cotangents)))


def transpose_linear(function: Function, operands: Sequence[Any], cotangents: Arrays) -> list[Any]:
    """`jax.linear_transpose` as a primitive's rule."""
    wanted = tuple(map(ad.is_undefined_primal, operands))
    is_float = tuple(map(moves, cotangents))
    linear = hold_others(lambda *arrays: only(is_float, function(*arrays)), wanted, operands)
    like = (zeros(operand.aval) for operand in only(wanted, operands))
    return spread(wanted, jax.linear_transpose(linear, *like)(only(is_float, cotangents)))


def moves(tangent: Any) -> bool:
    return not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0


def zeros(aval: Any) -> jax.Array:
    return ad.instantiate_zeros(ad.Zero(aval))


def only(wanted: tuple[bool, ...], values: Sequence[Any]) -> list[Any]:
    return [value for value, flag in zip(values, wanted, strict=True) if flag]


def spread(
    wanted: tuple[bool, ...], values: Sequence[Any], others: Sequence[Any] | None = None
) -> list[Any]:
    """The inverse of `only`, with the gaps filled from `others`, or with None."""
    rest, others = iter(values), others or [None] * len(wanted)
    return [next(rest) if flag else other for flag, other in zip(wanted, others, strict=True)]


def hold_others(function: Function, wanted: tuple[bool, ...], operands: Sequence[Any]) -> Function:
    """Makes `function` a function of its wanted operands alone."""
    return lambda *moving: function(*spread(wanted, moving, operands))


@dataclasses.dataclass(frozen=True, eq=False)
class Derivative(abc.ABC):
    """A derivative at a point. Its operands are the leaves of its residuals, and then tangents."""

    residual_tree: Any = dataclasses.field(repr=False)
    result_types: tuple[Any, ...] = dataclasses.field(repr=False)

    @abc.abstractmethod
    def push_forward(self, residuals: Any, tangents: Arrays) -> Arrays: ...

    @abc.abstractmethod
    def pull_back(
        self, residuals: Any, cotangents: Sequence[Any], types: Sequence[Any]
    ) -> Sequence[Any]:
        """Returns gradients of these types, or None. Some cotangents may be symbolic zeros."""

    def bind(self, residuals: Arrays, tangents: Arrays, placeholder: ClosedJaxpr) -> Arrays:
        return tangent_p.bind(*residuals, *tangents, derivative=self, placeholder=placeholder)

    def split(self, operands: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
        """Splits the operands into the residuals and the tangents."""
        count = self.residual_tree.num_leaves
        return jax.tree.unflatten(self.residual_tree, operands[:count]), operands[count:]

    @keeping_float64
    def __call__(self, *operands: jax.Array) -> Arrays:
        return list(self.push_forward(*self.split(operands)))


class _Pullback(Derivative):
    def push_forward(self, residuals: Any, tangents: Arrays) -> Arrays:
        return jax.linear_transpose(residuals, tuple(map(zeros, self.result_types)))(
            tuple(tangents)
        )[0]

    def pull_back(
        self, residuals: Any, cotangents: Sequence[Any], types: Sequence[Any]
    ) -> Sequence[Any]:
        return residuals(tuple(map(ad.instantiate_zeros, cotangents)))


def _evaluate(*operands: jax.Array, derivative: Derivative, **_: Any) -> Arrays:
    return derivative(*operands)


@keeping_float64
def _transpose(
    cotangents: Sequence[Any], *operands: Any, derivative: Derivative, **_: Any
) -> list[Any]:
    if all(isinstance(cotangent, ad.Zero) for cotangent in cotangents):
        return [None] * len(operands)
    residuals, tangents = derivative.split(operands)
    is_wanted = list(map(ad.is_undefined_primal, tangents))
    types = [t.aval if flag else jax.typeof(t) for t, flag in zip(tangents, is_wanted, strict=True)]
    gradients = derivative.pull_back(residuals, cotangents, types)
    return [None] * (len(operands) - len(tangents)) + [
        gradient if flag else None for gradient, flag in zip(gradients, is_wanted, strict=True)
    ]


def _jvp(
    primals: Arrays, tangents: Sequence[Any], *, derivative: Derivative, **_: Any
) -> tuple[Any, Any]:
    return push_forward(derivative, primals, tangents)


def _vmap(
    operands: Arrays, dims: Sequence[int | None], *, derivative: Derivative, **_: Any
) -> tuple[Arrays, list[int]]:
    results = jax.vmap(derivative, in_axes=tuple(dims))(*operands)
    return results, [0] * len(results)


# It carries its kernel's placeholder, since it may lower to kernels where no other is left.
tangent_p = Primitive("jax_cudnn_tangent")
define_as(tangent_p, _evaluate)
tangent_p.def_abstract_eval(lambda *_, derivative, placeholder: list(derivative.result_types))
ad.primitive_jvps[tangent_p] = _jvp
ad.primitive_transposes[tangent_p] = _transpose
batching.primitive_batchers[tangent_p] = _vmap
