"""Edits a list of equations."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jax_cudnn._errors import UnsupportedError
from jax_cudnn._jax import jaxprs
from jax_cudnn._notes import Note


def equations_like(
    model: JaxprEqn, function: Callable[..., Any], invars: Sequence[Any], outvars: Sequence[Any]
) -> list[JaxprEqn]:
    """Those that `function` makes, with the line and the context of `model`.

    It must close over no array, and compute each of its results.
    """
    is_wide = any(str(each.aval.dtype) in ("float64", "int64") for each in (*invars, *outvars))
    with model.ctx.manager, jax.enable_x64(is_wide or jax.enable_x64.value):
        jaxpr = jax.make_jaxpr(function)(*(each.aval for each in invars)).jaxpr
    names = dict(zip(map(id, (*jaxpr.invars, *jaxpr.outvars)), (*invars, *outvars), strict=True))
    if jaxpr.constvars or len(names) != len(invars) + len(outvars):
        raise UnsupportedError("what would replace it can't be put in its place")

    def renamed(atoms: Sequence[Any]) -> list[Any]:
        return [names.get(id(each), each) for each in atoms]

    return [
        e.replace(
            invars=renamed(e.invars), outvars=renamed(e.outvars), source_info=model.source_info
        )
        for e in jaxpr.eqns
    ]


def noted(equation: JaxprEqn, note: Note) -> JaxprEqn:
    source = equation.source_info
    return equation.replace(source_info=source.replace(name_stack=source.name_stack.extend(note)))


def downstream(equations: Sequence[JaxprEqn], variables: Collection[Any]) -> list[JaxprEqn]:
    """Those that depend on any of the variables."""
    reached, found = set(map(id, variables)), []
    for equation in equations:
        if not reached.isdisjoint(map(id, equation.invars)):
            reached.update(map(id, equation.outvars))
            found.append(equation)
    return found


def around(
    equations: Sequence[JaxprEqn], group: Sequence[JaxprEqn]
) -> tuple[list[JaxprEqn], list[JaxprEqn]] | None:
    """What would come before and after the group, if it can be run at one point."""
    members = set(map(id, group))
    places = [n for n, each in enumerate(equations) if id(each) in members]
    start, end = places[0], places[-1] + 1
    between = [each for each in equations[start:end] if id(each) not in members]
    delayed = downstream(between, [v for each in group for v in each.outvars])
    if downstream(group, [v for each in delayed for v in each.outvars]):
        return None
    if any(map(jaxprs.must_keep_its_place, between)):
        return None
    moved = set(map(id, delayed))
    before = [*equations[:start], *(each for each in between if id(each) not in moved)]
    return before, [*delayed, *equations[end:]]
