"""How primitives treat their operands' axes, and which axes of a recurrence are its batch.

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
from jax_cudnn._scan.body import Node, Value
from jax_cudnn._scan.cut import Cycle
from jax_cudnn._shapes import is_symbolic

MOVEMENTS = IDENTITIES | {
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "tile"),
    *("slice", "split", "concatenate", "stack", "unstack"),
}
REDUCTIONS = {"reduce_sum", "reduce_max", "reduce_min"}

Batch = tuple[int | None, ...]  # a value's axis for each of the batch's, or None if it has none


class Dot(NamedTuple):
    """A product, seen from one of its operands. The other is its matrix."""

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
        return {axis: n for n, axis in enumerate(each for each in own if each not in gone)}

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
        case name if name in REDUCTIONS:
            pairs = without(*reduced_axes(node))
        case _:  # NumPy's broadcasting; or a cut or a joint, which changes its axis's size
            pairs = {axis: axis + rank - len(shape) for axis in own}
    return {
        axis: to
        for axis, to in pairs.items()
        if shape[axis] != 1 and all(each.aval.shape[to] == shape[axis] for each in node.outvars)
    }


def _kept_by_reshape(old: Sequence[Any], new: Sequence[Any]) -> dict[int, int]:
    return {
        i: j
        for i, j in np.ndindex(len(old), len(new))
        if old[i] == new[j] and math.prod(old[:i]) == math.prod(new[:j])
    }


def operand_batch(node: Node, operand: int, batch: Batch) -> Batch:
    """From that of the node's results."""
    back = {to: axis for axis, to in passed_axes(node, operand).items()}
    return tuple(None if axis is None else back.get(axis) for axis in batch)


def example_shape(value: Value, batch: Batch) -> tuple[int, ...]:
    """Its shape for one sequence."""
    return tuple(1 if n in batch else size for n, size in enumerate(value.aval.shape))


def is_movement(node: Node) -> bool:
    transposes = node.name == "reshape" and node.equation.params["dimensions"] is not None
    return node.name in MOVEMENTS and not transposes


def move(node: Node, operands: Sequence[np.ndarray], batch: Batch) -> list[np.ndarray]:
    """Moves the elements of one sequence as the node does. `batch` is that of its results."""
    x, parameters = operands[0], node.equation.params
    shape = example_shape(node.outvars[0], batch)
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
            return [x[tuple(slice(None) if n in batch else each for n, each in enumerate(cuts))]]
        case "split":
            return np.split(x, np.cumsum(parameters["sizes"][:-1], dtype=int), parameters["axis"])
        case "unstack":
            return list(map(np.asarray, np.moveaxis(x, parameters["axis"], 0)))
        case "concatenate":
            return [np.concatenate(operands, parameters["dimension"])]
        case "stack":
            return [np.stack(operands, parameters["axis"])]
    return [x.reshape(shape)]


def batches(cycle: Cycle) -> dict[Value, Batch]:
    """For each of a recurrence's values. A batch axis passes whole through all of them, once."""
    values = [*cycle.old, *(each for node in cycle.nodes for each in node.outvars)]
    group = {(v, axis): {(v, axis)} for v in values for axis in range(v.aval.ndim)}
    mixed = set()

    def join(a: tuple[Value, int], b: tuple[Value, int]) -> None:
        if group[a] is not group[b]:
            larger, smaller = sorted((group[a], group[b]), key=len, reverse=True)
            larger |= smaller
            group.update(dict.fromkeys(smaller, larger))

    for node in cycle.nodes:
        for n, operand in enumerate(node.invars):
            if (operand, 0) in group:
                passed = passed_axes(node, n)
                mixed |= {(operand, a) for a in range(operand.aval.ndim) if a not in passed}
                for axis, to in passed.items():
                    for result in node.outvars:
                        join((operand, axis), (result, to))
    for old, new in zip(cycle.old, cycle.new, strict=True):
        for axis in range(old.aval.ndim):
            join((old, axis), (new, axis))

    first = cycle.old[0]
    groups = [group[first, axis] for axis, size in enumerate(first.aval.shape) if size != 1]
    free = [
        dict(each)
        for each in groups
        if not each & mixed and len(each) == len(dict(each)) == len(values)
    ]
    # Where nothing mixes the units either, the last axis stands for them.
    if free and len(free) == len(groups) and not is_symbolic(first.aval.shape[free[-1][first]]):
        free.pop()
    return {value: tuple(each[value] for each in free) for value in values}


def batch_first(array: jax.Array, batch: Batch) -> jax.Array:
    """From `[time, ...]` to `[time, *batch, ...]`, with size 1 for an axis that it lacks."""
    present = [1 + axis for axis in batch if axis is not None]
    array = jax.numpy.moveaxis(array, present, range(1, 1 + len(present)))
    return jax.lax.expand_dims(array, [1 + n for n, axis in enumerate(batch) if axis is None])
