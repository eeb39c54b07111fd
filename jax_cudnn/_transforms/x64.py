"""JAX may apply a rule long after the call, outside the `jax.enable_x64` that it was made under."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir


def keeping_float64(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Runs a rule with 64 bits enabled if it is given any float64."""

    @functools.wraps(rule)
    def wrapped(*arguments: Any, **parameters: Any) -> Any:
        is_lowering = isinstance(arguments[0], mlir.LoweringRuleContext)
        given = arguments[0].avals_in if is_lowering else arguments
        dtypes = (leaf.dtype for leaf in jax.tree.leaves(given) if hasattr(leaf, "dtype"))
        has_float64 = any(dtype == np.float64 for dtype in dtypes)
        with jax.enable_x64() if has_float64 else contextlib.nullcontext():
            return rule(*arguments, **parameters)

    return wrapped
