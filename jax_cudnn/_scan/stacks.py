"""Finds the cells of a body that feed each other through one matmul, and so can run as a stack."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from jax.lax import Precision

from jax_cudnn._precision import resolve_precision
from jax_cudnn._recurrence import device
from jax_cudnn._scan.ir import axes
from jax_cudnn._scan.ir.axes import Batched
from jax_cudnn._scan.ir.body import Value
from jax_cudnn._scan.ir.external import Matmuls
from jax_cudnn._scan.ir.step import Plane, Recurrence, Result
from jax_cudnn._scan.loop import Carries, Variant
from jax_cudnn._select.thresholds import Gradients, Scan
from jax_cudnn._shapes import Size, is_symbolic


class StackedCell(NamedTuple):
    """A cell of a stack, or one that runs alone."""

    recurrence: Recurrence
    matmuls: Matmuls | None = None  # which give all of its inputs
    handed_on: Batched | None = None  # their operand, if that comes from the cell below
    mask: Batched | None = None  # of the dropout in between
    kept: float | None = None


def may_stack(recurrence: Recurrence, steps: Size) -> bool:
    """Whether it is a plain cell that is likely to leave most of a GPU idle."""
    return (
        _is_plain(recurrence, steps)
        and steps >= Scan.FEWEST_STACKED_STEPS
        and _units(recurrence) <= Scan.MOST_STACKED_UNITS
    )


def _is_large(recurrence: Recurrence, steps: Size) -> bool:
    """Whether it is a plain cell that gains by taking its input's matmul along, even alone."""
    return _is_plain(recurrence, steps) and steps * _units(recurrence) >= Gradients.MANY_UNITS


def _units(recurrence: Recurrence) -> Size:
    return math.prod(_batch_shape(recurrence)) * recurrence.hidden


def _is_plain(recurrence: Recurrence, steps: Size) -> bool:
    return (
        not is_symbolic(steps, *_batch_shape(recurrence))
        and bool(recurrence.shapes)
        and (recurrence.dtype.itemsize == 2 or recurrence.precision != Precision.HIGHEST)
        and device.all_are_hopper()
        and recurrence.heads == len(recurrence.inputs) == 1
        and not (recurrence.region.members or recurrence.region.flow.unreached)
        and (recurrence.inputs[0].dtype or recurrence.dtype) == recurrence.dtype
        and recurrence.region.inputs.externals.per_sequence(*(p.ids for p in _inputs(recurrence)))
    )


def stacks_in(
    recurrences: Mapping[Carries, Recurrence], variant: Variant | None, steps: Size
) -> list[list[StackedCell]]:
    """Puts each recurrence in a list of those that run together, from the lowest up."""
    stacks: list[list[StackedCell]] = []
    for recurrence in recurrences.values():
        fits = may_stack(recurrence, steps)
        cell = StackedCell(recurrence, _matmuls(recurrence) if fits else None)
        for stack in stacks:
            below = stack[-1].recurrence
            if cell.matmuls and may_stack(below, steps) and (fed := _fed(cell, below, variant)):
                stack.append(fed)
                break
        else:
            stacks.append([cell])
    return [stack if stack[1:] else [_alone(stack[0].recurrence, steps)] for stack in stacks]


def _alone(recurrence: Recurrence, steps: Size) -> StackedCell:
    return StackedCell(recurrence, _matmuls(recurrence) if _is_large(recurrence, steps) else None)


def _batch_shape(recurrence: Recurrence) -> list[Size]:
    state = recurrence.region.cycle.old[0]
    return [state.aval.shape[axis] for axis in recurrence.region.batches[state] if axis is not None]


def _inputs(recurrence: Recurrence) -> list[Plane]:
    return [plane for total in recurrence.sums for plane in total.inputs]


