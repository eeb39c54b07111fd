"""A recurrence's step as a graph over the single elements of one sequence.

Moving data only rearranges the elements' numbers. So the graph is the same however a cell spells
its gates and heads, and a shuffle of the units shows as what it is.
"""

import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_cudnn._errors import UnsupportedError
from jax_cudnn._jax import jaxprs
from jax_cudnn._recurrence.codegen import primitives
from jax_cudnn._scan import axes
from jax_cudnn._scan.axes import Batch
from jax_cudnn._scan.body import Node, NotACell, Value
from jax_cudnn._scan.cut import Cycle
from jax_cudnn._scan.flow import Flow
from jax_cudnn._scan.known import Ids, Known, Matrix
from jax_cudnn._scan.lookup import MOST_ELEMENTS, Lookup, check_size, checked_shape
from jax_cudnn._scan.products import Multiplication
from jax_cudnn._scan.program import Term, Terms
from jax_cudnn._scan.rules import Custom


class Job(enum.Enum):
    """What an element does. The comments say what its `place` is."""

    STATE = enum.auto()  # in the carry
    KNOWN = enum.auto()  # the known element
    APPLY = enum.auto()
    OPERAND = enum.auto()  # of a row; in that row
    RESULT = enum.auto()  # of a row; in that row
    NEW_STATE = enum.auto()
    OUTPUT = enum.auto()  # in the value


class Label(NamedTuple):
    """All that elements must share to run as the same code."""

    job: Job
    detail: Any = None
    literals: tuple[Term | None, ...] = ()  # in the places of the operands that are no elements


class Block(NamedTuple):
    label: int
    operands: list[Ids]
    size: int
    places: Any
    rows: Any


class Row(NamedTuple):
    """One vector that is multiplied or reduced."""

    node: Node
    matrix: Matrix | None = None
    head: int = 0


