"""Brings a unit's terms to the kernels' form.

Whatever is added to a product joins it in one sum, which is all that training then keeps. A plane
narrower than the cell is masked, so that its idle units neither reach the others nor hold NaN.
"""

import collections
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jax_cudnn._recurrence import Kind
from jax_cudnn._recurrence.codegen.primitives import TO_FLOAT, Operation, operation, with_slope_of
from jax_cudnn._scan.elements import Elements
from jax_cudnn._scan.known import Ids
from jax_cudnn._scan.program import Role, Term, Terms
from jax_cudnn._scan.reading import Plane, Sink

UNIT_NUMBERS = None  # the constant that holds each unit's own number
JOINS_SUM = True  # the detail of a kept term that has no sum of its own


class Sum(NamedTuple):
    """What a sum holds besides its gates."""

    inputs: tuple[Plane, ...] = ()
    biases: tuple[Plane, ...] = ()


class _Addends(NamedTuple):
    gates: tuple[Term, ...] = ()
    known: tuple[Plane, ...] = ()
    others: tuple[Term, ...] = ()
    # Whether one of them was rounded. Else they may cancel exactly, so their order must stay.
    is_rounded: bool = False


class Folded:
    """The same sinks, in terms that hold no `Role.KNOWN`."""

    def __init__(
        self, elements: Elements, states: Sequence[Sink], outputs: Sequence[Sink], hidden: int
    ) -> None:
        sinks, self._new_states = [*states, *outputs], {each.term for each in states}
        self.terms, self._known, self._hidden = Terms(), elements.known, hidden
        needed = elements.terms.needed_by(each.term for each in sinks)
        self._uses = collections.Counter(each for term in needed for each in term.operands)
        self._uses.update(each.term for each in sinks)
        self._has_stages = any(term.level for term in needed)
        # The backward pass finds a maximum's place by equality, so it must see the same bits.
        maxima = (t for t in needed if t.role == Role.TOTAL and t.detail[0] == Kind.MAX)
        self._kept = {each for term in maxima for each in term.operands}
        self._with_gradients = _with_gradients(needed, sinks)
        self.reached = {t.detail for t in self._with_gradients if t.role in (Role.KNOWN, Role.GATE)}
        self._addends: dict[Term, _Addends] = {}
        self._values: dict[Term, Term] = {}
        for term in needed:
            self._addends[term] = self._addends_of(term)
        self.sinks = [
            self._masked(self._for_units(self._value(term), column.width), column.width)
            for column, term in sinks
        ]

    def _addends_of(self, term: Term) -> _Addends:
        if term.role == Role.KNOWN:
            is_rounded = self._known.holds_product(term.detail.ids.ravel())
            return _Addends(known=(term.detail,), is_rounded=is_rounded)
        if term.role == Role.APPLY and term.detail == operation("add"):
            a, b = (self._part(operand, term.width) for operand in term.operands)
            is_rounded = self._has_stages and (a.is_rounded or b.is_rounded)
            return _Addends(a.gates + b.gates, a.known + b.known, a.others + b.others, is_rounded)
        if term.role == Role.APPLY and term.detail == operation("sub") and term in self._new_states:
            first, second = term.operands
            if self._addends[first].gates:
                part, less = self._part(first, term.width), self._value(second)
                less = self._apply("neg", self._for_units(less, term.width))
                return part._replace(others=(*part.others, less))
        operands = [self._value(each) for each in term.operands]
        if term.role != Role.APPLY and term not in self._with_gradients:
            # Else its stage would hand back zeros, which an infinite slope turns into NaN.
            operands = [self._apply("stop_gradient", each) for each in operands]
        if term.role == Role.GATE:
            operand = self._masked(operands[0], term.detail.operand.width)
            gate = self.terms.make(Role.GATE, term.detail, operand, width=term.width)
            return _Addends(gates=(gate,), is_rounded=True)
        if term.role == Role.TOTAL:
            kind, widths = term.detail
            return _Addends(
                others=((self._sum if kind == Kind.SUM else self._max)(operands, widths),)
            )
        operands = [self._for_units(each, term.width) for each in operands]
        made = self.terms.make(term.role, term.detail, *operands, width=term.width)
        made = self._with_idle_ones(made) if term.role == Role.STATE else made
        return _Addends(others=(made,), is_rounded=term.detail == operation("mul"))

    def _part(self, term: Term, width: int) -> _Addends:
        """What it brings to a larger sum."""
        addends = self._addends[term]
        may_regroup = addends.is_rounded or len(addends.known) + len(addends.others) == 1
        if may_regroup and self._uses[term] == 1 and term not in self._kept and term.width == width:
            return addends
        return _Addends(others=(self._for_units(self._value(term), width),))

    def _split(self, whole: Plane, is_alone: bool) -> list[Plane]:
        """Into the terms of its sum, unless the kernels would then add them in a harmful order."""
        ids = whole.ids.ravel()
        parts = self._known.addends(ids) if self._has_stages else [ids]
        is_input_and_bias = len(parts) == 2 and sum(map(self._is_bias, parts)) == 1
        if not (self._known.holds_product(ids) or (is_alone and is_input_and_bias)):
            parts = [ids]
        return [Plane(part.reshape(whole.ids.shape), is_shared=not whole.width) for part in parts]

    def _is_bias(self, ids: Ids) -> bool:
        return not (self._known.per_step(ids) or self._known.per_sequence(ids))

    def _given(self, plane: Plane, width: int) -> Term:
        role = Role.SCALAR if self._known.per_step(plane.ids) else Role.CONSTANT
        given = self._with_idle_ones(self.terms.make(role, plane, width=plane.width))
        return self._for_units(given, width)

    def _value(self, term: Term) -> Term:
        if term not in self._values:
            gates, known, others, _ = self._addends[term]
            planes = [part for whole in known for part in self._split(whole, len(known) == 1)]
            inputs = tuple(p for p in planes if p.width and self._known.per_step(p.ids))
            biases = tuple(p for p in planes if p.width and self._is_bias(p.ids))
            biases = biases if self._has_stages and (gates or inputs) else ()
            rest = (self._given(p, term.width) for p in planes if p not in (*inputs, *biases))
            others = (*rest, *others)
            if gates and others and term in self._new_states and not any(t.level for t in others):
                # With all of a new state in its sum, the backward pass may not need the old one.
                kept = self._combined("add", others)
                gates += (self.terms.make(Role.KEEP, JOINS_SUM, kept, width=term.width),)
                others = ()
            if gates or inputs:
                total = self.terms.make(Role.SUM, Sum(inputs, biases), *gates, width=term.width)
                others = (self._with_idle_ones(total), *others)
            value = self._combined("add", others)
            if term in self._kept:
                value = self.terms.make(Role.KEEP, None, value, width=term.width)
            self._values[term] = value
        return self._values[term]

    def _sum(self, operands: Sequence[Term], widths: Sequence[int]) -> Term:
        part = self._combined("add", map(self._masked, operands, widths))
        return self.terms.make(Role.TOTAL, Kind.SUM, part)

    def _max(self, operands: Sequence[Term], widths: Sequence[int]) -> Term:
        """As in JAX, its derivative is the mean over the units that tie for it."""
        masked = (self._masked(*each, -np.inf) for each in zip(operands, widths, strict=True))
        part = self._apply("stop_gradient", self._combined("max", masked))
        top = self.terms.make(Role.TOTAL, Kind.MAX, part)
        wins = [self.terms.apply(TO_FLOAT, self._apply("eq", each, top)) for each in operands]
        count = self._sum(wins, widths)
        winners = [self._apply("mul", *each) for each in zip(wins, operands, strict=True)]
        mean = self._apply("div", self._sum(winners, widths), self._apply("stop_gradient", count))
        return self.terms.apply(with_slope_of, top, mean)

    def _for_units(self, term: Term, width: int) -> Term:
        """A value that all units share gets no gradient from the idle ones."""
        is_shared = width and not term.width and term.role != Role.LITERAL
        if not is_shared or width == self._hidden:
            return term
        return self.terms.apply(_gradient_where, self._is_real(width), term)

    def _with_idle_ones(self, term: Term) -> Term:
        """Zeros would give NaN in a quotient or a logarithm, which `checkify` would then report."""
        return self._masked(term, term.width, 1.0) if term.width else term

    def _masked(self, term: Term, width: int, neutral: float = 0.0) -> Term:
        if width == self._hidden:
            return term
        return self._apply("select_n", self._is_real(width), self.terms.literal(neutral), term)

    def _is_real(self, width: int) -> Term:
        numbers = self.terms.make(Role.CONSTANT, UNIT_NUMBERS, width=width)
        return self._apply("lt", numbers, self.terms.literal(width))

    def _apply(self, name: str, *operands: Term) -> Term:
        return self.terms.apply(operation(name), *operands)

    def _combined(self, name: str, terms: Iterable[Term]) -> Term:
        return functools.reduce(functools.partial(self._apply, name), terms)


def _with_gradients(terms: Sequence[Term], sinks: Sequence[Sink]) -> set[Term]:
    """Those that a sink's gradient reaches."""
    reached = {each.term for each in sinks}
    for term in reversed(terms):
        if term in reached and not (isinstance(term.detail, Operation) and term.detail.is_flat):
            reached.update(term.operands)
    return reached


def _gradient_where(condition: jax.Array, x: jax.Array) -> jax.Array:
    return operation("select_n")(condition, operation("stop_gradient")(x), x)
