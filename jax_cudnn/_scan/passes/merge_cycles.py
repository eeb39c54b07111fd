"""Joins a loop's cycles into one step, with the work around them that is better inside."""

import collections
import functools
import math
from collections.abc import Iterable

from jax_cudnn._generic import factorizations, flatten, labels, products
from jax_cudnn._generic.arithmetic import POINTWISE
from jax_cudnn._jax import jaxprs
from jax_cudnn._scan.ir.body import Cycle, Node, NotACell, Partition, Value
from jax_cudnn._scan.ir.whole import Deferrable, WholeStep

_MOVES = {*labels.MOVES, "squeeze", "stack", "unstack", "split", "tile", "iota"}
FUSED_BY_XLA = {*POINTWISE, *_MOVES, "stop_gradient"}
_IN_KERNELS = {*FUSED_BY_XLA, *labels.NAMES, *flatten.NAMES, "jit", "custom_jvp_call"} - {"pvary"}
_MOST_DEPTH = 100  # of the work before the loop that is looked at


def merge_cycles(partition: Partition, takes_readouts: bool = True) -> WholeStep:
    body, cycles = partition.body, _cycles_to_merge(partition, takes_readouts)
    carries = tuple(sorted(n for cycle in cycles for n in cycle.carries))
    old, new = [body.old[n] for n in carries], [body.new[n] for n in carries]
    bits, in_kernel = sum(1 << n for n in carries), not body.source.rescheduled_for
    later = sum(1 << cycle.carries[0] for cycle in partition.cycles if _needs(cycle, bits)) & ~bits
    moved = [n for n in body.nodes if n.outvars[0].carries & bits]
    moved = [n for n in moved if not n.outvars[0].carries & later]
    nodes = set(jaxprs.live_equations(moved, new))
    if in_kernel and takes_readouts:
        nodes |= _readouts(moved, nodes, bits)
    nodes |= _Producers(in_kernel and takes_readouts).of(_operands(nodes, new, old))

    inside = [node for node in body.nodes if node in nodes]
    given = _operands(inside, new, old)
    made = {*old, *(value for node in inside for value in node.outvars if value.carries & bits)}
    others = [value for n, value in enumerate(body.new) if n not in carries]
    read = (*(v for n in body.nodes if n not in nodes for v in n.invars), *others, *body.outputs)
    cycle = Cycle(carries, old, new, inside, [v for v in dict.fromkeys(read) if v in made])
    rest = [other for other in partition.cycles if other not in cycles]
    in_order = sorted([*rest, cycle], key=lambda c: 1 if c is cycle else 2 * _needs(c, bits))
    return WholeStep(
        partition._replace(cycles=in_order, may_be_mapped=False),
        cycle,
        [value for value in given if not value.per_step],
        [value for value in given if value.per_step],
        _deferrable(cycle, given, in_kernel),
    )


def _needs(cycle: Cycle, bits: int) -> bool:
    return any(value.carries & bits for value in cycle.new)


def _cycles_to_merge(partition: Partition, takes_readouts: bool) -> list[Cycle]:
    """The cycles of floats, or else those of integers, and all that need them."""
    cycles = partition.cycles
    seeds = [cycle for cycle in cycles if cycle.needs_kernel] or [
        cycle for cycle in cycles if not cycle.is_delay and not cycle.increment
    ]
    if not seeds:
        raise NotACell("the body has no state that feeds back into itself")
    found, bits = [], 0
    for cycle in cycles:
        if cycle in seeds or _needs(cycle, bits):
            found.append(cycle)
            bits |= sum(1 << n for n in cycle.carries)
    body = partition.body
    if (
        takes_readouts
        and not body.source.rescheduled_for
        and not any(map(has_large_matrix, body.nodes))
    ):
        return found
    # A loss that is summed in the carry would keep its readout in the loop, and may mix the batch.
    return [cycle for cycle in found if not _is_final_sum(cycle, found)]


def _is_final_sum(cycle: Cycle, cycles: list[Cycle]) -> bool:
    others = [other for other in cycles if other is not cycle]
    return (
        bool(cycle.terms)
        and cycle.old[0].aval.dtype.itemsize >= 4
        and any(_needs(cycle, 1 << n) for other in others for n in other.carries)
        and not any(_needs(other, 1 << cycle.carries[0]) for other in others)
    )


