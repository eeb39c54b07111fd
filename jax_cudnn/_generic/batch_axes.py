"""Finds the axes along which a flat step's sequences are independent.

A value that lacks such an axis is either the same for all sequences, or a sum over them. While only
linear work reads a sum, each sequence may keep its own share, and the shares are added at the end.
Only gradients are carried that way.
"""

import collections
import functools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jax_cudnn._errors import UnsupportedError
from jax_cudnn._generic import labels
from jax_cudnn._generic.flatten import flatten
from jax_cudnn._jax import jaxprs
from jax_cudnn._jax.sources import source_of
from jax_cudnn._scan.ir.signature import Ties
from jax_cudnn._tiled.problem import MOST_GROUP_AXES

# The operands that each primitive is linear in: all together, or any one alone.
_ALL = slice(None)
_ADDS = {
    **dict.fromkeys(("add", "add_any", "sub", "neg", "reduce_sum", *labels.MOVES), _ALL),
    **dict.fromkeys(("dynamic_slice", "gather", "div", "convert_element_type"), slice(1)),
    **dict.fromkeys(("scatter", "scatter-add", "scatter-sub"), slice(None, None, 2)),
    "select_n": slice(1, None),
    "dynamic_update_slice": slice(2),
    "triangular_solve": slice(1, 2),
}
_SCALES = {"mul", "dot_general"}


class BatchAxis(NamedTuple):
    size: int
    places: dict[int, int]  # for each variable that has it, by its id
    shares: set[int]  # the ids of the variables that are a sum over it


def batch_axes(scan: jaxprs.Scan, state_count: int, is_backward: bool) -> list[BatchAxis]:
    """Those of the largest of the first `state_count` carries."""
    jaxpr, ties = scan.body.jaxpr, Ties()
    old, mixed = scan.split_operands(jaxpr.invars)[1], list[Hashable]()
    summed = collections.defaultdict[int, list[Hashable]](list)
    for equation in jaxpr.eqns:
        found = _labels_of(equation)
        for atom, own in zip((*equation.invars, *equation.outvars), found, strict=True):
            ties.join_axes(id(equation), own, id(atom))
            mixed += [(id(atom), axis) for axis, label in enumerate(own) if label is None]
        gone = {n for own in found for n in own} - {None, *found[len(equation.invars)]}
        summed[id(equation)] = [(id(equation), label) for label in gone]
    for before, after in zip(old, jaxpr.outvars, strict=False):
        for axis in range(before.aval.ndim):
            ties.join((id(before), axis), (id(after), axis))

    places = collections.defaultdict[Hashable, dict[int, int]](dict)
    barred = set(map(ties.find, mixed))
    for v in (*jaxpr.constvars, *jaxpr.invars, *(v for e in jaxpr.eqns for v in e.outvars)):
        for axis, label in enumerate(ties.labels(id(v), v.aval.shape)):
            if places[label].setdefault(id(v), axis) != axis:
                barred.add(label)

    axes: dict[Hashable, BatchAxis] = {}
    of_states = [ties.labels(id(v), v.aval.shape) for v in old[:state_count]]
    for v, of_state in zip(old, of_states, strict=False):
        for label, size in zip(of_state, v.aval.shape, strict=True):
            if label is not None and label not in barred and label not in axes:
                sums = {key for key, gone in summed.items() if label in map(ties.find, gone)}
                shares = _shares(scan, sums, places[label])
                if shares is not None and (is_backward or _are_summed_at_once(scan, shares)):
                    axes[label] = BatchAxis(size, places[label], shares)
    options = ([axes[label] for label in own if label in axes] for own in of_states)
    largest = max(options, key=lambda own: math.prod(axis.size for axis in own), default=[])
    return largest[:MOST_GROUP_AXES]


def passed_axes(equation: JaxprEqn, n: int, axes: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Where these axes of an operand are in each result; or nothing, if it may mix their items."""
    if not axes:
        return [()] * len(equation.outvars)
    types = jaxprs.operand_types(equation)
    jaxpr = flatten(jax.make_jaxpr(functools.partial(jaxprs.evaluate, equation))(*types)).jaxpr
    places = {id(jaxpr.invars[n]): axes}
    try:
        for inner in jaxpr.eqns:
            for atom, own in zip(inner.invars, found := labels.labels_of(inner), strict=False):
                if id(atom) in places:
                    kept = [own[axis] for axis in places[id(atom)]]
                    for result, theirs in zip(
                        inner.outvars, found[len(inner.invars) :], strict=True
                    ):
                        moved = tuple(map(theirs.index, kept))
                        if None in kept or places.setdefault(id(result), moved) != moved:
                            return []
        return [places[id(result)] for result in jaxpr.outvars]
    except (UnsupportedError, LookupError, ValueError):  # An axis is summed over, or unknown.
        return []


def added_operands(equation: JaxprEqn) -> Sequence[int]:
    """The operands that must all be shares, if any is."""
    return range(len(equation.invars))[_ADDS.get(jaxprs.name_of(equation), slice(0))]


def _labels_of(equation: JaxprEqn) -> list[labels.Labels]:
    try:
        if any(isinstance(atom, Literal) and np.ndim(atom.val) for atom in equation.invars):
            raise UnsupportedError("an array that is written into the program")
        return labels.labels_of(equation)
    except UnsupportedError as error:
        where = f"{jaxprs.name_of(equation)} at {source_of([equation])}"
        raise UnsupportedError(f"the recurrence holds {error} ({where})") from None


def _shares(scan: jaxprs.Scan, sums: set[int], places: dict[int, int]) -> set[int] | None:
    """Returns None if work that isn't linear, or that has the axis again, reads a sum over it."""
    jaxpr, shares, count = scan.body.jaxpr, set[int](), -1
    while sums and count != len(shares):
        count = len(shares)
        for equation in jaxpr.eqns:
            given = [n for n, atom in enumerate(equation.invars) if id(atom) in shares]
            if given or id(equation) in sums:
                if not _is_linear(equation, given) or id(equation.outvars[0]) in places:
                    return None
                shares.add(id(equation.outvars[0]))
        pairs = zip(scan.split_operands(jaxpr.invars)[1], jaxpr.outvars, strict=False)
        shares.update(id(old) for old, new in pairs if id(new) in shares)
    return shares


def _are_summed_at_once(scan: jaxprs.Scan, shares: set[int]) -> bool:
    """Shares that cancel would lose the total's digits if they were carried, or held in 16 bits."""
    jaxpr = scan.body.jaxpr
    is_narrow = (e.outvars[0] for e in jaxpr.eqns if jaxprs.result_type(e).dtype.itemsize < 4)
    return shares.isdisjoint(map(id, (*jaxpr.invars, *is_narrow)))


def _is_linear(equation: JaxprEqn, given: Sequence[int]) -> bool:
    name, filling = jaxprs.name_of(equation), equation.params.get("fill_value")
    is_scaled = name in _SCALES and len(given) <= 1
    is_added = name in _ADDS and set(given) <= set(added_operands(equation)) and not filling
    return jaxprs.is_float(jaxprs.result_type(equation)) and (is_scaled or is_added)
