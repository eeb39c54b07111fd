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
from jax_cudnn._recurrence import Fixed, MatmulShape, Operands, Problem, stack
from jax_cudnn._recurrence.bridge import Feed
from jax_cudnn._recurrence.stack import StackedLayer
from jax_cudnn._scan.ir import axes
from jax_cudnn._scan.ir.axes import Batch, Batched
from jax_cudnn._scan.ir.body import Value
from jax_cudnn._scan.ir.external import Ids, joined_matrix
from jax_cudnn._scan.ir.step import Gate, Plane, Recurrence, Result
from jax_cudnn._scan.stacks import StackedCell
from jax_cudnn._scan.storage import OuterShape
from jax_cudnn._shapes import Size, is_symbolic, move_in_place, resize_units, typed_like
from jax_cudnn._transforms import per_shard
from jax_cudnn._transforms.kernel import Arrays, Function

_run = jax.jit(_recurrence.run, static_argnums=0)


def run_kernels(
    cells: Sequence[StackedCell],
    problem_of: Callable[[Recurrence], Problem],
    steps: Size,
    outer: OuterShape,
    initial: Sequence[Sequence[jax.Array]],
    at_hand: Callable[[Value], jax.Array],
) -> list[list[jax.Array]]:
    """Runs a recurrence, or a stack.

    Each gives its final carries, and then its outputs at all steps, less one that is handed on.
    """
    region = cells[0].recurrence.region
    rank = len(region.batches[region.cycle.old[0]]) - len(region.members)
    given = [_operands(*pair, rank, at_hand) for pair in zip(cells, initial, strict=True)]
    keys = [(n, key) for n, own in enumerate(given) for key in own]
    arrays, batches, has_batch = zip(*(each for own in given for each in own.values()), strict=True)
    outer_rank = _outer_rank(cells[0].recurrence, outer)
    counts = [len(cell.recurrence.results) - (cell is not cells[-1]) for cell in cells]

    def one_member(*local: jax.Array) -> Arrays:
        own: list[dict[Any, jax.Array]] = [{} for _ in cells]
        for (n, key), array in zip(keys, local, strict=True):
            own[n][key] = array
        pairs = zip(cells, own, strict=True)
        shards = [
            _Shard(cell, problem_of, steps, arrays, rank, outer_rank) for cell, arrays in pairs
        ]
        if cells[-1].matmuls:
            found = stack.run([shard.as_layer() for shard in shards])
        else:
            found = [_run(shards[0].problem, shards[0].operands(shards[0].inputs()))]
        parts = map(_Shard.results, shards, *zip(*found, strict=True), counts)
        return tuple(itertools.chain.from_iterable(parts))

    function: Function = one_member
    for n in region.members:
        function = _over_members(function, 1 + n, [batch[n] is not None for batch in batches])
    batch_axes = tuple(1 if flag and rank else None for flag in has_batch)
    results = iter(per_shard(function, arrays, batch_axes, (1,) * sum(counts), rank))
    return [
        _as_in_body(cell.recurrence, list(itertools.islice(results, count)))
        for cell, count in zip(cells, counts, strict=True)
    ]


def _operands(
    cell: StackedCell,
    initial: Sequence[jax.Array],
    rank: int,
    at_hand: Callable[[Value], jax.Array],
) -> dict[Any, tuple[jax.Array, Batch, bool]]:
    """For each key: its array, batch first, its batch axes, and whether it has sequences."""
    recurrence, region, found = cell.recurrence, cell.recurrence.region, dict[Any, Any]()
    keys = [
        key for key in (*_keys_read(recurrence), cell.mask) if key not in (None, cell.handed_on)
    ]
    reached = _keys_reached(recurrence)
    for key in keys:
        if isinstance(key, int):
            array, batch = initial[key][None], region.batches[region.cycle.old[key]]
        else:
            array, batch = at_hand(recurrence.narrow.get(key.value, key.value)), key.batch
            array = array if key.value.per_step else array[None]
        # The kernel's zeros would meet the slopes of what made an array that no gradient reaches.
        array = array if key in reached else jax.lax.stop_gradient(array)
        found[key] = axes.batch_first(array, batch), batch
    shape = found[0][0].shape[1 : 1 + rank]
    for key, (array, batch) in found.items():
        if has_batch := isinstance(key, int) or key.has_sequences(region.members):
            array = jnp.broadcast_to(array, (array.shape[0], *shape, *array.shape[1 + rank :]))
        found[key] = array, batch, has_batch
    return found


