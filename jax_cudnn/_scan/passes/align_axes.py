"""Lines up all that depends on the state with the state's axes, and finds the axis of its sums."""

import collections
from collections.abc import Hashable, Iterable
from typing import Any

from jax_cudnn._jax import jaxprs
from jax_cudnn._scan.ir.body import Cycle, Node, NotACell, Partition, Value
from jax_cudnn._scan.ir.signature import Signature, Ties, signature_of
from jax_cudnn._scan.ir.tiled import Aligned
from jax_cudnn._shapes import is_symbolic
from jax_cudnn._tiled import operations
from jax_cudnn._tiled.problem import MOST_GROUP_AXES, MOST_ROW_SIZE

_ROW = "row"
_MOST_NODES = 400


class RowTooLong(NotACell):
    def __init__(self, size: int) -> None:
        limit = f"a matrix state may have up to {MOST_ROW_SIZE}"
        super().__init__(f"it sums over {size:,} states, where {limit}")


def align_axes(partition: Partition, takes_readouts: bool = True) -> Aligned:
    body, cycles = partition.body, _cycles_in_kernel(partition)
    carries = tuple(sorted(n for cycle in cycles for n in cycle.carries))
    old, new = [body.old[n] for n in carries], [body.new[n] for n in carries]
    bits = sum(1 << n for n in carries)
    moved = [node for node in body.nodes if node.outvars[0].carries & bits]
    _check_types(body.source.program, old)

    axes, needed = _Axes(old), set(jaxprs.live_equations(moved, new))
    if len(needed) > _MOST_NODES:
        raise NotACell(f"the recurrence has more than {_MOST_NODES} operations")
    for node in filter(needed.__contains__, moved):
        with node.blamed():
            axes.add(node)
    for before, after in zip(old, new, strict=True):
        for axis in range(before.aval.ndim * (after in axes.values)):
            axes.ties.join((before, axis), (after, axis))
    axes.check()
    for node in moved[:_MOST_NODES]:
        is_ready = all(v in axes.values or not v.carries & bits for v in node.invars)
        if node not in needed and is_ready:
            axes = axes.with_reader(node, takes_readouts)
    axes.share_the_rest()

    nodes = _without_idle_readers(partition, [n for n in moved if n in axes.nodes], needed, old)
    cycle = Cycle(carries, old, new, nodes, _read_outside(partition, nodes, old))
    others = [other for other in partition.cycles if other not in cycles]
    return axes.aligned(partition._replace(cycles=[*others, cycle], may_be_mapped=False))


def _cycles_in_kernel(partition: Partition) -> list[Cycle]:
    """The cycles of floats, and all that need them. An associative scan's flags join them."""
    found, bits = [], 0
    for cycle in partition.cycles:
        needs_others = any(value.carries & bits for value in cycle.new)
        if cycle.needs_kernel or needs_others or partition.body.source.join:
            found.append(cycle)
            bits |= sum(1 << n for n in cycle.carries)
    return found


def _check_types(program: Any, states: Iterable[Value]) -> None:
    for aval in (*program.in_avals, *program.out_avals):
        if is_symbolic(*aval.shape) or aval.sharding.mesh.explicit_axes:
            raise NotACell("its sizes are symbolic, or it is sharded explicitly")
        if aval.size == 0:
            raise NotACell("it has an empty array")
    for state in states:
        try:
            operations.working_dtype(state.aval)
        except Exception as error:
            raise NotACell(f"its state holds {error}") from None


