"""How an equation's axes line up, as in an `einsum`, and the sets of axes that this ties."""

import enum
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from jax_cudnn._errors import UnsupportedError
from jax_cudnn._jax import jaxprs
from jax_cudnn._recurrence.codegen.primitives import IDENTITIES
from jax_cudnn._shapes import is_symbolic
from jax_cudnn._tiled import operations

Indices = tuple[int | None, ...]  # for each axis; None if it has fewer than two elements


class Kind(enum.Enum):
    MOVE = enum.auto()
    POINTWISE = enum.auto()
    SUM = enum.auto()  # of the product of its operands, over the indices that the result lacks


class Signature(NamedTuple):
    kind: Kind
    operands: tuple[Indices, ...]
    result: Indices

    @property
    def indices(self) -> list[int]:
        """The result's, and then those that are summed."""
        listed = (n for indices in (self.result, *self.operands) for n in indices)
        return [n for n in dict.fromkeys(listed) if n is not None]

    @property
    def summed(self) -> list[int]:
        return [n for n in self.indices if n not in self.result]


def signature_of(equation: JaxprEqn) -> Signature:
    """Raises `UnsupportedError`, with a noun phrase, if no unit of a tiled scan can run it."""
    name, parameters = jaxprs.name_of(equation), equation.params
    types, results = jaxprs.operand_types(equation), jaxprs.result_types(equation)
    if len(results) != 1 or not types or equation.effects or jaxprs.unknown_parameter(equation):
        raise UnsupportedError(f"the operation {name}")
    for aval in (*types, *results):
        if not hasattr(aval, "weak_type") or is_symbolic(*aval.shape):
            raise UnsupportedError("an array whose size is not known")
        operations.working_dtype(aval)
    kind, result, rank = Kind.MOVE, results[0], results[0].ndim
    places: Sequence[Iterable[int]]
    if name == "broadcast_in_dim":
        places = [parameters["broadcast_dimensions"]]
    elif name == "transpose":
        places = [map(parameters["permutation"].index, range(rank))]
    elif name in {*IDENTITIES, "squeeze"} or (name == "reshape" and not parameters["dimensions"]):
        places = [_kept_axes(types[0].shape, result.shape)]
    elif name == "reduce_sum":
        kind, places = Kind.SUM, [_numbered(types[0].ndim, (), parameters["axes"], 0, rank)]
    elif name == "dot_general":
        summed, shared = parameters["dimension_numbers"]
        starts = len(shared[0]), types[0].ndim - len(summed[0])
        sides = zip(types, zip(shared, summed, strict=True), starts, strict=True)
        kind, places = (
            Kind.SUM,
            [_numbered(t.ndim, own, gone, n, rank) for t, (own, gone), n in sides],
        )
    else:
        operations.function_of(equation)
        kind, places = Kind.POINTWISE, [range(rank - t.ndim, rank) for t in types]
    if kind == Kind.SUM and not all(map(jaxprs.is_float, (*types, result))):
        raise UnsupportedError("a sum of integers")
    operands = tuple(map(indices_of, types, places))
    return Signature(kind, operands, indices_of(result, range(rank)))


def indices_of(aval: Any, places: Iterable[int]) -> Indices:
    return tuple(n if size > 1 else None for n, size in zip(places, aval.shape, strict=True))


def _kept_axes(old: Sequence[int], new: Sequence[int]) -> list[int]:
    if [size for size in old if size > 1] != [size for size in new if size > 1]:
        raise UnsupportedError("a reshape that splits or joins axes")
    places = (n for n, size in enumerate(new) if size > 1)
    return [next(places) if size > 1 else -1 for size in old]


def _numbered(rank: int, shared: Any, summed: Any, first_free: int, first_summed: int) -> list[int]:
    free = [axis for axis in range(rank) if axis not in (*shared, *summed)]
    lists = (shared, 0), (free, first_free), (summed, first_summed)
    places = {axis: start + n for axes, start in lists for n, axis in enumerate(axes)}
    return [places[axis] for axis in range(rank)]


class Ties:
    """Disjoint sets."""

    def __init__(self, parents: dict[Hashable, Hashable] | None = None) -> None:
        self._parents = dict(parents or {})

    def copy(self) -> "Ties":
        return Ties(self._parents)

    def find(self, key: Hashable) -> Hashable:
        while (parent := self._parents.get(key, key)) != key:
            self._parents[key] = self._parents.get(parent, parent)
            key = parent
        return key

    def join(self, key: Hashable, other: Hashable) -> bool:
        """Returns whether they were apart. The set keeps the name of the first one's."""
        first, second = self.find(key), self.find(other)
        self._parents[second] = first
        return first != second

    def join_axes(self, equation: Hashable, indices: Indices, value: Hashable) -> None:
        """Ties each `(value, axis)` to its `(equation, index)`."""
        for axis, index in enumerate(indices):
            if index is not None:
                self.join((equation, index), (value, axis))

    def labels(self, value: Hashable, shape: Sequence[int]) -> tuple[Hashable | None, ...]:
        return tuple(self.find((value, n)) if size > 1 else None for n, size in enumerate(shape))
