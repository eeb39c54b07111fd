"""Keeps the rewritten form of each operation that runs eagerly, so that it compiles only once.

The key is the operation that JAX has just traced, so nothing here can answer from an old trace.
"""

import collections
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jax_cudnn._accelerate import signatures

Rewritten = Callable[..., list[Any]] | None  # None where the operation stays as it is

MOST_ENTRIES = 256

# A jitted function's entries hold its constants, so they last only as long as JAX keeps its jaxpr.
_by_jaxpr = weakref.WeakKeyDictionary[Any, dict[Hashable, Rewritten]]()
_by_structure = collections.OrderedDict[Any, Rewritten]()
_lock = threading.RLock()


def cached(make: Callable[[], Rewritten], equation: JaxprEqn, operands: Sequence[Any]) -> Rewritten:
    """Returns `make()`, unless an equal operation has been rewritten for such operands."""
    if jax.check_tracer_leaks.value:  # JAX then keeps nothing either.
        return make()
    if equation.primitive.name != "jit":
        return _by_its_structure(make, equation, operands)
    # A rewriting reads the rules, which JAX does only once it differentiates the function.
    jaxpr = equation.params["jaxpr"]
    others = (value for value in equation.params.values() if value is not jaxpr)
    key = equation.ctx, *others, *map(type, operands)
    entries = _by_jaxpr.setdefault(jaxpr, {})
    if key not in entries:
        entries[key] = make()
    return entries[key]


def _by_its_structure(
    make: Callable[[], Rewritten], equation: JaxprEqn, operands: Sequence[Any]
) -> Rewritten:
    # No derivative can reach an operation on concrete arrays, so its rules don't matter.
    is_concrete = not any(isinstance(operand, jax.core.Tracer) for operand in operands)
    depth = 0 if is_concrete else signatures.RULE_DEPTH
    signature = signatures.of_operation(equation, depth)
    types = tuple((type(operand), jax.typeof(operand)) for operand in operands)
    key = signature, types, _settings.eval_shape()
    with _lock:
        if key in _by_structure:
            _by_structure.move_to_end(key)
            return _by_structure[key]
    if signature != signatures.of_operation(equation, depth):
        return None  # It would never be found again, and so would compile at every call.
    rewritten = make()
    with _lock:
        _by_structure[key] = rewritten
        if len(_by_structure) > MOST_ENTRIES:
            _by_structure.popitem(last=False)
    return rewritten


@jax.tree_util.register_static
class _Settings:
    """Stands for all of JAX's settings, which only `jit` knows in full."""


@jax.jit
def _settings() -> _Settings:
    return _Settings()