class _Axes:
    """The nodes that are in the kernel so far, and the ties between their axes."""

    def __init__(self, states: list[Value]) -> None:
        self.states, self.values, self.ties = states, set(states), Ties()
        self.nodes: dict[Node, Signature] = {}
        self.row_size = self.too_long = 0

    def add(self, node: Node) -> None:
        self.nodes[node] = signature = signature_of(node.equation)
        self.values.update(node.outvars)
        self.ties.join_axes(node, signature.result, node.outvars[0])
        for value, indices in zip(node.invars, signature.operands, strict=True):
            if value in self.values:
                self.ties.join_axes(node, indices, value)
        for index in signature.summed:
            size = _size_of(node, signature, index)
            if size > MOST_ROW_SIZE:
                self.too_long = size
                raise RowTooLong(size)
            if self.row_size not in (0, size):
                raise node.refusal("sums along two axes")
            self.row_size = size
            self.ties.join(_ROW, (node, index))

    def check(self) -> None:
        """Refuses a node that mixes units: it ties two axes together, or has one of its own."""
        of_states = [self._of_state(state) for state in self.states]
        if any(len(set(labels)) < len(labels) for labels in of_states):
            raise NotACell("the recurrence mixes two axes of its state")
        known = {label for labels in of_states for label in labels}
        for node, signature in self.nodes.items():
            labels = [self.ties.find((node, index)) for index in signature.indices]
            if len(set(labels) & known) < len(labels):
                raise node.refusal("work that mixes the units of its state")

    def with_reader(self, node: Node, takes_sums: bool) -> "_Axes":
        """Adds a node that no state needs, if it fits."""
        wider = self._copy()
        try:
            with node.blamed():
                wider.add(node)
            wider._tie_new_axes(node.outvars[0])
            wider.check()
        except NotACell:
            self.too_long = wider.too_long
            return self
        return wider if takes_sums or wider.row_size == self.row_size else self

    def share_the_rest(self) -> None:
        """Ties each state's loose axes to the largest state's. Any of the same size will do."""
        largest = self._largest
        for state in self.states:
            for axis, size in enumerate(state.aval.shape):
                if size > 1 and self.ties.find((state, axis)) not in self._of_state(largest):
                    fits = (n for n, other in enumerate(largest.aval.shape) if other == size)
                    if not any(self._try_to_tie((largest, n), (state, axis)) for n in fits):
                        raise NotACell("its states have shapes that don't broadcast to one of them")

    def aligned(self, partition: Partition) -> Aligned:
        cycle, order = partition.cycles[-1], self._of_state(self._largest)
        if len(order) > MOST_GROUP_AXES:
            raise NotACell(f"its state has more than {MOST_GROUP_AXES} axes")
        numbers: dict[Any, int] = {label: n for n, label in enumerate(order)}
        labels = {
            value: tuple(map(numbers.get, self.ties.labels(value, value.aval.shape)))
            for value in cycle.values
        }
        operands = {
            node: tuple(
                tuple(numbers.get(self.ties.find((node, index))) for index in indices)
                for indices in self.nodes[node].operands
            )
            for node in cycle.nodes
        }
        has_sum = any(self.nodes[node].summed for node in cycle.nodes)
        row = numbers[self.ties.find(_ROW)] if has_sum else None
        return Aligned(
            partition, cycle, _sizes(self._largest), row, labels, operands, self.too_long
        )

    @property
    def _largest(self) -> Value:
        return max(self.states, key=lambda state: state.aval.size)

    def _of_state(self, state: Value) -> list[Hashable]:
        return [label for label in self.ties.labels(state, state.aval.shape) if label]

    def _tie_new_axes(self, value: Value) -> None:
        """Takes a value that has the largest state's shape, as a decay times a first state has."""
        own, known = self._of_state(value), self._of_state(self._largest)
        if _sizes(value) == _sizes(self._largest):
            for label, other in zip(own, known, strict=True):
                if label not in known and other not in own:
                    self.ties.join(other, label)

    def _try_to_tie(self, first: Hashable, second: Hashable) -> bool:
        tied = self._copy()
        tied.ties.join(first, second)
        try:
            tied.check()
        except NotACell:
            return False
        self.ties = tied.ties
        return True

    def _copy(self) -> "_Axes":
        other = _Axes(self.states)
        other.values, other.nodes, other.ties = set(self.values), dict(self.nodes), self.ties.copy()
        other.row_size, other.too_long = self.row_size, self.too_long
        return other


def _sizes(value: Value) -> tuple[int, ...]:
    return tuple(size for size in value.aval.shape if size > 1)


def _size_of(node: Node, signature: Signature, index: int) -> int:
    pairs = zip(node.invars, signature.operands, strict=True)
    return next(v.aval.shape[indices.index(index)] for v, indices in pairs if index in indices)


def _read_outside(partition: Partition, nodes: list[Node], old: list[Value]) -> list[Value]:
    body, inside = partition.body, set(nodes)
    own = {*old, *(node.outvars[0] for node in nodes)}
    read = (*(v for n in body.nodes if n not in inside for v in n.invars), *body.outputs)
    return [value for value in dict.fromkeys(read) if value in own]


def _without_idle_readers(
    partition: Partition, nodes: list[Node], needed: set[Node], old: list[Value]
) -> list[Node]:
    """Leaves a node outside if all that it reads of the kernel is written out anyway."""
    for node in nodes[::-1]:
        own = {*old, *(other.outvars[0] for other in nodes)}
        readers = collections.Counter(value for other in nodes for value in other.invars)
        is_last = node not in needed and not readers[node.outvars[0]]
        if is_last and own.intersection(node.invars) <= set(_read_outside(partition, nodes, old)):
            nodes = [other for other in nodes if other is not node]
    return nodes
