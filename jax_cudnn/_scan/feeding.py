"""Lays out the body's arrays as a cell's operands, runs it, and puts its results back."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn import _recurrence
from jax_cudnn._recurrence import Operands, Problem, ProductShape
from jax_cudnn._scan import axes
from jax_cudnn._scan.body import Value
from jax_cudnn._scan.folding import UNIT_NUMBERS
from jax_cudnn._scan.known import Ids
from jax_cudnn._scan.reading import Gate, Plane
from jax_cudnn._scan.staging import Recurrence, Result
from jax_cudnn._shapes import Size, resize_units, typed_like
from jax_cudnn._transforms import per_shard

_run = jax.jit(_recurrence.run, static_argnums=0)


def run(
    recurrence: Recurrence,
    problem: Problem,
    steps: Size,
    initial: Sequence[jax.Array],
    at_hand: Callable[[Value], jax.Array],
) -> list[jax.Array]:
    """The cycle's final carries, and then its outputs at all steps."""
    cycle, batches = recurrence.cycle, recurrence.batches
    batch_shape = tuple(cycle.old[0].aval.shape[axis] for axis in batches[cycle.old[0]])
    arrays, batch_axes = {}, list[int | None]()
    batch: axes.Batch
    reached = _keys_reached(recurrence)
    for key in _keys_read(recurrence):
        if isinstance(key, Value):  # a matrix
            arrays[key], batch = at_hand(key), ()
        else:
            value, batch = (None, batches[cycle.old[key]]) if isinstance(key, int) else key
            array = initial[key] if value is None else at_hand(value)
            arrays[key] = axes.batch_first(
                array if value and value.per_step else array[None], batch
            )
        if key not in reached:  # The kernel's zeros would meet the slopes of what made it.
            arrays[key] = jax.lax.stop_gradient(arrays[key])
        batch_axes.append(1 if any(axis is not None for axis in batch) else None)
        if batch_axes[-1]:
            steps_given, *shape = arrays[key].shape
            whole = steps_given, *batch_shape, *shape[len(batch_shape) :]
            arrays[key] = jnp.broadcast_to(arrays[key], whole)

    def on_shard(*local: jax.Array) -> tuple[jax.Array, ...]:
        return _Shard(recurrence, steps, dict(zip(arrays, local, strict=True))).run(problem)

    values = [*cycle.old, *cycle.outputs]
    results = per_shard(
        on_shard, list(arrays.values()), tuple(batch_axes), (1,) * len(values), len(batch_shape)
    )

    def as_in_body(n: int, value: Value, array: jax.Array) -> jax.Array:
        places = [1 + axis for axis in batches[value] if axis is not None]
        array = jnp.moveaxis(array, range(1, 1 + len(places)), places)
        return typed_like(value.aval, array[0] if n < len(cycle.old) else array)

    return list(map(as_in_body, itertools.count(), values, results))


def _keys_read(recurrence: Recurrence) -> list[Any]:
    """Each is a carry's number, a matrix's value, or a value with its batch axes."""
    of_sums = (plane for each in recurrence.sums for plane in (*each.inputs, *each.biases))
    planes = *recurrence.state, *of_sums, *recurrence.scalars, *recurrence.constants
    keys = (key for each in planes if each for key in recurrence.known.arrays_for(each.ids))
    rows = (row for gates in recurrence.gates for gate in gates for row in gate.rows)
    return list(dict.fromkeys([*keys, *(row.matrix.value for row in rows if row.matrix)]))


def _keys_reached(recurrence: Recurrence) -> set[Any]:
    """Those that a gradient reaches, and the carries."""
    planes = [*recurrence.state, *(p for p in recurrence.reached if isinstance(p, Plane))]
    rows = (row for gate in recurrence.reached if isinstance(gate, Gate) for row in gate.rows)
    keys = (key for plane in planes for key in recurrence.known.arrays_for(plane.ids))
    return {*keys, *(row.matrix.value for row in rows if row.matrix)}


