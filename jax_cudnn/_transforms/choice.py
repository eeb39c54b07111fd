"""Puts off the choice of an implementation until JAX has shown how a call is used.

`vmap` hides an axis from the function that it maps, and `grad` is no more visible. This primitive
stands for the whole call meanwhile. It notes each `vmap`, and gives way to the chosen program when
it is differentiated or lowered.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
from jax.custom_batching import custom_vmap
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching

from jax_cudnn._dispatch import with_fallback
from jax_cudnn._transforms.checking import check_as
from jax_cudnn._transforms.derivatives import push_forward, transpose_linear
from jax_cudnn._transforms.kernel import Arrays, Function, define_as
from jax_cudnn._transforms.mapping import size_of


class Use(NamedTuple):
    """What JAX's transformations make of a call. Each count is a product of `vmap` sizes."""

    training: bool = False
    batches: Any = 1  # of the data alone, which join the batch
    members: Any = 1  # each with weights of its own
    examples: Any = 1  # of the data alone, but outside `grad`, so each has its own gradients

    @property
    def copies(self) -> Any:
        return self.batches * self.members * self.examples

    def mapped(self, size: Any, maps_weights: bool) -> Self:
        field = "members" if maps_weights else "examples" if self.training else "batches"
        return self._replace(**{field: getattr(self, field) * size})


def run_best(best: Callable[[Use], Function], plain: Function, weights: Any, *data: Any) -> Arrays:
    """Runs `best(use)(weights, *data)`, on pytrees of arrays, once the use is known.

    `plain` is the same in `jax.lax`. It serves `checkify`, and wherever our own code fails. Both
    may be called much later, so they must not read JAX's settings or anything mutable.
    """
    operands, tree = jax.tree.flatten((weights, *data))
    has_x64 = jax.enable_x64.value  # They may run after the caller has left its context.

    def flat(function: Function) -> Function:
        return jax.enable_x64(has_x64)(
            lambda *leaves: list(function(*jax.tree.unflatten(tree, leaves)))
        )

    pending = _Pending(
        lambda use: flat(best(use)), flat(plain), len(jax.tree.leaves(weights)), Use()
    )
    if any(isinstance(operand, jax.core.Tracer) for operand in operands):
        return _bind(pending, operands)
    return best(Use())(weights, *data)


def use_of(equation: JaxprEqn) -> Use:
    """What is known so far of a call's use, if the equation comes from `run_best`."""
    return equation.params["pending"].use if equation.primitive is choice_p else Use()


@dataclasses.dataclass(frozen=True, eq=False)
class _Pending:
    best: Callable[[Use], Function] = dataclasses.field(repr=False)
    plain: Function = dataclasses.field(repr=False)
    weight_count: int  # the first operands are the weights
    use: Use

    def attempt(self, task: Callable[[Function], Any], use: Use) -> Any:
        return with_fallback(lambda: task(self.best(use)), lambda: task(self.plain), "run a call")


def _bind(pending: _Pending, operands: Arrays) -> Arrays:
    program = pending.attempt(lambda function: jax.make_jaxpr(function)(*operands), pending.use)
    return choice_p.bind(*operands, pending=pending, program=program)


def _evaluate(*operands: jax.Array, pending: _Pending, program: ClosedJaxpr) -> Arrays:
    return jaxpr_as_fun(program)(*operands)


def _vmap(
    operands: Arrays, dims: Sequence[int | None], *, pending: _Pending, **_: Any
) -> tuple[Arrays, list[int]]:
    size = size_of(operands, dims)
    maps_weights = any(dim is not None for dim in dims[: pending.weight_count])
    mapped = _Pending(
        lambda use: jax.vmap(pending.best(use), in_axes=tuple(dims)),
        jax.vmap(pending.plain, in_axes=tuple(dims)),
        pending.weight_count,
        pending.use.mapped(size, maps_weights),
    )
    results = _bind(mapped, operands)
    return results, [0] * len(results)


def _use_in_training(pending: _Pending, primals: Arrays) -> Use:
    """Adds the `vmap`s around the derivative, as far out as the nearest `jit` or loop."""
    use = pending.use._replace(training=True)

    @custom_vmap
    def probe(*_: jax.Array) -> tuple[()]:
        return ()

    @probe.def_vmap
    def note(size: Any, is_mapped: list[bool], *operands: jax.Array) -> Any:
        nonlocal use
        use = use.mapped(size, any(is_mapped[: pending.weight_count]))
        return probe(*operands), ()

    probe(*jax.lax.stop_gradient(primals))
    return use


def _jvp(primals: Arrays, tangents: Sequence[Any], *, pending: _Pending, **_: Any) -> Any:
    task = functools.partial(push_forward, primals=primals, tangents=tangents)
    return pending.attempt(task, _use_in_training(pending, primals))


def _transpose(cotangents: Sequence[Any], *operands: Any, pending: _Pending, **_: Any) -> list[Any]:
    cotangents = list(map(ad.instantiate_zeros, cotangents))
    return transpose_linear(pending.best(pending.use._replace(training=True)), operands, cotangents)


choice_p = Primitive("jax_cudnn_choice")
define_as(choice_p, _evaluate)
choice_p.def_abstract_eval(lambda *_, pending, program: program.out_avals)
ad.primitive_jvps[choice_p] = _jvp
ad.primitive_transposes[choice_p] = _transpose
batching.primitive_batchers[choice_p] = _vmap
check_as(choice_p, lambda pending, program: pending.plain)