def _operands(nodes: Iterable[Node], new: list[Value], old: list[Value]) -> list[Value]:
    """What these nodes read from outside, apart from single numbers that the program holds."""
    nodes = list(nodes)
    own = {*old, *(value for node in nodes for value in node.outvars)}
    read = dict.fromkeys((*(value for node in nodes for value in node.invars), *new))
    return [v for v in read if v not in own and (v.constant is None or v.aval.shape)]


def has_large_matrix(node: Node) -> bool:
    sides = [n for n, value in enumerate(node.invars) if not value.per_step]
    return len(sides) == 1 and products.product_of(node.equation, sides[0]) is not None


def _may_enter_kernel(node: Node) -> bool:
    names = set(map(jaxprs.name_of, (node.equation, *jaxprs.inner_equations(node.equation))))
    is_large = node.name == "dot_general" and any(
        products.product_of(node.equation, n) for n in (0, 1)
    )
    return names <= _IN_KERNELS and not is_large and not node.name.startswith("random")


def _is_slow_outside(node: Node) -> bool:
    """The libraries take long over a great many tiny matrices."""
    is_factorization = node.name in (*factorizations.NAMES, "custom_linear_solve")
    is_product = node.name == "dot_general" and all(value.per_step for value in node.invars)
    return (is_factorization and node.name != "sort") or is_product


def _readouts(moved: list[Node], needed: set[Node], bits: int) -> set[Node]:
    """The state's readers that leave less to write or are slow outside, with what they need."""
    possible, worthy = set(needed), list[Value]()
    for node in moved:
        own = [value for value in node.invars if value.carries & bits]
        is_ready = all(value.node is None or value.node in possible for value in own)
        if node not in needed and is_ready and _may_enter_kernel(node):
            possible.add(node)
            shrinks = _elements(node.outvars) < _elements(set(own))
            worthy += node.outvars * (shrinks or _is_slow_outside(node))
    return set(jaxprs.live_equations(moved, worthy))


def _elements(values: Iterable[Value]) -> int:
    return sum(value.aval.size for value in values)


class _Producers:
    """Cuts before the loop where the fewest elements cross."""

    def __init__(self, takes_factorizations: bool) -> None:
        self._takes_factorizations = takes_factorizations
        self._cut = functools.cache(self._find_cut)

    def of(self, values: Iterable[Value]) -> set[Node]:
        return set().union(*(self._cut(value, 0)[1] for value in values))

    def _find_cut(self, value: Value, depth: int) -> tuple[float, frozenset[Node]]:
        """The elements that would cross for a value, and the nodes that would enter the loop."""
        node, size = value.node, value.aval.size * (value.constant is None)
        if node is None or depth > _MOST_DEPTH or not self._may_enter(node):
            return size, frozenset()
        own = [v for v in node.invars if v.per_step == value.per_step]
        cuts = [self._cut(v, depth + 1) for v in own]
        crossing = -math.inf if _is_slow_outside(node) else sum(count for count, _ in cuts)
        if crossing >= size:
            return size, frozenset()
        fixed = (self._cut(v, depth + 1) for v in node.invars if v not in own)
        return crossing, frozenset({node}).union(*(nodes for _, nodes in (*cuts, *fixed)))

    def _may_enter(self, node: Node) -> bool:
        if node.outvars[0].per_step:
            return node.name in FUSED_BY_XLA or (
                self._takes_factorizations and _may_enter_kernel(node)
            )
        # Integers that the program itself makes are indices, which a kernel does best to know.
        is_index = node.name in FUSED_BY_XLA and not jaxprs.is_float(node.outvars[0].aval)
        return is_index or node.name == "broadcast_in_dim"


def _deferrable(cycle: Cycle, given: list[Value], in_kernel: bool) -> list[Deferrable]:
    """A thread does better to sum a small matrix's gradient itself."""

    def is_deferrable(node: Node, side: int) -> bool:
        if len(node.invars) != 2 or not node.invars[1 - side].per_step:
            return False
        if in_kernel:
            return products.product_of(node.equation, side) is not None
        is_lookup = node.name == "gather" and side == 0
        return is_lookup or node.name in ("dot_general", "conv_general_dilated")

    uses = collections.defaultdict[Value, list[Deferrable]](list)
    for node in cycle.nodes:
        for side, value in enumerate(node.invars):
            uses[value].append(Deferrable(node, side))
    weights = (
        v for v in given if not v.per_step and jaxprs.is_float(v.aval) and v not in cycle.new
    )
    return [use for v in weights if all(is_deferrable(*use) for use in uses[v]) for use in uses[v]]
