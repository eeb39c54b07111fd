"""Lays out the body's arrays as a cell's operands, runs it, and puts its results back."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn import _recurrence
from jax_cudnn._recurrence import Fixed, MatmulShape, Operands, Problem
from jax_cudnn._scan.ir import axes
from jax_cudnn._scan.ir.axes import Batched
from jax_cudnn._scan.ir.body import Value
from jax_cudnn._scan.ir.external import Ids
from jax_cudnn._scan.ir.step import Gate, Plane, Recurrence, Result
from jax_cudnn._scan.storage import OuterShape
from jax_cudnn._shapes import Size, is_symbolic, move_in_place, resize_units, typed_like
from jax_cudnn._transforms import per_shard
from jax_cudnn._transforms.kernel import Arrays, Function

_run = jax.jit(_recurrence.run, static_argnums=0)


def run_kernel(
    recurrence: Recurrence,
    problem: Problem,
    steps: Size,
    outer: OuterShape,
    initial: Sequence[jax.Array],
    at_hand: Callable[[Value], jax.Array],
) -> list[jax.Array]:
    """Runs a recurrence. Returns its final carries, and then its outputs at all steps."""
    region, arrays, batches = recurrence.region, [], []
    keys, reached = _keys_read(recurrence), _keys_reached(recurrence)
    for key in keys:
        if isinstance(key, int):
            array, batch = initial[key][None], region.batches[region.cycle.old[key]]
        else:
            array, batch = at_hand(recurrence.narrow.get(key.value, key.value)), key.batch
            array = array if key.value.per_step else array[None]
        # The kernel's zeros would meet the slopes of what made an array that no gradient reaches.
        array = array if key in reached else jax.lax.stop_gradient(array)
        arrays.append(axes.batch_first(array, batch))
        batches.append(batch)

    rank = len(batches[0]) - len(region.members)
    shape = arrays[keys.index(0)].shape[1 : 1 + rank]
    has_batch = [isinstance(key, int) or key.has_sequences(region.members) for key in keys]
    arrays = [
        jnp.broadcast_to(a, (a.shape[0], *shape, *a.shape[1 + rank :])) if flag else a
        for a, flag in zip(arrays, has_batch, strict=True)
    ]

    def one_member(*local: jax.Array) -> Arrays:
        arrays = dict(zip(keys, local, strict=True))
        return _Shard(recurrence, steps, arrays, rank, _outer_rank(recurrence, outer)).run(problem)

    function: Function = one_member
    for n in region.members:
        function = _over_members(function, 1 + n, [batch[n] is not None for batch in batches])
    batch_axes = tuple(1 if flag and rank else None for flag in has_batch)
    results = per_shard(function, arrays, batch_axes, (1,) * len(recurrence.results), rank)

    def as_in_body(value: Value, aval: Any, array: jax.Array) -> jax.Array:
        places = [1 + axis for axis in region.batches[value] if axis is not None]
        return typed_like(aval, jnp.moveaxis(array, range(1, 1 + len(places)), places))

    values = *region.cycle.old, *region.cycle.outputs
    arrays = list(map(as_in_body, values, recurrence.result_types, results))
    return [*(array[0] for array in arrays[: len(initial)]), *arrays[len(initial) :]]


def _outer_rank(recurrence: Recurrence, outer: OuterShape) -> int | None:
    """How many of a member's batch axes lie before time in memory."""
    if outer is None:
        return None
    region, sizes = recurrence.region, [size for size in outer if size != 1]
    first = region.cycle.old[0]
    batch: Any = region.batches[first]
    leading = sorted(range(len(batch)), key=batch.__getitem__)[: len(sizes)]
    if [first.aval.shape[batch[n]] for n in leading] != sizes:
        return None
    return sum(n not in region.members for n in leading)


def _over_members(function: Function, axis: int, has_axis: Sequence[bool]) -> Function:
    """Maps a function over the members. A kernel takes any number of them with the same code."""

    def mapped(*arrays: jax.Array) -> Arrays:
        own = (a if flag else a.squeeze(axis) for a, flag in zip(arrays, has_axis, strict=True))
        return jax.vmap(function, tuple(axis if flag else None for flag in has_axis), axis)(*own)

    return mapped