def _as_in_body(recurrence: Recurrence, results: Arrays) -> list[jax.Array]:
    region, carries = recurrence.region, len(recurrence.region.cycle.old)

    def moved(value: Value, aval: Any, array: jax.Array) -> jax.Array:
        places = [1 + axis for axis in region.batches[value] if axis is not None]
        return typed_like(aval, jnp.moveaxis(array, range(1, 1 + len(places)), places))

    values = *region.cycle.old, *region.cycle.outputs
    arrays = list(map(moved, values, recurrence.result_types, results))
    return [*(array[0] for array in arrays[:carries]), *arrays[carries:]]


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
        cell: StackedCell,
        problem_of: Callable[[Recurrence], Problem],
        steps: Size,
        arrays: dict[Any, jax.Array],
        rank: int,
        outer: int | None,
    ) -> None:
        self._stacked, self._recurrence = cell, (recurrence := cell.recurrence)
        self._steps, self._time = steps, outer or 0
        self._externals = recurrence.region.inputs.externals
        self._batch = arrays[0].shape[1 : 1 + rank]
        inner_batch = math.prod(self._batch[self._time :])
        inner_batch = 0 if outer is None or is_symbolic(inner_batch) else inner_batch
        self.problem = dataclasses.replace(problem_of(recurrence), inner_batch=inner_batch)

        def flattened(array: jax.Array) -> jax.Array:
            array = move_in_place(array, 0, self._time)
            return array.reshape(*array.shape[: 1 + rank], math.prod(array.shape[1 + rank :]))

        self._arrays = {key: flattened(array) for key, array in arrays.items()}

    def inputs(self) -> tuple[jax.Array, ...]:
        sums, own_dtype = iter(self._recurrence.sums), self.problem.input_dtype
        return tuple(
            self._input([next(sums).inputs for _ in range(planes)], dtype or own_dtype)
            for planes, dtype in self._recurrence.inputs
        )

    def as_layer(self) -> StackedLayer:
        _, matmuls, handed_on, mask, kept = self._stacked
        if not matmuls:
            return StackedLayer(self.problem, None, self.operands(self.inputs()))

        def as_rows(array: jax.Array) -> jax.Array:
            return self._by_head(array[..., None, :], self._steps, self._batch)

        rows, operand = None, matmuls[0][0].operand
        if not handed_on:
            rows = as_rows(self._externals.gather(self._arrays, [operand], self.problem.dtype))
        matrix = joined_matrix(self._arrays, matmuls)[None, None]
        feed = Feed(rows, matrix, mask=None if mask is None else as_rows(self._arrays[mask]))
        return StackedLayer(self.problem, feed, self.operands((None,)), kept)

    def operands(self, inputs: tuple[Any, ...]) -> Operands:
        recurrence, problem, cell = self._recurrence, self.problem, self.problem.cell
        biases = [total.biases for total in recurrence.sums[: cell.bias_count]]
        return Operands(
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

    def results(self, outputs: Arrays, state: Arrays, count: int) -> tuple[jax.Array, ...]:
        """The first few of the recurrence's results."""
        recurrence, found = self._recurrence, dict[Any, jax.Array]()
        for is_output, arrays in enumerate(([a.swapaxes(1, 2)[:, None] for a in state], outputs)):
            for n, array in enumerate(jax.tree.leaves(arrays)):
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
        return tuple(map(result, values, recurrence.result_types, recurrence.results[:count]))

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
