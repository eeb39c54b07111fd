"""Lays out the body's arrays as a tiled scan's operands, runs it, and puts its results back."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn._jax import jaxprs
from jax_cudnn._scan.ir.body import Value
from jax_cudnn._scan.ir.tiled import Labels, Operand, TiledRecurrence
from jax_cudnn._scan.launch import Launch
from jax_cudnn._scan.storage import OuterShape
from jax_cudnn._shapes import move_in_place, typed_like
from jax_cudnn._tiled import chunks, passes, tiling
from jax_cudnn._tiled.problem import Problem

_TIME = -1  # the label of time
_FEWEST_UNITS = 16  # of a group, since each group takes whole warps


def run_tiled(
    recurrence: TiledRecurrence,
    launch: Launch,
    scan: jaxprs.Scan,
    outer: OuterShape,
    initial: Sequence[jax.Array],
    at_hand: Callable[[Value], jax.Array],
) -> list[jax.Array]:
    """Runs a recurrence. Returns its final carries, and then its outputs at all steps."""
    layout, step = _Layout(recurrence, outer), recurrence.step
    join, types = recurrence.aligned.partition.body.source.join, step.split(step.program.in_avals)

    def own(operand: Operand, array: jax.Array, aval: Any) -> jax.Array:
        arranged = layout.arranged(jnp.asarray(array, aval.dtype)[None], operand.labels)
        return jnp.broadcast_to(arranged, (*layout.shape, aval.size))

    def stream(operand: Operand, aval: Any) -> jax.Array:
        array = layout.arranged(at_hand(operand.value), operand.labels)
        return array.astype(_stored(array.dtype, aval, array.shape[-2]))

    fixed = [at_hand(operand.value) for operand in recurrence.constants]
    constants = list(map(own, recurrence.constants, fixed, types[0]))
    carries, owners = recurrence.carries, recurrence.owners
    firsts = map(owners.index, range(step.state_count))
    states = [own(carries[n], initial[n], aval) for n, aval in zip(firsts, types[1], strict=True)]
    inputs = list(map(stream, recurrence.inputs, types[2]))

    *groups, units = layout.shape
    pairs = zip(recurrence.outputs, step.output_types, strict=True)
    dtypes = tuple(_stored(output.value.aval.dtype, aval, units) for output, aval in pairs)
    unread = join.size + 1 if join else 0  # An associative scan returns no totals.
    is_read = tuple(n in owners[unread:] for n in range(step.state_count))
    sizes = inputs, math.prod(groups), units, scan.length, launch.copies
    chosen = tiling.choose(step, *sizes, join, is_read)
    settings = layout.time_axis, scan.reverse, chosen, launch.is_named
    problem = Problem(step, dtypes, scan.length, units, *settings)

    operands = *constants, *states, *inputs
    results = (
        chunks.run(problem, join, is_read, *operands) if join else passes.run(problem, *operands)
    )
    finals = (
        layout.restored(results[owners[n]], carries[n])[0] for n in range(unread, len(owners))
    )
    outputs = map(layout.restored, results[len(states) :], recurrence.outputs)
    return [*initial[:unread], *finals, *outputs]


def _stored(dtype: np.dtype, aval: Any, units: int) -> np.dtype:
    """A tile is copied in whole words, so only an even number of 16-bit values stays as it is."""
    return dtype if dtype.itemsize == 2 and units * aval.size % 2 == 0 else aval.dtype


class _Layout:
    """For each axis of the kernel's arrays, the axes of the state that it is made of."""

    def __init__(self, recurrence: TiledRecurrence, outer: OuterShape) -> None:
        self._sizes, row = recurrence.aligned.sizes, recurrence.row
        streams = [operand.labels for operand in (*recurrence.inputs, *recurrence.outputs)]
        order = [n for n in range(len(self._sizes)) if n != row]
        # An array that has all of them knows best in what order they lie in memory.
        orders = ([n for n in labels if n is not None and n != row] for labels in streams)
        order = next((own for own in orders if len(own) == len(order)), order)
        leading = [size for size in outer or () if size != 1]
        is_known = outer is not None and [self._sizes[n] for n in order[: len(leading)]] == leading
        before = len(leading) * is_known
        self._outer_rank = len(outer or ()) * is_known

        units: list[int] = []
        while order:
            is_alike = all((order[-1] in x) == (n in x) for x in streams for n in units)
            is_free = is_alike and len(order) > max(before, 1)
            # Joining axes that an array doesn't both have would broadcast it to the state's size.
            is_needed = self._size(units) < _FEWEST_UNITS and (is_alike or row is None)
            if not is_free and not is_needed:
                break
            units.insert(0, order.pop())
        earlier, later = ([[n] for n in part] for part in (order[:before], order[before:]))
        # There is always a group, for `vmap` to join.
        groups = [*(earlier or [[]]), [_TIME], *later] if is_known else [[_TIME], *(later or [[]])]
        self._axes = [*groups, units, [row] if row is not None else []]
        self.time_axis = groups.index([_TIME])

    @property
    def shape(self) -> tuple[int, ...]:
        """That of a state, without the row."""
        return tuple(map(self._size, self._axes[:-1]))

    def arranged(self, array: jax.Array, labels: Labels) -> jax.Array:
        """Takes an array with time first."""
        steps, place = array.shape[0], min(self._outer_rank, len(labels))
        present = [n for n in (*labels[:place], _TIME, *labels[place:]) if n is not None]
        array = move_in_place(array, 0, place).reshape([self._size([n], steps) for n in present])
        order = [n for axis in self._axes for n in axis]
        array = array.transpose([present.index(n) for n in order if n in present])
        axes = [axis if set(axis) & set(present) else [] for axis in self._axes]
        spread = [n for axis in axes for n in axis]
        places = [at for at, n in enumerate(spread) if n in present]
        array = jax.lax.broadcast_in_dim(array, [self._size([n], steps) for n in spread], places)
        return array.reshape([self._size(axis, steps) for axis in axes])

    def restored(self, array: jax.Array, operand: Operand) -> jax.Array:
        """The inverse of `arranged`. Along an axis that the value lacks, all units agree."""
        (value, labels), steps = operand, array.shape[self.time_axis]
        axes = self._axes if array.shape[-1] > 1 else self._axes[:-1]
        order = [n for axis in axes for n in axis]
        array = array.reshape([self._size([n], steps) for n in order])
        array = array[tuple(slice(None) if n in (_TIME, *labels) else 0 for n in order)]
        place, present = (
            min(self._outer_rank, len(labels)),
            [n for n in order if n in (_TIME, *labels)],
        )
        wanted = *labels[:place], _TIME, *labels[place:]
        array = array.transpose([present.index(n) for n in wanted if n is not None])
        array = array.reshape(*value.aval.shape[:place], steps, *value.aval.shape[place:])
        return typed_like(value.aval, move_in_place(array.astype(value.aval.dtype), place, 0))

    def _size(self, labels: Sequence[int], steps: int = 1) -> int:
        return math.prod(steps if n == _TIME else self._sizes[n] for n in labels)
