"""Chooses what runs a convolution with SiLU or resets: the causal kernel, or its parts in turn."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_cudnn._arguments import check_choice
from jax_cudnn._conv import causal, choice, packed, xla
from jax_cudnn._conv.problem import Problem
from jax_cudnn._dispatch import has_choice
from jax_cudnn._errors import UnsupportedError
from jax_cudnn._notes import Note
from jax_cudnn._select.costs import nominal
from jax_cudnn._select.decision import ASKED_FOR_XLA, Decision
from jax_cudnn._select.thresholds import Depthwise
from jax_cudnn._transforms import Use, per_shard, run_best


def run(
    problem: Problem,
    implementation: str | None,
    has_silu: bool,
    plain: Callable[[], jax.Array],
    *operands: Any,
) -> jax.Array:
    """`plain` gives the convolution without resets or SiLU, on whatever suits that."""
    x, w, bias, residual, resets = operands
    check_choice("implementation", implementation, (*choice.IMPLEMENTATIONS, None))
    reason = _why_not_fused(problem, implementation, x, w, residual)
    if reason and resets is None:
        return xla.silu(plain())
    if reason and (implementation not in ("xla", None) or problem.tuning.algorithm):
        raise UnsupportedError(f"{reason}. Pass implementation=None, with no algorithm.")
    choice.first_choice(problem, "xla")  # It refuses a precision that it can't honour.
    values = math.prod(map(nominal, x.shape))

    def decide(use: Use) -> Decision:
        if (
            not reason
            and not implementation
            and values * nominal(use.copies) < Depthwise.FEWEST_VALUES
        ):
            return Decision("xla", "'fused' is no faster at these sizes")
        return Decision("xla" if reason else "fused", reason)

    def on_xla(w: jax.Array, x: jax.Array, bias: Any, resets: Any) -> list[jax.Array]:
        def run_shard(w: jax.Array, x: jax.Array, bias: Any, residual: Any, resets: Any) -> Any:
            flags = jnp.zeros(x.shape[:-1], bool) if resets is None else resets
            return (packed.run(problem, x, w, bias, residual, flags),)

        arrays = w, x, bias, residual, resets
        (y,) = per_shard(run_shard, arrays, (None, 0, None, 0, 0), (0,), x.ndim - 2)
        return [xla.silu(y) if has_silu else y]

    def best(use: Use) -> Callable[..., Any]:
        is_fused = decide(use).implementation == "fused"
        return functools.partial(_on_kernel, problem, has_silu) if is_fused else on_xla

    with jax.named_scope(Note("conv", decide)):
        if reason or implementation:
            return best(Use())(w, x, bias, resets)[0]
        return run_best(best, on_xla, w, x, bias, resets)[0]


def _why_not_fused(
    problem: Problem, implementation: str | None, x: jax.Array, w: jax.Array, residual: Any
) -> str:
    if implementation == "xla":
        return ASKED_FOR_XLA.reason
    if implementation == "cudnn":
        return "cuDNN takes no resets"
    if reasons := "; ".join(causal.refusals(problem, w.shape[-1], residual is not None)):
        return reasons
    if x.size == 0:
        return "it is empty"
    is_free = implementation or (has_choice(None) and problem.auto_select)
    return "" if is_free else "there is no NVIDIA GPU, or the tuning asks for cuDNN"


@functools.partial(jax.jit, static_argnums=(0, 1))
def _on_kernel(problem: Problem, has_silu: bool, *operands: Any) -> list[jax.Array]:
    def run_shard(w: jax.Array, x: jax.Array, bias: Any, resets: Any) -> tuple[jax.Array]:
        flags = None if resets is None else resets.reshape(-1, x.shape[-2])
        y = causal.run(problem, has_silu, x.reshape(-1, *x.shape[-2:]), w, bias, flags)
        return (y.reshape(x.shape),)

    return list(per_shard(run_shard, operands, (None, 0, None, 0), (0,), operands[1].ndim - 2))
