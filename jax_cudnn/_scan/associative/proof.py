"""Proves that equations are an associative scan, and reads its operator.

Each plane of each array gets a meaning: one component of the total over some steps. Slices and pads
move those. The operator must join neighbouring totals, by the same formula wherever it is applied.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jax_cudnn._jax import jaxprs
from jax_cudnn._recurrence.codegen import primitives
from jax_cudnn._scan.associative import planes
from jax_cudnn._scan.associative.calls import is_operator
from jax_cudnn._scan.associative.formulas import Apply, Formula, Number, Read, leaves
from jax_cudnn._scan.associative.spans import Span, joined, require
from jax_cudnn._scan.ir.body import NotACell
from jax_cudnn._scan.ir.signature import Kind, Ties, signature_of
from jax_cudnn._tiled import operations


class Plane(NamedTuple):
    """A plane of an array from outside."""

    atom: Any
    place: tuple[int, ...]


class Proof(NamedTuple):
    """What an associative scan computes.

    Attributes:
        sources: For each component, its steps. The last few are constants that the operator reads.
        formulas: For each component but those, its total from the earlier and later totals.
        results: For each array that is read afterwards, the component of each plane.
    """

    axes: planes.Axes
    steps: int
    reverse: bool
    sources: Sequence[Plane]
    formulas: Sequence[Formula]
    results: Sequence[tuple[Any, np.ndarray]]


def prove(equations: Sequence[JaxprEqn], results: Sequence[Any]) -> Proof:
    """Raises `NotACell` unless the results hold all the running totals of one operator."""
    # At the last level, JAX applies the operator to empty arrays.
    equations = [e for e in equations if any(t.size for t in jaxprs.result_types(e))]
    sides = {id(equation): is_operator(equation) for equation in equations}
    reader = _Reader(planes.Axes(equations, lambda equation: sides[id(equation)]))
    for of_operator, run in itertools.groupby(equations, lambda equation: sides[id(equation)]):
        reader.seal()
        for equation in run:
            reader.apply(equation, of_operator)
    return reader.proof(results)


@dataclasses.dataclass(frozen=True, eq=False)
class _Total:
    """A plane of totals. Those that the reader has tied are the same component."""

    span: Span
    is_flipped: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class _Outside:
    plane: Plane
    is_flipped: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class _Padded:
    total: _Total
    places: slice


class _Reader:
    def __init__(self, axes: planes.Axes) -> None:
        self._axes, self._ties = axes, Ties()
        self._grids: dict[int, np.ndarray] = {}
        self._fresh: list[int] = []  # the variables of the operator's last application
        self._sources: list[tuple[_Total, _Outside, int]] = []  # each with its number of steps
        self._definitions: list[tuple[_Total, Apply, Span]] = []  # each with its earlier span
        self._sealed: dict[Apply, _Total] = {}
        self._stale: set[int] = set()

    def seal(self) -> None:
        """Ends an application of the operator. What reads its results next finds totals."""
        self._stale.update(self._fresh)
        self._fresh.clear()

    def apply(self, equation: JaxprEqn, of_operator: bool) -> None:
        name = equation.primitive.name
        atoms = zip(equation.invars, jaxprs.operand_types(equation), strict=True)
        grids = [self._read(atom) for atom, aval in atoms if aval.size]
        if of_operator:
            self._fresh += map(id, equation.outvars)
        if name in planes.CUTS and of_operator:
            require(len(grids) == len(equation.invars))
            found = planes.cut(equation, grids)
        elif name in ("slice", "concatenate", "pad", "rev"):
            found = [_each(functools.partial(self._along_time, equation), grids)]
        else:
            found = [self._by_signature(equation, grids, of_operator)]
        for variable, grid in zip(equation.outvars, found, strict=True):
            self._axes.labels(variable)
            self._grids[id(variable)] = np.broadcast_to(grid, self._axes.grid(variable))

    def _read(self, atom: Any) -> np.ndarray:
        if isinstance(atom, Literal):
            require(np.shape(atom.val) == ())
            dtype = operations.working_dtype(atom.aval)
            return np.array(Number(np.asarray(atom.val).astype(dtype).tobytes(), dtype))
        if id(atom) not in self._grids:
            grid = self._grids[id(atom)] = np.empty(self._axes.grid(atom), object)
            for index in np.ndindex(grid.shape):
                grid[index] = _Outside(Plane(atom, index))
        grid = self._grids[id(atom)]
        return _each(self._total_of, [grid]) if id(atom) in self._stale else grid

    def _total_of(self, term: Any) -> Any:
        if isinstance(term, Apply) and term not in self._sealed:
            spans = {leaf.span for leaf in leaves(term) if isinstance(leaf, _Total)}
            require(len(spans) == 2)
            earlier, later = sorted(spans, key=lambda span: span.ends[0])
            require(earlier.precedes(later))
            self._sealed[term] = total = _Total(earlier.then(later))
            self._definitions.append((total, term, earlier))
        return self._sealed.get(term, term)

    def _by_signature(
        self, equation: JaxprEqn, grids: Sequence[np.ndarray], of_operator: bool
    ) -> Any:
        signature = signature_of(equation)
        require(len(grids) == len(signature.operands))
        order = *signature.result, *signature.summed
        grids = [
            planes.lined_up(*pair, order) for pair in zip(grids, signature.operands, strict=True)
        ]
        if signature.kind == Kind.MOVE or _keeps_values(equation):
            return grids[0]
        if not of_operator:
            return _each(functools.partial(self._interleaved, equation), grids)
        if signature.kind == Kind.POINTWISE:
            return _each(_applying(operations.function_of(equation, rounds=False)), grids)
        dtype = operations.working_dtype(equation.outvars[0].aval)
        convert = primitives.Operation("convert_element_type", "{0}", (dtype,))
        add, multiply = (_applying(primitives.operation(name)) for name in ("add", "mul"))
        factors = [_each(_applying(convert), [grid]) for grid in grids]
        products = _each(multiply, factors) if len(factors) > 1 else factors[0]
        products = products.reshape(*products.shape[: len(signature.result)], -1)
        addends = [products[..., n] for n in range(products.shape[-1])]
        return _each(lambda *terms: functools.reduce(add, terms), addends)

    def _along_time(self, equation: JaxprEqn, *terms: Any) -> Any:
        name, axes, (term, *others) = equation.primitive.name, planes.changed_axes(equation), terms
        if not axes:
            return term
        require(len(axes) == 1)
        axis, sizes = axes[0], [t.shape[axes[0]] for t in jaxprs.operand_types(equation) if t.ndim]
        if name == "rev":
            require(isinstance(term, _Outside | _Total) and not term.is_flipped)
            self._ties.join(term, flipped := dataclasses.replace(term, is_flipped=True))
            return flipped
        if isinstance(term, _Outside) and name == "slice":
            self._sources.append((total := _Total(Span(range(1, sizes[0] + 1), 1)), term, sizes[0]))
            term = total
        totals, sizes = [term] if name == "pad" else [term, *others], list(filter(None, sizes))
        for total, size in zip(totals, sizes, strict=True):
            require(
                isinstance(total, _Total) and not total.is_flipped and len(total.span.ends) == size
            )
        if name == "pad":
            low, high, between = equation.params["padding_config"][axis]
            require(isinstance(others[0], Number) and not any(others[0].bits) and between == 1)
            require(low in (0, 1) and high >= 0)
            return _Padded(term, slice(low, None, 2))
        if name == "slice":
            span = term.span._replace(ends=term.span.ends[planes.slice_along(equation, axis)])
            return self._made_of(span, totals)
        places = itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(sizes)]))
        return self._made_of(
            joined(list(zip((t.span for t in totals), places, strict=True))), totals
        )

    def _interleaved(self, equation: JaxprEqn, *terms: Any) -> _Total:
        require(equation.primitive.name in ("add", "or"))
        require(all(isinstance(term, _Padded) for term in terms))
        require([term.places.start for term in terms] == [0, 1])
        span = joined([(term.total.span, term.places) for term in terms])
        return self._made_of(span, [term.total for term in terms])

    def _made_of(self, span: Span, parts: Sequence[_Total]) -> _Total:
        total = _Total(span)
        for part in parts:
            self._ties.join(part, total)
        return total

    def proof(self, results: Sequence[Any]) -> Proof:
        self.seal()
        while any(list(self._unify_definitions())):
            pass
        # With a single level, only their plane tells what the operator's operands are.
        defined = {self._ties.find(total) for total, *_ in self._definitions}
        owners = {x.plane: t for t, x, _ in self._sources if self._ties.find(t) in defined}
        for total, outside, _ in self._sources:
            if self._ties.find(total) not in defined:
                self._ties.join(owners.get(outside.plane, total), total)
        kinds = {(steps, outside.is_flipped) for _, outside, steps in self._sources}
        require(len(kinds) == 1 and results)
        (steps, reverse), sources = *kinds, dict[Hashable, Plane]()
        for total, outside, _ in self._sources:
            require(sources.setdefault(self._ties.find(total), outside.plane) == outside.plane)
        if len(sources) > 2 * planes.MOST_VALUES:
            raise NotACell(planes.TOO_MANY)
        definitions = {self._ties.find(total): rest for total, *rest in self._definitions}
        require(sources.keys() == definitions.keys())
        numbers = {key: n for n, key in enumerate(sources)}
        constants: dict[Plane, int] = {}

        @functools.cache
        def formula(term: Any, earlier: Span) -> Formula:
            if isinstance(term, Apply):
                return Apply(term.function, tuple(formula(x, earlier) for x in term.operands))
            if isinstance(term, _Total):
                require(not term.is_flipped)
                return Read(numbers[self._ties.find(term)], term.span != earlier)
            if isinstance(term, _Outside):
                require(self._axes.time not in self._axes.labels(term.plane.atom))
                return Read(constants.setdefault(term.plane, len(sources) + len(constants)), True)
            require(isinstance(term, Number))
            return term

        def component(term: Any) -> int:
            require(isinstance(term, _Total) and term.is_flipped == reverse)
            require(term.span == Span(range(1, steps + 1), 0))
            return numbers[self._ties.find(term)]

        formulas = [formula(*definitions[key]) for key in sources]
        found = [(atom, _each(component, [self._read(atom)])) for atom in results]
        return Proof(self._axes, steps, reverse, [*sources.values(), *constants], formulas, found)

    def _unify_definitions(self) -> Iterator[bool]:
        """Requires one formula for each component. Yields whether each tie that it makes is new."""
        firsts: dict[Hashable, tuple[Apply, Span]] = {}
        for total, term, earlier in self._definitions:
            first, first_earlier = firsts.setdefault(self._ties.find(total), (term, earlier))
            waiting, seen = list[tuple[Any, Any]]([(first, term)]), set()
            while waiting:
                a, b = pair = waiting.pop()
                require(type(a) is type(b))
                if isinstance(a, _Total):
                    require((a.span == first_earlier) == (b.span == earlier))
                    yield self._ties.join(a, b)
                elif not isinstance(a, Apply):
                    require(a == b)
                elif pair not in seen:
                    require(a.function == b.function)
                    waiting += zip(a.operands, b.operands, strict=True)
                    seen.add(pair)


def _keeps_values(equation: JaxprEqn) -> bool:
    """Whether it is a cast that a kernel needn't make. Weak types give only some levels those."""
    dtypes = set(map(operations.working_dtype, jaxprs.all_types(equation)))
    return equation.primitive.name == "convert_element_type" and len(dtypes) == 1


def _each(function: Callable[..., Any], grids: Sequence[np.ndarray]) -> np.ndarray:
    found = np.empty(np.broadcast_shapes(*(grid.shape for grid in grids)), object)
    grids = [np.broadcast_to(grid, found.shape) for grid in grids]
    for index in np.ndindex(found.shape):
        found[index] = function(*(grid[index] for grid in grids))
    return found


def _applying(function: Any) -> Callable[..., Apply]:
    return lambda *operands: Apply(function, operands)
