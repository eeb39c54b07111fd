"""How primitives treat their operands' axes.

The parameters of primitives that move or contract data are read only here. An axis of size 1 is
never a batch axis.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.lax import Precision

from jax_cudnn._recurrence.codegen.primitives import IDENTITIES
from jax_cudnn._scan.ir.body import Node, NotACell, Value
from jax_cudnn._shapes import is_symbolic

MOVEMENTS = IDENTITIES | {
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "tile"),
    *("slice", "split", "concatenate", "stack", "unstack"),
}
REDUCTIONS = {"reduce_sum", "reduce_max", "reduce_min"}
MOST_ELEMENTS = 1 << 21  # in one sequence's step

Batch = tuple[int | None, ...]  # a value's axis for each of the batch's, or None if it has none


class Dot(NamedTuple):
    """A matmul, seen from one of its operands. The other is its matrix."""

    side: int
    heads: tuple[int, ...]
    rest: tuple[int, ...]
    contracted: tuple[int, ...]
    matrix_order: tuple[int, ...]  # its axes of heads, of results, and then those contracted
    precision: Any


def dot_of(node: Node, side: int) -> Dot:
    contracted, heads = node.equation.params["dimension_numbers"]

    def groups(side: int) -> list[tuple[int, ...]]:
        others = (*heads[side], *contracted[side])
        rest = tuple(n for n in range(node.invars[side].aval.ndim) if n not in others)
        return [tuple(heads[side]), rest, tuple(contracted[side])]

    precision = node.equation.params["precision"] or Precision.DEFAULT
    own_heads, rest, own_contracted = groups(side)
    return Dot(side, own_heads, rest, own_contracted, sum(groups(1 - side), ()), precision)


def reduced_axes(node: Node) -> tuple[int, ...]:
    return tuple(node.equation.params["axes"])


def passed_axes(node: Node, operand: int) -> dict[int, int]:
    """The operand's axes that reach every result whole and unmixed, and where they then are."""
    shape, parameters = node.invars[operand].aval.shape, node.equation.params
    own, rank = range(len(shape)), node.outvars[0].aval.ndim

    def without(*gone: int) -> dict[int, int]:
        return {axis: n for n, axis in enumerate(a for a in own if a not in gone)}

    match node.name:
        case "broadcast_in_dim":
            pairs = dict(enumerate(parameters["broadcast_dimensions"]))
        case "transpose":
            pairs = {axis: n for n, axis in enumerate(parameters["permutation"])}
        case "reshape":
            pairs = _kept_by_reshape(shape, node.outvars[0].aval.shape)
        case "squeeze":
            pairs = without(*parameters["dimensions"])
        case "unstack":
            pairs = without(parameters["axis"])
        case "stack":
            pairs = {axis: axis + (axis >= parameters["axis"]) for axis in own}
        case "dot_general":
            dot = dot_of(node, operand)
            first = rank - len(dot.rest) if operand else len(dot.heads)
            pairs = {axis: first + n for n, axis in enumerate(dot.rest)}
            pairs |= {axis: n for n, axis in enumerate(dot.heads)}
        case name if name in REDUCTIONS:
            pairs = without(*reduced_axes(node))
        case _ if any(value.aval.ndim != rank for value in node.outvars) or len(shape) > rank:
            pairs = {}
        case _:  # NumPy's broadcasting; or a cut or a joint, which changes its axis's size
            pairs = {axis: axis + rank - len(shape) for axis in own}
    return {
        axis: to
        for axis, to in pairs.items()
        if shape[axis] != 1 and all(value.aval.shape[to] == shape[axis] for value in node.outvars)
    }


def _kept_by_reshape(old: Sequence[Any], new: Sequence[Any]) -> dict[int, int]:
    return {
        i: j
        for i, j in np.ndindex(len(old), len(new))
        if old[i] == new[j] and math.prod(old[:i]) == math.prod(new[:j])
    }


class Batched(NamedTuple):
    """A value, with its batch axes."""

    value: Value
    batch: Batch

    @classmethod
    def of_operand(cls, node: Node, operand: int, batch: Batch) -> "Batched":
        """Finds an operand's batch axes, given those of the node's results."""
        back = {to: axis for axis, to in passed_axes(node, operand).items()}
        return cls(node.invars[operand], tuple(None if a is None else back.get(a) for a in batch))

    @property
    def shape(self) -> tuple[int, ...]:
        """Its shape for one sequence."""
        return tuple(1 if n in self.batch else size for n, size in enumerate(self.value.aval.shape))

    def checked_shape(self) -> tuple[int, ...]:
        if is_symbolic(*self.shape):
            raise NotACell("the number of the recurrence's units is symbolic")
        check_size(math.prod(self.shape))
        return self.shape

    def has_sequences(self, members: Sequence[int]) -> bool:
        """Whether it differs between the sequences of one member."""
        return any(axis is not None for n, axis in enumerate(self.batch) if n not in members)

    def __str__(self) -> str:
        return str(self.value)


def check_size(elements: int) -> None:
    if elements > MOST_ELEMENTS:
        raise NotACell(f"a sequence's step works on more than {MOST_ELEMENTS:,} values")


def is_movement(node: Node) -> bool:
    transposes = node.name == "reshape" and node.equation.params["dimensions"] is not None
    return node.name in MOVEMENTS and not transposes


def move(node: Node, operands: Sequence[np.ndarray], batch: Batch) -> list[np.ndarray]:
    """Moves the elements of one sequence as the node does. `batch` is that of its results."""
    x, parameters = operands[0], node.equation.params
    shape = Batched(node.outvars[0], batch).shape
    match node.name:
        case "broadcast_in_dim":
            places = parameters["broadcast_dimensions"]
            x = np.expand_dims(x, tuple(n for n in range(len(shape)) if n not in places))
            return [np.broadcast_to(x, shape)]
        case "transpose":
            return [x.transpose(parameters["permutation"])]
        case "tile":
            return [np.tile(x, parameters["reps"])]
        case "slice":
            strides = parameters["strides"] or (1,) * x.ndim
            cuts = map(slice, parameters["start_indices"], parameters["limit_indices"], strides)
            return [x[tuple(slice(None) if n in batch else cut for n, cut in enumerate(cuts))]]
        case "split":
            return np.split(x, np.cumsum(parameters["sizes"][:-1], dtype=int), parameters["axis"])
        case "unstack":
            return list(map(np.asarray, np.moveaxis(x, parameters["axis"], 0)))
        case "concatenate":
            return [np.concatenate(operands, parameters["dimension"])]
        case "stack":
            return [np.stack(operands, parameters["axis"])]
    return [x.reshape(shape)]


def batch_first(array: jax.Array, batch: Batch) -> jax.Array:
    """Transposes `[time, ...]` to `[time, *batch, ...]`, with size 1 for an axis that it lacks."""
    present = [1 + axis for axis in batch if axis is not None]
    array = jax.numpy.moveaxis(array, present, range(1, 1 + len(present)))
    return jax.lax.expand_dims(array, [1 + n for n, axis in enumerate(batch) if axis is None])