def _keys_read(recurrence: Recurrence) -> list[Any]:
    """The keys of the arrays that it reads: a carry's number, or a value with its batch axes."""
    return _keys(recurrence, [*recurrence.planes, *itertools.chain.from_iterable(recurrence.gates)])


def _keys_reached(recurrence: Recurrence) -> set[int | Batched]:
    """The keys of the arrays that a gradient reaches, and of the carries."""
    return set(_keys(recurrence, [*recurrence.state, *recurrence.reached]))


def _keys(recurrence: Recurrence, parts: Sequence[Plane | Gate]) -> list[Any]:
    keys: list[Any] = []
    for part in parts:
        if isinstance(part, Gate):
            keys += (row.matrix.key for row in part.rows if row.matrix)
        else:
            keys += recurrence.region.inputs.externals.arrays_for(part.ids)
    return list(dict.fromkeys(keys))


class _Shard:
    """One device's part of one member's batch, which has `rank` axes.

    Its arrays are `[time, *batch, features]`, but with time moved after the `outer` batch axes.
    """

    def __init__(
        self,
        recurrence: Recurrence,
        steps: Size,
        arrays: dict[Any, jax.Array],
        rank: int,
        outer: int | None,
    ) -> None:
        self._recurrence, self._steps, self._time = recurrence, steps, outer or 0
        self._externals = recurrence.region.inputs.externals
        self._batch = arrays[0].shape[1 : 1 + rank]
        inner_batch = math.prod(self._batch[self._time :])
        self._inner_batch = 0 if outer is None or is_symbolic(inner_batch) else inner_batch

        def flattened(array: jax.Array) -> jax.Array:
            array = move_in_place(array, 0, self._time)
            return array.reshape(*array.shape[: 1 + rank], math.prod(array.shape[1 + rank :]))

        self._arrays = {key: flattened(array) for key, array in arrays.items()}

    def run(self, problem: Problem) -> tuple[jax.Array, ...]:
        recurrence, cell = self._recurrence, problem.cell
        sums = iter(recurrence.sums)
        inputs = tuple(
            self._input([next(sums).inputs for _ in range(planes)], dtype or problem.input_dtype)
            for planes, dtype in recurrence.inputs
        )
        biases = [total.biases for total in recurrence.sums[: cell.bias_count]]
        operands = Operands(
            None if inputs else _recurrence.clock(recurrence.heads, self._steps),
            inputs,
            Fixed(
                matrices=tuple(map(self._matrix, recurrence.gates, problem.shapes)),
                scalars=self._scalars() if recurrence.scalars else None,
                constants=self._constants() if recurrence.constants else None,
            ),
            self._added(biases, jnp.float32).reshape(recurrence.heads, 1, -1) if biases else None,
            tuple(self._per_sequence([plane]) for plane in recurrence.state),
        )
        problem = dataclasses.replace(problem, inner_batch=self._inner_batch)
        return self._results(*_run(problem, operands))

    def _results(self, outputs: Arrays, state: Arrays) -> tuple[jax.Array, ...]:
        recurrence, found = self._recurrence, dict[Any, jax.Array]()
        for is_output, arrays in enumerate(([a.swapaxes(1, 2)[:, None] for a in state], outputs)):
            for n, array in enumerate(arrays):
                shape = array.shape[1], *self._batch, recurrence.heads * recurrence.hidden
                found[Result(bool(is_output), n)] = jnp.moveaxis(array, 0, -2).reshape(shape)

        def result(value: Value, aval: Any, ids: Ids) -> jax.Array:
            # Each head's part of a plane is one run.
            pieces = np.split(ids, np.flatnonzero(np.diff(ids) != -1) + 1)
            array = self._externals.gather(
                found, pieces if len(pieces) <= 64 else [ids], aval.dtype
            )
            shape = (n for axis, n in enumerate(aval.shape) if axis not in batches[value])
            return array.reshape(*array.shape[:-1], *shape)

        cycle, batches = recurrence.region.cycle, recurrence.region.batches
        values = *cycle.old, *cycle.outputs
        return tuple(map(result, values, recurrence.result_types, recurrence.results))

    def _input(self, addends: Sequence[Sequence[Plane]], dtype: Any) -> jax.Array:
        is_shared = not self._externals.per_sequence(*(p.ids for part in addends for p in part))
        batch = (1,) * len(self._batch) if is_shared else self._batch
        return self._by_head(self._added(addends, dtype), self._steps, batch)

    def _scalars(self) -> jax.Array:
        array = self._planes(self._recurrence.scalars, jnp.float32, 1)
        return self._by_head(array, self._steps, self._batch)

    def _planes(self, planes: Sequence[Plane | None], dtype: Any, width: int) -> jax.Array:
        """Gathers `[..., heads, planes * width]`, with zeros for a missing plane."""
        heads, present = self._recurrence.heads, [plane for plane in planes if plane]
        if not present:
            return jnp.zeros((1,) * (1 + len(self._batch)) + (heads, len(planes) * width), dtype)
        pieces = [plane.ids[head] for head in range(heads) for plane in present]
        array = self._externals.gather(self._arrays, pieces, dtype)
        array = array.reshape(*array.shape[:-1], heads, array.shape[-1] // heads)
        sizes = [plane.ids.shape[1] for plane in present]
        if sizes == [width] * len(planes):
            return array
        parts = iter(jax.lax.split(array, sizes, axis=-1))

        def widened(plane: Plane | None) -> jax.Array:
            if plane is None:
                return jnp.zeros((*array.shape[:-1], width), dtype)
            if plane.width:
                return resize_units(next(parts), plane.width, width)
            return jnp.broadcast_to(next(parts), (*array.shape[:-1], width))

        return jnp.concatenate(list(map(widened, planes)), axis=-1)

    def _added(self, addends: Sequence[Sequence[Plane]], dtype: Any) -> jax.Array:
        """For each plane, the sum of its addends."""
        layers = list(itertools.zip_longest(*addends)) or [(None,) * len(addends)]
        wide = dtype if len(layers) == 1 else jnp.float32
        arrays = (self._planes(layer, wide, self._recurrence.hidden) for layer in layers)
        return functools.reduce(jnp.add, arrays).astype(dtype)

    def _by_head(self, array: jax.Array, steps: Size, batch: Sequence[Size]) -> jax.Array:
        """Turns `[..., heads, features]` into `[heads, time, batch, 1, features]`."""
        (heads, features), array = array.shape[-2:], move_in_place(array, self._time, 0)
        array = jnp.moveaxis(jnp.broadcast_to(array, (steps, *batch, heads, features)), -2, 0)
        return array.reshape(heads, steps, math.prod(batch), 1, features)

    def _per_sequence(self, planes: Sequence[Plane | None]) -> jax.Array:
        array = self._planes(planes, jnp.float32, self._recurrence.hidden)
        return self._by_head(array, 1, self._batch)[:, :, :, 0]

    def _constants(self) -> jax.Array:
        planes, hidden = self._recurrence.constants, self._recurrence.hidden
        array = self._per_sequence(planes)
        if None not in planes:
            return array
        numbers = np.outer([plane is None for plane in planes], np.arange(hidden))
        return array + numbers.astype(np.float32).reshape(1, 1, 1, -1)

    def _matrix(self, gates: Sequence[Gate], shape: MatmulShape) -> jax.Array:
        def block(head: int, gate: Gate) -> jax.Array:
            row: Any = gate.rows[head]
            places = gate.result.places[head], gate.operand.places[head]
            weights = row.matrix.block(self._arrays, row.head, *places)
            weights = resize_units(weights, gate.result.width, shape.result_units, axis=0)
            weights = resize_units(weights, gate.operand.width, shape.operand_units)
            if gate not in self._recurrence.reached:
                weights = jax.lax.stop_gradient(weights)
            return weights.astype(self._recurrence.dtype)

        heads = self._recurrence.heads
        blocks = jnp.concatenate([block(head, gate) for head in range(heads) for gate in gates])
        return blocks.reshape(heads, 1, -1, shape.operand_units)
