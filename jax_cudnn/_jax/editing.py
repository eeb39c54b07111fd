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
    """Traces `function` to equations that have the line and the context of `model`.

    It must close over no array, and compute each of its results.
    """
    is_wide = any(str(v.aval.dtype) in ("float64", "int64") for v in (*invars, *outvars))
    with model.ctx.manager, jax.enable_x64(is_wide or jax.enable_x64.value):
        jaxpr = jax.make_jaxpr(function)(*(v.aval for v in invars)).jaxpr
    names = dict(zip(map(id, (*jaxpr.invars, *jaxpr.outvars)), (*invars, *outvars), strict=True))
    if jaxpr.constvars or len(names) != len(invars) + len(outvars):
        raise UnsupportedError("what would replace it can't be put in its place")

    def renamed(atoms: Sequence[Any]) -> list[Any]:
        return [names.get(id(atom), atom) for atom in atoms]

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
    """The equations that depend on any of the variables."""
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
    places = [n for n, equation in enumerate(equations) if id(equation) in members]
    start, end = places[0], places[-1] + 1
    between = [equation for equation in equations[start:end] if id(equation) not in members]
    delayed = downstream(between, [v for equation in group for v in equation.outvars])
    if downstream(group, [v for equation in delayed for v in equation.outvars]):
        return None
    if any(map(jaxprs.must_keep_its_place, between)):
        return None
    moved = set(map(id, delayed))
    before = [*equations[:start], *(equation for equation in between if id(equation) not in moved)]
    return before, [*delayed, *equations[end:]]
