"""JAX may apply a rule long after the call, outside the `jax.enable_x64` that it was made under."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters import mlir

from jax_cudnn._jax import jaxprs

_WIDE = {"float64", "int64", "uint64", "complex128"}


def keeping_float64(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Runs a rule with 64 bits enabled if it is given any value of 64 bits."""

    @functools.wraps(rule)
    def wrapped(*arguments: Any, **parameters: Any) -> Any:
        is_lowering = isinstance(arguments[0], mlir.LoweringRuleContext)
        given = arguments[0].avals_in if is_lowering else arguments
        dtypes = (leaf.dtype for leaf in jax.tree.leaves(given) if hasattr(leaf, "dtype"))
        is_wide = not _WIDE.isdisjoint(map(str, dtypes))
        with jax.enable_x64() if is_wide else contextlib.nullcontext():
            return rule(*arguments, **parameters)

    return wrapped


def needs_x64(program: Any) -> bool:
    """Whether 64 bits are enabled, or were where a part of this closed jaxpr was traced."""
    made = (v.aval for e in jaxprs.all_equations(program.jaxpr) for v in e.outvars)
    names = (str(getattr(aval, "dtype", "")) for aval in itertools.chain(program.in_avals, made))
    return jax.enable_x64.value or not _WIDE.isdisjoint(names)