def _matmuls(recurrence: Recurrence) -> Matmuls | None:
    planes, dtype = _inputs(recurrence), recurrence.dtype
    sums = recurrence.sums[: recurrence.inputs[0].planes]
    if any(len(total.inputs) != 1 for total in sums):
        return None
    if any(plane.width != recurrence.hidden for plane in planes):
        return None
    if not (found := recurrence.region.inputs.externals.as_matmul([p.ids[0] for p in planes])):
        return None
    first = found[0][0]
    is_alike = first.dtypes[0] == first.matrix.key.value.aval.dtype == dtype
    is_alike &= resolve_precision(first.precision, dtype) == recurrence.precision
    return found if is_alike and first.dtypes[1].itemsize >= dtype.itemsize else None


def _fed(cell: StackedCell, below: Recurrence, variant: Variant | None) -> StackedCell | None:
    """The cell, if its matmul is all that reads the one output of the cell below."""
    upper, (matmul, _) = cell.recurrence, (cell.matmuls or [])[0]
    if (
        not len(below.region.cycle.outputs) == below.cell.output_count == 1
        or below.dtype != upper.dtype
    ):
        return None
    (output,) = below.region.cycle.outputs
    source = below.narrow.get(output, output)
    key: Any = upper.region.inputs.externals.whole_array(matmul.operand, below.hidden)
    if key is None or (dropout := _dropout(key.value, source)) is None:
        return None
    is_whole = (
        below.region.inputs.externals.whole_array(below.results[-1], below.hidden)
        == Result(True, 0)
        and math.prod(key.shape) == below.hidden
        and (key.batch, _batch_shape(upper)) == (below.region.batches[output], _batch_shape(below))
        and {source.aval.dtype, *below.outputs} == {upper.dtype}
    )
    reached = (part.ids for part in upper.reached if isinstance(part, Plane))
    has_gradient = any(key in upper.region.inputs.externals.arrays_for(ids) for ids in reached)
    if not (is_whole and has_gradient) or (variant and source not in variant.moving):
        return None
    mask, kept = dropout
    fed = StackedCell(upper, cell.matmuls, key, Batched(mask, key.batch) if mask else None, kept)
    return fed if _is_only_reader(fed, below) else None


def _dropout(value: Value, source: Value) -> tuple[Value | None, float | None] | None:
    """Matches `where(mask, source / kept, 0)`, or the source itself."""
    if value is source:
        return None, None
    if not value.node or value.node.name != "select_n" or len(value.node.invars) != 3:
        return None
    mask, dropped, scaled = value.node.invars
    if not scaled.node or scaled.node.name != "div" or scaled.node.invars[0] is not source:
        return None
    kept = _number(scaled.node.invars[1])
    is_mask = mask.per_step and mask.aval.dtype == bool and mask.aval.shape == source.aval.shape
    return (mask, kept) if is_mask and _number(dropped) == 0 and kept and 0 < kept <= 1 else None


def _number(value: Value) -> float | None:
    """The number that the program itself holds for all of a value's elements."""
    node = value.node
    if node is None:
        return (
            float(value.constant) if value.constant is not None and not value.aval.shape else None
        )
    is_copy = axes.is_movement(node) or node.name == "convert_element_type"
    number = _number(node.invars[0]) if is_copy and len(node.invars) == 1 else None
    return None if number is None else float(value.aval.dtype.type(number))


def _is_only_reader(cell: StackedCell, below: Recurrence) -> bool:
    upper, partition = cell.recurrence, below.region.partition
    body, lower = partition.body, below.region.cycle
    made, passed_over = set(lower.outputs), {*lower.nodes, *upper.region.cycle.nodes}
    for node in body.nodes:
        if node not in passed_over and not made.isdisjoint(node.invars):
            made.update(node.outvars)
    new = (value for n, value in enumerate(body.new) if n not in lower.carries)
    return made.isdisjoint((*body.outputs, *new, *_read_besides(cell)))


def _read_besides(cell: StackedCell) -> Collection[Value]:
    """What a cell reads besides its matmul's operand."""
    recurrence = cell.recurrence
    planes = [*recurrence.state, *recurrence.scalars, *filter(None, recurrence.constants)]
    keys = [k for p in planes for k in recurrence.region.inputs.externals.arrays_for(p.ids)]
    return [key.value for key in (*keys, cell.mask) if isinstance(key, Batched)]