class _Shard:
    """One device's part of the batch."""

    def __init__(self, recurrence: Recurrence, steps: Size, arrays: dict[Any, jax.Array]) -> None:
        self._recurrence, self._steps = recurrence, steps
        rank = len(recurrence.batches[recurrence.cycle.old[0]])
        self._batch = arrays[0].shape[1 : 1 + rank]
        self._arrays = {
            key: array
            if isinstance(key, Value)
            else array.reshape(*array.shape[: 1 + rank], math.prod(array.shape[1 + rank :]))
            for key, array in arrays.items()
        }

    def run(self, problem: Problem) -> tuple[jax.Array, ...]:
        recurrence, cell, steps = self._recurrence, problem.cell, self._steps
        inputs = [each.inputs for each in recurrence.sums[: cell.input_gates]]
        biases = self._added([each.biases for each in recurrence.sums], jnp.float32)
        operands = Operands(
            from_input=self._by_head(self._added(inputs, problem.input_dtype), steps),
            matrices=tuple(map(self._matrix, recurrence.gates, problem.shapes)),
            flags=None,
            biases=biases.reshape(recurrence.heads, 1, -1) if cell.stages else None,
            state=tuple(self._per_sequence([each]) for each in recurrence.state),
            scalars=self._by_head(self._planes(recurrence.scalars, jnp.float32, 1), steps)
            if recurrence.scalars
            else None,
            constants=self._constants() if recurrence.constants else None,
        )
        outputs, state = _run(problem, operands)
        found: dict[Any, jax.Array] = {}
        for is_output, arrays in enumerate(
            ([each.swapaxes(1, 2)[:, None] for each in state], outputs)
        ):
            for n, array in enumerate(arrays):
                shape = array.shape[1], *self._batch, recurrence.heads * recurrence.hidden
                found[Result(bool(is_output), n)] = jnp.moveaxis(array, 0, -2).reshape(shape)

        def result(value: Value, ids: Ids) -> jax.Array:
            # Each head's part of a plane is one run.
            pieces = np.split(ids, np.flatnonzero(np.diff(ids) != -1) + 1)
            array = recurrence.known.gather(
                found, pieces if len(pieces) <= 64 else [ids], value.aval.dtype
            )
            shape = (
                n
                for axis, n in enumerate(value.aval.shape)
                if axis not in recurrence.batches[value]
            )
            return array.reshape(*array.shape[:-1], *shape)

        return tuple(
            map(result, (*recurrence.cycle.old, *recurrence.cycle.outputs), recurrence.results)
        )

    def _planes(self, planes: Sequence[Plane | None], dtype: Any, width: int) -> jax.Array:
        """As `[time, *batch, heads, planes * width]`, with zeros for what is missing."""
        heads, present = self._recurrence.heads, [each for each in planes if each]
        if not present:
            return jnp.zeros((1,) * (1 + len(self._batch)) + (heads, len(planes) * width), dtype)
        pieces = [each.ids[head] for head in range(heads) for each in present]
        array = self._recurrence.known.gather(self._arrays, pieces, dtype)
        array = array.reshape(*array.shape[:-1], heads, array.shape[-1] // heads)
        sizes = [each.ids.shape[1] for each in present]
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
        arrays = (self._planes(each, wide, self._recurrence.hidden) for each in layers)
        return functools.reduce(jnp.add, arrays).astype(dtype)

    def _by_head(self, array: jax.Array, steps: Size) -> jax.Array:
        """From `[time, *batch, heads, features]` to `[heads, time, batch, 1, features]`."""
        heads, features = array.shape[-2:]
        array = jnp.moveaxis(jnp.broadcast_to(array, (steps, *self._batch, heads, features)), -2, 0)
        return array.reshape(heads, steps, math.prod(self._batch), 1, features)

    def _per_sequence(self, planes: Sequence[Plane | None]) -> jax.Array:
        array = self._planes(planes, jnp.float32, self._recurrence.hidden)
        return self._by_head(array, 1)[:, :, :, 0]

    def _constants(self) -> jax.Array:
        planes, hidden = self._recurrence.constants, self._recurrence.hidden
        array = self._per_sequence(planes)
        if UNIT_NUMBERS not in planes:
            return array
        numbers = np.outer([each is UNIT_NUMBERS for each in planes], np.arange(hidden))
        return array + numbers.astype(np.float32).reshape(1, 1, 1, -1)

    def _matrix(self, gates: Sequence[Gate], shape: ProductShape) -> jax.Array:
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
