"""Values that a recurrence reads but that don't depend on it, element by element.

An element is named by a negative number, and stands for all steps and sequences. Arrays here are
`[time, *batch, elements]`, with size 1 along an axis where nothing changes.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn._recurrence.codegen.primitives import operation
from jax_cudnn._scan.body import Value

Ids = np.ndarray


class Matrix(NamedTuple):
    """A constant of the body, as `[heads, results, operands]`."""

    value: Value
    order: tuple[int, ...]
    shape: tuple[int, int, int]
    joins_heads: bool = False  # whether they count as one, with their blocks on its diagonal

    def block(self, arrays: Mapping[Any, jax.Array], head: int, rows: Any, columns: Any) -> Any:
        whole = arrays[self.value].transpose(self.order).reshape(self.shape)
        if self.joins_heads:
            is_own = np.eye(len(whole), dtype=bool)[:, None, :, None]
            whole = jnp.where(is_own, whole[:, :, None], 0).reshape(
                1, -1, len(whole) * self.shape[2]
            )
        return pick(pick(jax.lax.index_in_dim(whole, head, keepdims=False), rows, 0), columns, 1)


class Given(NamedTuple):
    """An array that is at hand."""

    key: Hashable


class Derived(NamedTuple):
    operation: Callable[..., jax.Array]
    operands: Sequence[tuple[Ids, np.dtype]]


class Product(NamedTuple):
    operand: Ids
    matrix: Matrix
    head: int
    columns: np.ndarray
    dtypes: tuple[np.dtype, np.dtype]  # of the operand and the result
    precision: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    recipe: Given | Derived | Product
    start: int
    per_step: bool
    per_sequence: bool


class Known:
    def __init__(self) -> None:
        self._sources: list[Source] = []
        self._starts = [0]

    def add(self, recipe: Any, shape: Sequence[int], per_step: bool, per_sequence: bool) -> Ids:
        start, size = self._starts[-1], math.prod(shape)
        self._sources.append(Source(recipe, start, per_step, per_sequence))
        self._starts.append(start + size)
        return ~np.arange(start, start + size).reshape(shape)

    def add_from(self, recipe: Any, shape: Sequence[int], *operands: Ids) -> Ids:
        return self.add(recipe, shape, self.per_step(*operands), self.per_sequence(*operands))

    def per_step(self, *ids: Ids) -> bool:
        return any(source.per_step for each in ids for source in self._sources_of(each))

    def per_sequence(self, *ids: Ids) -> bool:
        return any(source.per_sequence for each in ids for source in self._sources_of(each))

    def addends(self, ids: Ids) -> list[Ids]:
        """Elements that add up to these."""
        source, *others = self._sources_of(ids)
        if (
            others
            or not isinstance(source.recipe, Derived)
            or source.recipe.operation != operation("add")
        ):
            return [ids]
        parts = (each[~ids - source.start] for each, _ in source.recipe.operands)
        return [addend for part in parts for addend in self.addends(part)]

    def holds_product(self, ids: Ids) -> bool:
        sources = (source for part in self.addends(ids) for source in self._sources_of(part))
        return any(isinstance(source.recipe, Product) for source in sources)

    def arrays_for(self, ids: Ids) -> Iterator[Hashable]:
        """The keys of those that `gather` may read."""
        for recipe in (each.recipe for each in self._sources_of(ids)):
            if isinstance(recipe, Given):
                yield recipe.key
            elif isinstance(recipe, Product):
                yield from (recipe.matrix.value, *self.arrays_for(recipe.operand))
            else:
                yield from (key for each, _ in recipe.operands for key in self.arrays_for(each))

    def gather(self, arrays: Mapping[Any, jax.Array], pieces: Sequence[Ids], dtype: Any) -> Any:
        """The pieces, side by side. Neighbouring products of one operand become one."""
        runs: list[tuple[Source, np.ndarray]] = []
        for piece in pieces:
            numbers = self._numbers(piece)
            ends = np.flatnonzero(np.diff(numbers)) + 1
            for first, ids in zip((0, *ends), np.split(piece, ends), strict=True):
                source = self._sources[numbers[first]]
                places = ~ids - source.start
                if runs and runs[-1][0] is source and runs[-1][1][-1] + 1 == places[0]:
                    places = np.concatenate([runs.pop()[1], places])
                runs.append((source, places))
        groups = itertools.groupby(enumerate(runs), lambda each: _shared_operand(*each))
        taken = [self._take(arrays, [run for _, run in group]).astype(dtype) for _, group in groups]
        return side_by_side(taken)

    def _take(self, arrays: Mapping[Any, jax.Array], runs: list[tuple[Source, Any]]) -> jax.Array:
        recipe, places = runs[0][0].recipe, runs[0][1]
        if isinstance(recipe, Given):
            return pick(arrays[recipe.key], places, -1)
        if isinstance(recipe, Derived):
            operands = (self.gather(arrays, [ids[places]], dtype) for ids, dtype in recipe.operands)
            return recipe.operation(*jnp.broadcast_arrays(*operands))
        products: list[tuple[Any, Any]] = [(source.recipe, rows) for source, rows in runs]
        blocks = [
            each.matrix.block(arrays, each.head, rows, each.columns) for each, rows in products
        ]
        operand = self.gather(arrays, [recipe.operand], recipe.dtypes[0])
        axes = ((operand.ndim - 1,), (1,)), ((), ())
        matrix = jnp.concatenate(blocks)
        return jax.lax.dot_general(operand, matrix, axes, recipe.precision, recipe.dtypes[1])

    def _numbers(self, ids: Ids) -> np.ndarray:
        return np.searchsorted(self._starts, ~ids, side="right") - 1

    def _sources_of(self, ids: Ids) -> list[Source]:
        return [self._sources[n] for n in np.unique(self._numbers(ids))]


def _shared_operand(n: int, run: tuple[Source, Any]) -> Hashable:
    recipe = run[0].recipe
    if not isinstance(recipe, Product):
        return n
    return recipe.operand.tobytes(), recipe.dtypes, recipe.precision, recipe.matrix.value.aval.dtype


def is_regular(places: np.ndarray) -> bool:
    """Whether they rise in even steps along the last axis."""
    steps = np.diff(places)
    return bool(np.all((steps > 0) & (steps == steps[..., :1])))


def pick(array: jax.Array, places: np.ndarray, axis: int) -> jax.Array:
    first, last = int(places[0]), int(places[-1])
    if len(places) == array.shape[axis] and is_regular(places):
        return array
    if is_regular(places):
        stride = (last - first) // max(len(places) - 1, 1) or 1
        return jax.lax.slice_in_dim(array, first, last + 1, stride, axis)
    if np.all(places == first):
        return jnp.repeat(pick(array, places[:1], axis), len(places), axis)
    return jnp.take(array, places, axis, mode="clip")


def side_by_side(arrays: Sequence[jax.Array]) -> jax.Array:
    leading = functools.reduce(jnp.broadcast_shapes, (each.shape[:-1] for each in arrays))
    return jnp.concatenate([jnp.broadcast_to(a, (*leading, a.shape[-1])) for a in arrays], -1)
