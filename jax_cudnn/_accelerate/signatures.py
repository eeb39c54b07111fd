"""Tells whether two programs compute the same, by their structure.

A signature is hashable. One of a program that we can't see through equals no other.
"""

import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, jaxprs_in_params

from jax_cudnn._accelerate.custom_rules import whole_rule
from jax_cudnn._errors import UnsupportedError
from jax_cudnn._jax import jaxprs
from jax_cudnn._notes import notes_on

# A rule mostly calls its own function, so following rules would never end.
RULE_DEPTH = 3

# JAX differentiates what a `jit` calls only once, so its rules can't change either.
_of_jits = weakref.WeakKeyDictionary[Any, dict[int, Hashable]]()


def of_program(program: Any, rule_depth: int = RULE_DEPTH) -> Hashable:
    jaxpr = getattr(program, "jaxpr", program)
    numbers: dict[Any, int] = {}

    def of_atom(atom: Any) -> Hashable:
        if isinstance(atom, Literal):
            return of_type(atom.aval), of_constant(atom.val)
        return of_type(atom.aval), numbers.setdefault(atom, len(numbers))

    def of_equation(equation: JaxprEqn) -> Hashable:
        atoms = *equation.invars, *equation.outvars
        return of_operation(equation, rule_depth), len(equation.invars), *map(of_atom, atoms)

    return (
        tuple(map(of_constant, getattr(program, "consts", ()))),
        tuple(map(of_atom, (*jaxpr.constvars, *jaxpr.invars))),
        tuple(map(of_equation, jaxpr.eqns)),
        tuple(map(of_atom, jaxpr.outvars)),
    )


def of_operation(equation: JaxprEqn, rule_depth: int = RULE_DEPTH) -> Hashable:
    """An equation's signature, without its variables or the scopes that the rewriting ignores."""
    notes = tuple((note.operation, bool(note.replaced)) for note in notes_on(equation))
    scopes = notes, frozenset(jaxprs.transformations_of(equation))
    return equation.primitive, equation.ctx, scopes, _of_parameters(equation, rule_depth)


def of_type(aval: Any) -> Hashable:
    """A type's signature, which ignores a mesh that shards nothing of it."""
    return str(aval), getattr(aval, "weak_type", None)


def of_constant(value: Any) -> Hashable:
    if isinstance(value, jax.core.Tracer):
        return object()
    if isinstance(value, jax.Array | jax.Ref):
        return _Identity(value)
    array = np.asarray(value)
    return array.dtype, array.shape, array.tobytes()


def is_opaque(primitive: Primitive, types: Sequence[Any], parameters: Mapping[str, Any]) -> bool:
    """Whether it is a hijax primitive, whose parameters hold its rules as Python functions."""
    return primitive.is_high(*types, **parameters) and not any(jaxprs_in_params(parameters))


def _of_parameters(equation: JaxprEqn, depth: int) -> Hashable:
    parameters, called = equation.params, jaxprs.called_program(equation)
    if jaxprs.has_own_rule(equation):
        return of_program(called, depth), depth and _of_rule(equation, depth - 1)
    if equation.primitive.name == "jit":
        known = _of_jits.setdefault(called, {})
        if depth not in known:
            known[depth] = of_program(called, depth)
        others = {name: value for name, value in parameters.items() if value is not called}
        return known[depth], _of_value(others, depth)
    if is_opaque(equation.primitive, jaxprs.operand_types(equation), parameters):
        return _of_value((parameters, called), depth) if called else object()
    return _of_value(parameters, depth)


def _of_value(value: Any, depth: int) -> Hashable:
    if isinstance(value, Jaxpr | ClosedJaxpr):
        return of_program(value, depth)
    if isinstance(value, tuple | list | dict):
        items = value.items() if isinstance(value, dict) else value
        return type(value), *(_of_value(item, depth) for item in items)
    if isinstance(value, float | complex | np.generic | np.ndarray | jax.Array):
        return of_constant(value)
    return (type(value), value) if isinstance(value, Hashable) else object()


def _of_rule(equation: JaxprEqn, depth: int) -> Hashable:
    try:
        return _of_value(whole_rule(equation), depth)
    except UnsupportedError:
        return object()


class _Identity:
    """Stands for an array while it lives, without keeping it alive."""

    def __init__(self, array: Any) -> None:
        self._array, self._id = weakref.ref(array), id(array)

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        array = self._array()
        return isinstance(other, _Identity) and array is not None and array is other._array()
