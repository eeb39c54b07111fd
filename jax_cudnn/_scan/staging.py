"""Turns a recurrence into a cell, and says where each of the cell's operands comes from."""

import collections
import contextlib
import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.lax import Precision

from jax_cudnn._precision import resolve_precision
from jax_cudnn._recurrence import Cell, Kind, Layer, ProductShape, Stage, device
from jax_cudnn._recurrence.codegen.emit import emit_cell
from jax_cudnn._scan import axes
from jax_cudnn._scan.body import Node, NotACell, Value
from jax_cudnn._scan.cut import Cycle
from jax_cudnn._scan.digits import may_be_quick
from jax_cudnn._scan.elements import Elements
from jax_cudnn._scan.flow import Flow
from jax_cudnn._scan.folding import JOINS_SUM, Folded, Sum
from jax_cudnn._scan.known import Given, Ids, Known
from jax_cudnn._scan.program import Program, Role, Term
from jax_cudnn._scan.reading import Gate, Plane, Sink, read

_MOST = {
    "products": 4,
    "reductions": 12,
    "sums": 24,
    "outputs": 8,
    "constants": 32,
    "units": device.MOST_UNITS,
}


class Result(NamedTuple):
    """The key of one of the cell's final states or outputs, among the arrays at hand."""

    is_output: bool
    number: int


@dataclasses.dataclass(frozen=True, eq=False)
class Recurrence:
    cycle: Cycle
    batches: dict[Value, axes.Batch]
    cell: Cell
    dtype: np.dtype
    precision: Precision
    heads: int
    hidden: int
    shapes: tuple[ProductShape, ...]
    known: Known
    state: list[Plane]
    sums: list[Sum]
    gates: list[list[Gate]]  # for each product
    scalars: list[Plane]
    constants: list[Plane | None]
    reached: set[Plane | Gate]  # what a gradient reaches, of all that the cycle reads
    results: list[Ids]  # the new carries after the last step, and then the cycle's outputs

    @property
    def layer(self) -> Layer:
        return Layer.of(self.cell, self.dtype, self.hidden, self.shapes)


def recurrence_of(cycle: Cycle, in_cycles: set[Node], flow: Flow) -> Recurrence:
    """Heads are recurrences of their own, unless a dense product or a norm joins them."""
    try:
        return _recurrence(Elements(cycle, in_cycles, flow, joins_heads=False))
    except NotACell:
        if any(node.name == "dot_general" and axes.dot_of(node, 0).heads for node in cycle.nodes):
            with contextlib.suppress(NotACell):
                return _recurrence(Elements(cycle, in_cycles, flow, joins_heads=True))
        raise


def _recurrence(elements: Elements) -> Recurrence:
    cycle, (states, outputs) = elements.cycle, read(elements)
    sinks = [*states, *(outputs or states[:1])]
    needed = elements.terms.needed_by(each.term for each in sinks)
    hidden = _aligned(max(*(t.width for t in needed), *(each.column.width for each in sinks)))
    folded = Folded(elements, states, sinks[len(states) :], hidden)
    new, written = folded.sinks[: len(states)], list(dict.fromkeys(folded.sinks[len(states) :]))
    terms = folded.terms.needed_by(folded.sinks)

    kept = [t for t in terms if t.role == Role.KEEP and t.detail is not JOINS_SUM]
    sums = _in_order_of_inputs([t for t in terms if t.role == Role.SUM]) + kept
    # A cell has an input even if it is only zeros, and so a sum to add it to.
    spare = not any(each.role == Role.SUM for each in sums)
    groups = _staged(terms)
    totals = [t for group in groups for t in group if t.role == Role.TOTAL]
    numbers = {term: n for n, term in enumerate([*sums, *totals], start=spare)}
    numbers |= {gate: numbers[t] for t in sums if t.role == Role.SUM for gate in t.operands}
    for group in groups:
        group.sort(key=numbers.__getitem__)
    given = {
        role: list(dict.fromkeys(t.detail for t in terms if t.role == role))
        for role in (Role.SCALAR, Role.CONSTANT)
    }

    def place(term: Term) -> tuple[Role, Hashable]:
        if term.role in given:
            return term.role, given[term.role].index(term.detail)
        return (Role.SUM, numbers[term]) if term in numbers else (term.role, term.detail)

    of_sums = [Sum()] * spare + [t.detail or Sum() for t in sums]
    products = [[t.detail for t in group] for group in groups if group[0].role == Role.GATE]
    cell = Cell(
        name="scan",
        step=Program.of(_with_exchanges(terms, groups), new, written, place),
        input_gates=max(1, sum(bool(each.inputs) for each in of_sums)),
        stages=tuple(Stage(_kind(g[0]), tuple(numbers[t] for t in g)) for g in groups),
        after_reset=(0.0,) * len(states),
        output_count=len(written),
        scalar_count=len(given[Role.SCALAR]),
        constant_count=len(given[Role.CONSTANT]),
    )
    precision = _precision(cycle)
    if not products or precision == Precision.HIGHEST or not may_be_quick(cell):
        cell = dataclasses.replace(cell, is_exact=True)
    _check(cycle, cell, hidden)
    planes = [Result(True, written.index(each)) for each in folded.sinks[len(states) :]]
    return Recurrence(
        cycle=cycle,
        batches=elements.batches,
        cell=cell,
        dtype=np.dtype(np.float32) if kept else _dtype(cycle),
        precision=precision,
        heads=len(states[0].column.places),
        hidden=hidden,
        shapes=tuple(map(_shape, products)),
        known=elements.known,
        state=_initial(elements, states),
        sums=of_sums,
        gates=products,
        scalars=given[Role.SCALAR],
        constants=given[Role.CONSTANT],
        reached=folded.reached,
        results=[
            *_results(
                elements, cycle.old, states, [Result(False, n) for n in range(len(new))], hidden
            ),
            *_results(elements, cycle.outputs, outputs, planes, hidden),
        ],
    )


