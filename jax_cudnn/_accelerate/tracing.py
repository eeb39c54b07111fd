"""Traces a function whose arguments and results need not be arrays."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

Test = Callable[[Any], bool]


class Skeleton(NamedTuple):
    """A pytree with None in the place of some leaves, such as its arrays."""

    tree: Any
    leaves: list[Any]

    @classmethod
    def split(cls, value: Any, is_taken: Test) -> tuple[Self, list[Any]]:
        leaves, tree = jax.tree.flatten(value)
        others = [None if is_taken(leaf) else leaf for leaf in leaves]
        return cls(tree, others), list(filter(is_taken, leaves))

    def filled(self, taken: Sequence[Any]) -> Any:
        rest = iter(taken)
        return self.tree.unflatten(next(rest) if leaf is None else leaf for leaf in self.leaves)


class Arguments(NamedTuple):
    skeleton: Skeleton
    arrays: list[Any]

    @classmethod
    def of(cls, args: Any, kwargs: Any, also: tuple[type, ...] = ()) -> Self:
        """Splits the arrays from the arguments. Instances of `also` count as arrays."""
        return cls(*Skeleton.split((args, kwargs), lambda a: is_array(a) or isinstance(a, also)))


@dataclasses.dataclass(frozen=True)
class Traced:
    program: Any  # a closed jaxpr
    results: Skeleton

    def __call__(self, *arrays: Any) -> Any:
        return self.results.filled(list(map(as_array, jaxpr_as_fun(self.program)(*arrays))))


def as_array(result: Any) -> Any:
    """A jaxpr gives its constant results as NumPy's arrays or Python's numbers."""
    return result if isinstance(result, jax.Array | jax.core.Tracer) else jnp.asarray(result)


def is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype == np.bool_ or jnp.issubdtype(value.dtype, jnp.number)
    return isinstance(value, jax.Array | jax.Ref | jax.core.Tracer)


def unbound(f: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """The function and its first arguments. A model that is a pytree becomes one of those."""
    function, owner = (f.__func__, f.__self__) if inspect.ismethod(f) else (type(f).__call__, f)
    return (f, ()) if jax.tree_util.all_leaves([owner]) else (function, (owner,))


def trace(f: Callable[..., Any], arguments: Arguments) -> Traced:
    skeletons = []

    def on_arrays(*arrays: Any) -> list[Any]:
        args, kwargs = arguments.skeleton.filled(arrays)
        results = f(*args, **kwargs)
        skeleton, found = Skeleton.split(results, lambda leaf: isinstance(leaf, jax.core.Tracer))
        skeletons.append(skeleton)
        return found

    on_arrays.__wrapped__ = f  # type: ignore[attr-defined]  # JAX's errors then name `f`
    return Traced(jax.make_jaxpr(on_arrays)(*arguments.arrays), skeletons.pop())
