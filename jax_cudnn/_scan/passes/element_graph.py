"""Makes a graph of the single elements of one sequence's step.

Moving data only rearranges the elements' ids. So the graph is the same however a cell spells its
gates and heads, and a shuffle of the units shows as what it is.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_cudnn._errors import UnsupportedError
from jax_cudnn._jax import jaxprs
from jax_cudnn._recurrence.codegen import primitives
from jax_cudnn._scan.ir import axes, elements
from jax_cudnn._scan.ir.axes import MOST_ELEMENTS, Batch, Batched, check_size
from jax_cudnn._scan.ir.body import Node, Value
from jax_cudnn._scan.ir.elements import Block, ElementGraph, ElementKind, Pointwise, Row
from jax_cudnn._scan.ir.external import Ids
from jax_cudnn._scan.ir.matmul import Matmul
from jax_cudnn._scan.ir.region import Region


def element_graph(region: Region) -> ElementGraph:
    graph, cycle = _Builder(region), region.cycle
    for n, old in enumerate(cycle.old):
        shape = Batched(old, region.batches[old]).checked_shape()
        graph.ids[old] = graph.add(elements.OldState(n), math.prod(shape)).reshape(shape)
    for node in cycle.nodes:
        with node.blamed():
            graph.ids.update(zip(node.outvars, graph.results(node), strict=True))
    for old, new in zip(cycle.old, cycle.new, strict=True):
        graph.add(elements.NewState(), graph.ids[old].size, graph.ids[old].ravel(), graph.sink(new))
    for n, value in enumerate(cycle.outputs):
        graph.add(elements.Output(n), graph.ids[value].size, graph.sink(value))
    return ElementGraph(region, graph.blocks, graph.rows, graph.ids, graph.is_shared[: graph.count])


class _Builder:
    def __init__(self, region: Region) -> None:
        self._region, self._externals = region, region.inputs.externals
        self.blocks: list[Block] = []
        self.rows: list[Row] = []
        self.ids: dict[Value, Ids] = {}
        self.count, self.is_shared = 0, np.zeros(MOST_ELEMENTS, bool)

    def add(
        self, kind: ElementKind, size: int, *operands: Ids, places: Any = None, rows: Any = -1
    ) -> Ids:
        check_size(self.count + size)
        ids, places = self.count + np.arange(size), np.arange(size) if places is None else places
        self.blocks.append(Block(kind, ids, operands, places, rows))
        self.count += size
        return ids

    def results(self, node: Node) -> Sequence[Ids]:
        batch = self._region.batches[node.outvars[0]]
        shape = Batched(node.outvars[0], batch).checked_shape()
        if axes.is_movement(node):
            return axes.move(node, [self._operand(node, n) for n in range(len(node.invars))], batch)
        if node.name == "dot_general":
            return [self._matmul(node, batch).reshape(shape)]
        if node.name in axes.REDUCTIONS:
            return [self._reduction(node).reshape(shape)]
        operations = self._region.customs.get(node) or [primitives.operation_of(node.equation)]
        return [self._pointwise(node, operation, shape).reshape(shape) for operation in operations]

    def sink(self, value: Value) -> Ids:
        ids = self._floats(self.ids[value].ravel(), value)
        is_reached = value not in self._region.flow.unreached
        return ids if is_reached else self._apply(primitives.operation("stop_gradient"), ids)

    def _apply(self, operation: Any, *operands: Ids) -> Ids:
        return self.add(Pointwise(operation, (None,) * len(operands)), operands[0].size, *operands)

    def _floats(self, ids: Ids, value: Value) -> Ids:
        ids = self._own(ids, value)
        return ids if jaxprs.is_float(value.aval) else self._apply(primitives.TO_FLOAT, ids)

    def _own(self, ids: Ids, value: Value) -> Ids:
        """Gives each external among these ids an element of its own."""
        if not (is_external := ids < 0).any():
            return ids
        dtype = value.aval.dtype
        if primitives.working_dtype(dtype) == np.int32:
            raise UnsupportedError("an integer that is no literal; cast it to a float first")
        ids, places = ids.copy(), ids[is_external]
        ids[is_external] = self.add(elements.Input(dtype), places.size, places=places)
        return ids

    def _operand(self, node: Node, n: int) -> Ids:
        value = node.invars[n]
        return self.ids[value] if value in self.ids else self._region.inputs.ids[node, n]

    def _pointwise(self, node: Node, operation: Any, shape: tuple[int, ...]) -> Ids:
        def spread(n: int) -> Ids:
            return np.broadcast_to(self._operand(node, n), shape).ravel()

        literals = tuple(map(self._region.inputs.literals.get, node.invars))
        operands = {n: spread(n) for n, literal in enumerate(literals) if literal is None}
        if operation == primitives.TO_FLOAT and jaxprs.is_float(node.invars[0].aval):
            return operands[0]
        result, is_producer = np.empty(math.prod(shape), int), not node.outvars[0].carries
        is_external = np.all([ids < 0 for ids in operands.values()], axis=0)
        # A custom_vjp must see each step's whole gradient, once.
        is_external &= not (is_producer or jaxprs.is_reverse_only(node.equation))
        if is_external.any():  # as in the input's part of a concatenation
            parts = [spread(n)[is_external] for n in range(len(literals))]
            result[is_external] = self._externals.derive(operation, node, parts)
        if not is_external.all():
            own = [self._own(ids[~is_external], node.invars[n]) for n, ids in operands.items()]
            result[~is_external] = made = self.add(
                Pointwise(operation, literals), own[0].size, *own
            )
            of_state = [ids[ids >= 0] for ids in operands.values()]
            if not is_producer and all(map(self._are_distinct_totals, of_state)):
                self._share(operation, made, own)
        return result

    def _are_distinct_totals(self, ids: Ids) -> bool:
        return bool(self.is_shared[ids].all()) and np.unique(ids).size == ids.size

    def _share(self, operation: Any, made: Ids, operands: Sequence[Ids]) -> None:
        if getattr(operation, "is_reverse_only", False):  # It would see each unit's share apart.
            raise UnsupportedError("a custom_vjp of a sum or maximum over the units")
        for ids in (made, *operands):
            self.is_shared[ids] = True

    def _reduction(self, node: Node) -> Ids:
        (value,), reduced = node.invars, axes.reduced_axes(node)
        if not jaxprs.is_float(value.aval):
            raise UnsupportedError("a reduction of values that are no floats")
        ids = np.moveaxis(self.ids[value], reduced, range(-len(reduced), 0))
        ids = ids.reshape(-1, math.prod(value.aval.shape[n] for n in reduced))
        if ids.shape[1] == 1:
            return ids
        rows = [Row(node)] * len(ids)
        totals = self._stage(node.name, rows, self._own(ids, value), np.arange(ids.shape[1]), 1)
        self.is_shared[totals] = True
        return totals

    def _stage(self, name: str, rows: list[Row], operands: Ids, places: Any, results: int) -> Ids:
        numbers = len(self.rows) + np.arange(len(rows))
        self.rows += rows

        def add(kind: ElementKind, places: Any, *operands: Ids) -> Ids:
            tiled, of_rows = np.tile(places, len(rows)), np.repeat(numbers, len(places))
            return self.add(kind, tiled.size, *operands, places=tiled, rows=of_rows)

        add(elements.RowOperand(name), places, operands.ravel())
        return add(elements.RowResult(name), np.arange(results)).reshape(len(rows), results)

    def _matmul(self, node: Node, batch: Batch) -> Ids:
        matmul = Matmul(node, batch, self._region.joins_heads)
        ids = matmul.rows_of(self._operand(node, matmul.side))
        is_external, parts = (ids < 0).all(axis=0), []
        if is_external.any():  # The input's share leaves the loop.
            parts.append(matmul.external_share(self._externals, ids))
        if not is_external.all():
            matmul.check_precision()
            rows = [Row(node, matmul.matrix, head) for head in matmul.heads_of(ids)]
            own = self._floats(ids[:, ~is_external].ravel(), matmul.operand.value)
            places = np.flatnonzero(~is_external)
            parts.append(self._stage(node.name, rows, own, places, matmul.width))
        if len(parts) == 1:
            return matmul.result_of(parts[0])
        addends = (self._own(part.ravel(), node.outvars[0]) for part in parts)
        return matmul.result_of(self._apply(primitives.operation("add"), *addends))
