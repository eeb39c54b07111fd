"""Reads a recurrence's columns as terms: what one unit computes, and from what."""

import collections
import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from jax_cudnn._recurrence import Kind
from jax_cudnn._recurrence.codegen.primitives import operation
from jax_cudnn._scan.elements import Elements, Job, Row
from jax_cudnn._scan.known import Ids
from jax_cudnn._scan.program import Role, Term
from jax_cudnn._scan.units import Column, columns_of, shuffle_refusal

MOST_STATES = 6


class Plane:
    """Known elements, as `[heads, units]`; or `[heads, 1]` if a head's units share them."""

    def __init__(self, ids: Ids, is_shared: bool = False) -> None:
        is_uniform = ids.shape[1] > 1 and bool(np.all(ids == ids[:, :1]))
        self.ids = ids[:, :1] if is_uniform else ids
        self.width = 0 if is_shared or is_uniform else ids.shape[1]
        self._key = self.width, self.ids.tobytes()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plane) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


@dataclasses.dataclass(frozen=True, eq=False)
class Gate:
    """Where the weights from one column to another lie."""

    rows: list[Row]  # for each head
    result: Column
    operand: Column


class Sink(NamedTuple):
    column: Column
    term: Term


class Reading(NamedTuple):
    states: list[Sink]  # each state's column, and its new value
    outputs: list[Sink]


def read(elements: Elements) -> Reading:
    columns, terms = columns_of(elements), elements.terms
    states = [each for each in columns if each.label.job == Job.STATE]
    _check_states(elements, states)
    found: dict[Column, Term] = {}
    new: dict[Column, Term] = {}
    operands_of_rows = collections.defaultdict[bytes, list[Column]](list)

    def as_dtype(term: Term, dtype: np.dtype) -> Term:
        return terms.apply(operation("ne"), term, terms.literal(0)) if dtype == np.bool_ else term

    def result_of_row(column: Column) -> Term:
        operands = operands_of_rows[column.rows[:, 0].tobytes()]
        rows = [elements.rows[n] for n in column.rows[:, 0]]
        _check_row(elements, rows[0], [column, *operands])
        if column.label.detail == "dot_general":
            gates = (
                terms.make(Role.GATE, Gate(rows, column, each), found[each], width=column.width)
                for each in operands
            )
            return functools.reduce(functools.partial(terms.apply, operation("add")), gates)
        parts = [found[each] for each in operands]
        if is_minimum := column.label.detail == "reduce_min":
            parts = [terms.apply(operation("neg"), each) for each in parts]
        kind = Kind.SUM if column.label.detail == "reduce_sum" else Kind.MAX
        total = terms.make(Role.TOTAL, (kind, tuple(each.width for each in operands)), *parts)
        return terms.apply(operation("neg"), total) if is_minimum else total

    for column in columns:
        (job, detail, literals), operands = column.label, (found[each] for each in column.operands)
        match job:
            case Job.STATE:
                state = terms.make(Role.STATE, states.index(column), width=column.width)
                found[column] = as_dtype(state, elements.cycle.old[detail].aval.dtype)
            case Job.KNOWN:
                plane = Plane(column.places, column.is_shared)
                found[column] = as_dtype(terms.make(Role.KNOWN, plane, width=plane.width), detail)
            case Job.APPLY:
                found[column] = terms.apply(detail, *(each or next(operands) for each in literals))
            case Job.RESULT:
                found[column] = result_of_row(column)
            case Job.NEW_STATE:
                new[column.operands[0]] = found[column.operands[1]]
            case _:
                (found[column],) = operands
                if job == Job.OPERAND:
                    operands_of_rows[column.rows[:, 0].tobytes()].append(column)
    outputs = [Sink(each, found[each]) for each in columns if each.label.job == Job.OUTPUT]
    return Reading([Sink(each, new[each]) for each in states], outputs)


def _is_in_order(column: Column) -> bool:
    return bool(np.all(np.diff(column.places) > 0))


def _check_states(elements: Elements, states: list[Column]) -> None:
    if len(states) > MOST_STATES:
        raise shuffle_refusal(elements, f"more than {MOST_STATES} states")
    widths = {(each.label, each.width) for each in states}
    if len(widths) != len(dict(widths)) or not all(map(_is_in_order, states)):
        raise shuffle_refusal(elements, "a state whose parts differ in width")


def _check_row(elements: Elements, row: Row, columns: list[Column]) -> None:
    if row.matrix and not all(map(_is_in_order, columns)):
        raise shuffle_refusal(elements, "a product that takes them out of order")