class Elements:
    def __init__(self, cycle: Cycle, in_cycles: set[Node], flow: Flow, joins_heads: bool) -> None:
        self._rules = dict(flow.rules)
        self.cycle, self.terms, self.known = cycle, Terms(), Known()
        self.labels: dict[Label, int] = {}
        self.blocks: list[Block] = []
        self.rows: list[Row] = []
        self.count = 0
        # A reduction's result, or what follows from it before it is spread over the units.
        self.is_shared = np.zeros(MOST_ELEMENTS, bool)
        self._lookup, self._joins_heads = Lookup(self.terms, self.known, in_cycles), joins_heads

        _check_nodes(cycle)
        self.batches = axes.batches(cycle)
        self.ids: dict[Value, Ids] = {}
        for n, old in enumerate(cycle.old):
            shape = checked_shape(old, self.batches[old])
            self.ids[old] = self._add(Label(Job.STATE, n), math.prod(shape)).reshape(shape)
        for node in cycle.nodes:
            with node.blamed():
                self.ids.update(zip(node.outvars, self._results(node), strict=True))
        for old, new in zip(cycle.old, cycle.new, strict=True):
            pair = self.ids[old].ravel(), self._sink(new, flow)
            self._add(Label(Job.NEW_STATE), pair[0].size, *pair)
        for n, value in enumerate(cycle.outputs):
            ids = self._sink(value, flow)
            self._add(Label(Job.OUTPUT, n), ids.size, ids)

    def _add(
        self, label: Label, size: int, *operands: Ids, places: Any = None, rows: Any = -1
    ) -> Ids:
        check_size(self.count + size)
        number = self.labels.setdefault(label, len(self.labels))
        places = np.arange(size) if places is None else places
        self.blocks.append(Block(number, list(operands), size, places, rows))
        self.count += size
        return np.arange(self.count - size, self.count)

    def _sink(self, value: Value, flow: Flow) -> Ids:
        ids = self._floats(self.ids[value].ravel(), value)
        label = Label(Job.APPLY, primitives.operation("stop_gradient"), (None,))
        return self._add(label, ids.size, ids) if value in flow.unreached else ids

    def _floats(self, ids: Ids, value: Value) -> Ids:
        ids, label = self._own(ids, value), Label(Job.APPLY, primitives.TO_FLOAT, (None,))
        return ids if jaxprs.is_float(value.aval) else self._add(label, ids.size, ids)

    def _own(self, ids: Ids, value: Value) -> Ids:
        """Gives each known one among them an element of its own."""
        if not (is_known := ids < 0).any():
            return ids
        dtype = value.aval.dtype
        if primitives.working_dtype(dtype) == np.int32:
            raise UnsupportedError("an integer that is no literal; cast it to a float first")
        ids, places = ids.copy(), ids[is_known]
        ids[is_known] = self._add(Label(Job.KNOWN, dtype), places.size, places=places)
        return ids

    def _results(self, node: Node) -> Sequence[Ids]:
        batch = self.batches[node.outvars[0]]
        shape = checked_shape(node.outvars[0], batch)
        if axes.is_movement(node):
            operands = [self._operand(node, n, batch) for n in range(len(node.invars))]
            return axes.move(node, operands, batch)
        if node.name == "dot_general":
            return [self._product(node, batch).reshape(shape)]
        if node.name in axes.REDUCTIONS:
            return [self._reduction(node).reshape(shape)]
        results = range(len(node.outvars))
        return [self._pointwise(node, n, batch, shape).reshape(shape) for n in results]

    def _operand(self, node: Node, n: int, batch: Batch) -> Ids:
        value = node.invars[n]
        return self.ids[value] if value in self.ids else self._lookup.operand(node, n, batch)

    def _pointwise(self, node: Node, number: int, batch: Batch, shape: tuple[int, ...]) -> Ids:
        literals = tuple(map(self._lookup.literal, node.invars))
        if jaxprs.has_own_rule(node.equation):
            moves = self._rules.get(node, [each is None for each in literals])
            operation: Any = Custom(node.equation, moves, number, follows_rule=node in self._rules)
        else:
            operation = primitives.operation_of(node.equation)

        def spread(n: int) -> Ids:
            return np.broadcast_to(self._operand(node, n, batch), shape).ravel()

        operands = {n: spread(n) for n, each in enumerate(literals) if each is None}
        if operation == primitives.TO_FLOAT and jaxprs.is_float(node.invars[0].aval):
            return operands[0]
        result, is_feeder = np.empty(math.prod(shape), int), not node.outvars[0].carries
        is_known = np.all([each < 0 for each in operands.values()], axis=0)
        # A custom_vjp must see each step's whole gradient, once.
        is_known &= not (is_feeder or jaxprs.is_reverse_only(node.equation))
        if is_known.any():  # as in the input's part of a concatenation
            ids = [spread(n)[is_known] for n in range(len(literals))]
            result[is_known] = self._lookup.derived(operation, node, ids)
        if not is_known.all():
            own = [self._own(ids[~is_known], node.invars[n]) for n, ids in operands.items()]
            label = Label(Job.APPLY, operation, literals)
            result[~is_known] = made = self._add(label, own[0].size, *own)
            of_state = [ids[ids >= 0] for ids in operands.values()]
            if not is_feeder and all(map(self._are_distinct_totals, of_state)):
                self._share(operation, made, own)
        return result

    def _are_distinct_totals(self, ids: Ids) -> bool:
        return bool(self.is_shared[ids].all()) and np.unique(ids).size == ids.size

    def _share(self, operation: Any, made: Ids, operands: Sequence[Ids]) -> None:
        if getattr(operation, "is_reverse_only", False):  # it would see each unit's share apart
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

        def add(job: Job, places: Any, *operands: Ids) -> Ids:
            tiled, of_rows = np.tile(places, len(rows)), np.repeat(numbers, len(places))
            return self._add(Label(job, name), tiled.size, *operands, places=tiled, rows=of_rows)

        add(Job.OPERAND, places, operands.ravel())
        return add(Job.RESULT, np.arange(results)).reshape(len(rows), results)

    def _product(self, node: Node, batch: Batch) -> Ids:
        product = Multiplication(node, self._joins_heads)
        ids = product.rows_of(self._operand(node, product.side, batch))
        is_known, parts = (ids < 0).all(axis=0), []
        if is_known.any():  # the input's share leaves the loop
            parts.append(product.known_share(self.known, ids))
        if not is_known.all():
            product.check_precision()
            rows = [Row(node, product.matrix, head) for head in product.heads_of(ids)]
            own = self._floats(ids[:, ~is_known].ravel(), product.operand)
            parts.append(
                self._stage(node.name, rows, own, np.flatnonzero(~is_known), product.width)
            )
        if len(parts) == 1:
            return product.result_of(parts[0])
        addends = [self._own(each.ravel(), node.outvars[0]) for each in parts]
        addition = Label(Job.APPLY, primitives.operation("add"), (None, None))
        return product.result_of(self._add(addition, parts[0].size, *addends))


def _check_nodes(cycle: Cycle) -> None:
    """Refuses what needs no look at the elements, such as an operation whose axes we don't know."""
    if not cycle.nodes:
        raise NotACell("the carries only change places")
    for node in cycle.nodes:
        with node.blamed():
            if node.name == "dot_general" and all(each.per_step for each in node.invars):
                raise UnsupportedError("a product whose matrix changes from step to step")
            if jaxprs.unknown_parameter(node.equation):
                raise UnsupportedError("a parameter that is new to this version of jax_cudnn")
            is_plain = node.name != "dot_general" and node.name not in axes.REDUCTIONS
            if is_plain and not (axes.is_movement(node) or jaxprs.has_own_rule(node.equation)):
                primitives.operation_of(node.equation)
            for value in (*node.invars, *node.outvars):
                dtype, is_kept = value.aval.dtype, value in cycle.old or value in cycle.outputs
                if value.carries and primitives.working_dtype(dtype).itemsize < dtype.itemsize:
                    raise UnsupportedError(f"values of type {dtype}")
                if is_kept and dtype == np.int32:
                    raise UnsupportedError("a state or an output of integers; make it a float")
                if value.aval.size == 0:
                    raise UnsupportedError("an empty array")