def _aligned(units: int) -> int:
    # The products around a wide cell are slow unless their rows are a multiple of 16 bytes.
    return units + -units % (device.UNIT_ALIGNMENT if units <= 512 else 8)


def _shape(gates: Sequence[Gate]) -> ProductShape:
    widths = (max(getattr(g, side).width for g in gates) for side in ("operand", "result"))
    return ProductShape(len(gates), *map(_aligned, widths))


def _in_order_of_inputs(sums: list[Term]) -> list[Term]:
    """Those with an input come first, as they lie in memory, so that they need no copy."""

    def order(term: Term) -> tuple[int, int]:
        return (0, ~term.detail.inputs[0].ids[0, 0]) if term.detail.inputs else (1, 0)

    return sorted(sums, key=order)


def _kind(term: Term) -> Kind:
    return {Role.GATE: Kind.PRODUCT, Role.KEEP: Kind.KEEP}.get(term.role, term.detail)


def _staged(terms: Sequence[Term]) -> list[list[Term]]:
    """Joins the products of one operand, and the reductions that don't wait for each other."""
    groups = collections.defaultdict[Any, list[Term]](list)
    for term in terms:
        if term.role in (Role.GATE, Role.TOTAL, Role.KEEP):
            groups[term.level, _kind(term), term.role == Role.GATE and term.operands].append(term)
    return sorted(groups.values(), key=lambda group: group[0].level)


def _with_exchanges(terms: Sequence[Term], groups: Sequence[list[Term]]) -> list[Term]:
    """Each level's exchanges, and then its terms."""

    def exchange(group: list[Term]) -> Term:
        operands = group[:1] if group[0].role == Role.GATE else group
        return Term(Role.EXCHANGE, None, tuple(each.operands[0] for each in operands))

    exchanges = [(group[0].level, exchange(group)) for group in groups]
    others = [(term.level, term) for term in terms if term.role != Role.GATE]
    return [term for _, term in sorted([*exchanges, *others], key=lambda pair: pair[0])]


def _check(cycle: Cycle, cell: Cell, hidden: int) -> None:
    counts = {
        "products": len(cell.products),
        "reductions": len(cell.reductions),
        "sums": cell.sum_count + cell.total_count + cell.scalar_count,
        "outputs": cell.output_count,
        "constants": cell.constant_count,
        "units": hidden,
    }
    for name, count in counts.items():
        if count > _MOST[name]:
            what = f"{count:,} {name}, where a cell has up to {_MOST[name]:,}"
            counted = {"products": {"dot_general"}, "reductions": axes.REDUCTIONS}.get(name, ())
            if nodes := [node for node in cycle.nodes if node.name in counted]:
                raise nodes[-1].refusal(what)
            raise NotACell(f"the recurrence holds {what}")
    with cycle.nodes[-1].blamed():
        emit_cell(cell)


def _precision(cycle: Cycle) -> Precision:
    """That of its most exacting product. In 16 bits, all come to the same."""
    float32 = np.dtype(np.float32)
    is_highest = any(
        resolve_precision(axes.dot_of(node, 0).precision, float32) == Precision.HIGHEST
        for node in cycle.nodes
        if node.name == "dot_general" and any(v.aval.dtype == float32 for v in node.invars)
    )
    return Precision.HIGHEST if is_highest else Precision.DEFAULT


def _dtype(cycle: Cycle) -> np.dtype:
    """16 bits only if all that has a row for each step has them, and all that joins a kept sum."""
    products = (
        v
        for node in cycle.nodes
        if node.name == "dot_general"
        for v in (*node.invars, *node.outvars)
    )
    addends = (v for node in cycle.nodes if node.name == "add" for v in node.invars)
    biases = (v for v in addends if not v.per_step and v.aval.shape)
    inputs = (
        v for node in cycle.nodes for v in node.invars if v.per_step and not _is_own(cycle, v)
    )
    values = *cycle.old, *cycle.outputs, *products, *biases, *inputs
    dtypes = {each.aval.dtype for each in values if jnp.issubdtype(each.aval.dtype, jnp.floating)}
    return dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float32)


def _is_own(cycle: Cycle, value: Value) -> bool:
    return any(value.carries & each.carries for each in cycle.old)


def _initial(elements: Elements, states: Sequence[Sink]) -> list[Plane]:
    ids = [
        elements.known.add(Given(n), [elements.ids[old].size], False, True)
        for n, old in enumerate(elements.cycle.old)
    ]
    return [Plane(ids[column.label.detail][column.places]) for column, _ in states]


def _results(
    elements: Elements, values: Sequence[Value], sinks: Sequence[Sink], keys: Any, hidden: int
) -> list[Ids]:
    """Where each element of the values lies in the cell's results."""
    found = [np.empty(elements.ids[each].size, int) for each in values]
    for (column, _), key in zip(sinks, keys, strict=False):
        ids = elements.known.add(Given(key), (len(column.places), hidden), True, True)
        found[column.label.detail][column.places] = ids[:, : column.width]
    return found
