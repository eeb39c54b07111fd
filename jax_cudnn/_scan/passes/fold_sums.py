"""Brings a unit's terms to the kernels' form, which has no `External` and no `Reduce`.

Whatever is added to a matmul joins it in one sum, which is then its only residual. A plane
narrower than the cell is masked, so that its idle units neither reach the others nor hold NaN.
"""

import collections
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jax_cudnn._recurrence import Kind
from jax_cudnn._recurrence.codegen.primitives import TO_FLOAT, operation, with_slope_of
from jax_cudnn._scan.ir.external import Ids
from jax_cudnn._scan.ir.step import (
    Constant,
    External,
    Gate,
    Keep,
    Plane,
    Reduce,
    Scalar,
    Sink,
    Sum,
    Total,
    UnitStep,
)
from jax_cudnn._scan.ir.terms import Apply, Literal, Read, Term, Terms

_ADD, _SUB, _MUL = (Apply(operation(name)) for name in ("add", "sub", "mul"))


def fold_sums(step: UnitStep) -> UnitStep:
    folder = _Folder(step)
    states, outputs = (list(map(folder.sink, sinks)) for sinks in (step.states, step.outputs))
    ops = [term.op for term in folder.with_gradients]
    read = (op for op in ops if isinstance(op, External | Gate))
    reached = frozenset(op.plane if isinstance(op, External) else op for op in read)
    return step._replace(terms=folder.terms, states=states, outputs=outputs, reached=reached)


class _Addends(NamedTuple):
    gates: tuple[Term, ...] = ()
    external: tuple[Plane, ...] = ()
    others: tuple[Term, ...] = ()
    # Whether one of them was rounded. Else they may cancel exactly, so their order must stay.
    is_rounded: bool = False


