"""Inlines the calls that stand between a loop and the work around it."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Literal, Var, jaxpr_as_fun

from jax_cudnn._errors import UnsupportedError
from jax_cudnn._jax import editing, jaxprs
from jax_cudnn._jax.sources import is_from_jax
from jax_cudnn._notes import notes_on
from jax_cudnn._scan.associative.calls import calls_in, is_operator
from jax_cudnn._shapes import is_symbolic


def inlined(equations: Sequence[JaxprEqn], steps: set[Any]) -> list[JaxprEqn]:
    """Inlines operators, and JAX's functions such as `where`, on arrays of such a length."""
    found = []
    for equation in equations:
        called = equation.primitive.name == "jit" and jaxprs.called_program(equation)
        sizes = {n for aval in jaxprs.all_types(equation) for n in getattr(aval, "shape", ())}
        is_part = called and (is_function_of_jax(equation) or is_operator(equation))
        if is_part and not steps.isdisjoint(sizes):
            with contextlib.suppress(UnsupportedError):
                if not jaxprs.must_keep_its_place(equation) and not _has_loop(equation):
                    atoms = equation.invars, equation.outvars
                    parts = editing.equations_like(equation, jaxpr_as_fun(called), *atoms)
                    found += inlined(parts, steps)
                    continue
        found.append(equation)
    return found


def _has_loop(equation: JaxprEqn) -> bool:
    return any(e.primitive.name in ("scan", "while") for e in jaxprs.inner_equations(equation))


def is_function_of_jax(equation: JaxprEqn) -> bool:
    is_jit = equation.primitive.name == "jit"
    return is_jit and is_from_jax(jaxprs.file_of(jaxprs.called_program(equation)))


def wraps_loop(equation: JaxprEqn) -> bool:
    """Whether it is a `jit` of one loop, which takes or returns about the largest array inside."""
    if not _is_plain_jit(equation) or _loop_count(equation) != 1:
        return False
    inner = list(jaxprs.inner_equations(equation))
    # `explain` gives the call one row, so it may hold nothing else that would have one.
    if any(notes_on(e) or e.primitive.name in ("while", "conv_general_dilated") for e in inner):
        return False
    own = jaxprs.all_types(equation)
    types = [*own, *(aval for e in inner for aval in jaxprs.result_types(e))]
    if any(not hasattr(aval, "weak_type") or is_symbolic(*aval.shape) for aval in types):
        return False
    largest = max(aval.size for aval in types)
    return any(aval.ndim > 2 and 2 * aval.size > largest for aval in own)


def opened(equation: JaxprEqn) -> Iterator[JaxprEqn]:
    """The equations of a `jit` around a loop. They keep the tracebacks that `calls_in` reads."""
    if not _is_plain_jit(equation) or not _loop_count(equation):
        yield equation
        return
    jaxpr, scopes = jaxprs.called_program(equation).jaxpr, equation.source_info.name_stack
    own = *equation.invars, *equation.outvars
    names = dict(zip((*jaxpr.invars, *jaxpr.outvars), own, strict=True))

    def renamed(atoms: Sequence[Any]) -> list[Any]:
        return [a if isinstance(a, Literal) else names.setdefault(a, Var(a.aval)) for a in atoms]

    for inner in jaxpr.eqns:
        source = inner.source_info.replace(name_stack=scopes + inner.source_info.name_stack)
        invars, outvars = renamed(inner.invars), renamed(inner.outvars)
        yield from opened(inner.replace(invars=invars, outvars=outvars, source_info=source))


def _loop_count(equation: JaxprEqn) -> int:
    programs = list(jaxprs.inner_programs(equation))
    calls = sum(1 for jaxpr in programs for _ in calls_in(jaxpr.eqns))
    inner = sum(_loop_count(e) for jaxpr in programs for e in jaxpr.eqns)
    return (equation.primitive.name == "scan") + calls + inner


def _is_plain_jit(equation: JaxprEqn) -> bool:
    """Whether it has no settings of its own, closes over no array, and computes each result."""
    if equation.primitive.name != "jit" or jaxprs.must_keep_its_place(equation):
        return False
    parameters, jaxpr = equation.params, jaxprs.called_program(equation).jaxpr
    shardings = *parameters.get("in_shardings", ()), *parameters.get("out_shardings", ())
    layouts = *parameters.get("in_layouts", ()), *parameters.get("out_layouts", ())
    made = {id(v) for inner in jaxpr.eqns for v in inner.outvars}
    return (
        all(type(sharding).__name__ == "UnspecifiedValue" for sharding in shardings)
        and not any((*layouts, parameters.get("compiler_options_kvs"), jaxpr.constvars))
        and all(inner.ctx == equation.ctx for inner in jaxpr.eqns)
        and len(made.intersection(map(id, jaxpr.outvars))) == len(jaxpr.outvars)
    )