class _Folder:
    def __init__(self, step: UnitStep) -> None:
        sinks, needed = [sink.term for sink in (*step.states, *step.outputs)], step.needed
        self.terms, self._externals = Terms(), step.graph.region.inputs.externals
        self._hidden, self._new_states = step.hidden, set(sinks[: len(step.states)])
        self._uses = collections.Counter([*(t for term in needed for t in term.operands), *sinks])
        self._has_stages = any(term.level for term in needed)
        # The backward pass finds a maximum's place by equality, so it must see the same bits.
        maxima = (t for t in needed if isinstance(t.op, Reduce) and t.op.kind == Kind.MAX)
        self._residuals = {operand for term in maxima for operand in term.operands}
        self.with_gradients = _with_gradients(needed, sinks)
        self._addends: dict[Term, _Addends] = {}
        self._values: dict[Term, Term] = {}
        for term in needed:
            self._addends[term] = self._addends_of(term)

    def sink(self, sink: Sink) -> Sink:
        term = self._for_units(self._value(sink.term), sink.column.width)
        return Sink(sink.column, self._masked(term, sink.column.width))

    def _addends_of(self, term: Term) -> _Addends:
        op = term.op
        if isinstance(op, External):
            is_rounded = self._externals.holds_matmul(op.plane.ids.ravel())
            return _Addends(external=(op.plane,), is_rounded=is_rounded)
        if op == _ADD:
            a, b = (self._part(operand, term.width) for operand in term.operands)
            joined = a.gates + b.gates, a.external + b.external, a.others + b.others
            return _Addends(*joined, self._has_stages and (a.is_rounded or b.is_rounded))
        if op == _SUB and term in self._new_states and self._addends[term.operands[0]].gates:
            part, less = self._part(term.operands[0], term.width), self._value(term.operands[1])
            less = self._apply("neg", self._for_units(less, term.width))
            return part._replace(others=(*part.others, less))
        operands = list(map(self._value, term.operands))
        if op.is_stage and term not in self.with_gradients:
            # Its stage would otherwise hand back zeros, which an infinite slope turns into NaN.
            operands = [self._apply("stop_gradient", operand) for operand in operands]
        if isinstance(op, Gate):
            operand = self._masked(operands[0], op.operand.width)
            return _Addends((self.terms.make(op, operand, width=term.width),), is_rounded=True)
        if isinstance(op, Reduce):
            reduce = self._sum if op.kind == Kind.SUM else self._max
            return _Addends(others=(reduce(operands, op.widths),))
        operands = [self._for_units(operand, term.width) for operand in operands]
        made = self.terms.make(op, *operands, width=term.width)
        made = self._with_idle_ones(made) if isinstance(op, Read) else made
        return _Addends(others=(made,), is_rounded=op == _MUL)

    def _part(self, term: Term, width: int) -> _Addends:
        """The addends that a term brings to a larger sum."""
        addends = self._addends[term]
        may_regroup = addends.is_rounded or len(addends.external) + len(addends.others) == 1
        if (
            may_regroup
            and self._uses[term] == 1
            and term not in self._residuals
            and term.width == width
        ):
            return addends
        return _Addends(others=(self._for_units(self._value(term), width),))

    def _split(self, whole: Plane, is_alone: bool) -> list[Plane]:
        """Splits a sum into its terms, unless the kernels would add them in a harmful order."""
        ids, externals = whole.ids.ravel(), self._externals
        parts = externals.addends(ids) if self._has_stages else [ids]
        is_input_and_bias = len(parts) == 2 and sum(map(self._is_bias, parts)) == 1
        if not (externals.holds_matmul(ids) or (is_alone and is_input_and_bias)):
            parts = [ids]
        return [Plane(externals, p.reshape(whole.ids.shape), not whole.width) for p in parts]

    def _is_bias(self, ids: Ids) -> bool:
        return not (self._externals.per_step(ids) or self._externals.per_sequence(ids))

    def _given(self, plane: Plane, width: int) -> Term:
        op = Scalar(plane) if self._externals.per_step(plane.ids) else Constant(plane)
        given = self._with_idle_ones(self.terms.make(op, width=plane.width))
        return self._for_units(given, width)

    def _value(self, term: Term) -> Term:
        if term not in self._values:
            gates, external, others, _ = self._addends[term]
            planes = [part for whole in external for part in self._split(whole, len(external) == 1)]
            inputs = tuple(p for p in planes if p.width and self._externals.per_step(p.ids))
            biases = tuple(p for p in planes if p.width and self._is_bias(p.ids))
            biases = biases if self._has_stages and (gates or inputs) else ()
            rest = (self._given(p, term.width) for p in planes if p not in (*inputs, *biases))
            others = (*rest, *others)
            if gates and others and term in self._new_states and not any(t.level for t in others):
                # With all of a new state in its sum, the backward pass may not need the old one.
                residual = self._combined("add", others)
                gates += (self.terms.make(Keep(joins_sum=True), residual, width=term.width),)
                others = ()
            if gates or inputs:
                total = self.terms.make(Sum(inputs, biases), *gates, width=term.width)
                others = (self._with_idle_ones(total), *others)
            value = self._combined("add", others)
            if term in self._residuals:
                value = self.terms.make(Keep(joins_sum=False), value, width=term.width)
            self._values[term] = value
        return self._values[term]

    def _sum(self, operands: Sequence[Term], widths: Sequence[int]) -> Term:
        part = self._combined("add", map(self._masked, operands, widths))
        return self.terms.make(Total(Kind.SUM), part)

    def _max(self, operands: Sequence[Term], widths: Sequence[int]) -> Term:
        """Takes a maximum. As in JAX, its derivative is the mean over the units that tie."""
        masked = (self._masked(*pair, -np.inf) for pair in zip(operands, widths, strict=True))
        part = self._apply("stop_gradient", self._combined("max", masked))
        top = self.terms.make(Total(Kind.MAX), part)
        wins = [self.terms.apply(TO_FLOAT, self._apply("eq", term, top)) for term in operands]
        count = self._sum(wins, widths)
        winners = [self._apply("mul", *pair) for pair in zip(wins, operands, strict=True)]
        mean = self._apply("div", self._sum(winners, widths), self._apply("stop_gradient", count))
        return self.terms.apply(with_slope_of, top, mean)

    def _for_units(self, term: Term, width: int) -> Term:
        """Spreads a shared value over the units, so that the idle ones give it no gradient."""
        is_shared = width and not term.width and not isinstance(term.op, Literal)
        if not is_shared or width == self._hidden:
            return term
        return self.terms.apply(_gradient_where, self._is_real(width), term)

    def _with_idle_ones(self, term: Term) -> Term:
        """Sets idle units to 1. `checkify` would report a 0's NaN in a quotient or a logarithm."""
        return self._masked(term, term.width, 1.0) if term.width else term

    def _masked(self, term: Term, width: int, neutral: float = 0.0) -> Term:
        if width == self._hidden:
            return term
        return self._apply("select_n", self._is_real(width), self.terms.literal(neutral), term)

    def _is_real(self, width: int) -> Term:
        numbers = self.terms.make(Constant(None), width=width)
        return self._apply("lt", numbers, self.terms.literal(width))

    def _apply(self, name: str, *operands: Term) -> Term:
        return self.terms.apply(operation(name), *operands)

    def _combined(self, name: str, terms: Iterable[Term]) -> Term:
        return functools.reduce(functools.partial(self._apply, name), terms)


def _with_gradients(terms: Sequence[Term], sinks: Sequence[Term]) -> set[Term]:
    """The terms that a sink's gradient reaches."""
    reached = set(sinks)
    for term in reversed(terms):
        is_flat = isinstance(term.op, Apply) and getattr(term.op.operation, "is_flat", False)
        if term in reached and not is_flat:
            reached.update(term.operands)
    return reached


def _gradient_where(condition: jax.Array, x: jax.Array) -> jax.Array:
    return operation("select_n")(condition, operation("stop_gradient")(x), x)
