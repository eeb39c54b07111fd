"""`local_response_norm`: checks a call, brings it to normal form, and hands it on."""

import functools
import math
import numbers
from types import ModuleType

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_cudnn._arguments import as_array, as_count, as_float_dtype
from jax_cudnn._dispatch import choose
from jax_cudnn._lrn import cudnn, xla
from jax_cudnn._lrn.xla import Problem
from jax_cudnn._notes import Note
from jax_cudnn._select.decision import Decision
from jax_cudnn._transforms import per_shard
from jax_cudnn._tuning import Tuning, resolve_tuning

IMPLEMENTATIONS = {"xla": xla, "cudnn": cudnn}  # XLA's fused loop is several times faster


def local_response_norm(
    x: ArrayLike,
    size: int = 5,
    *,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 2.0,
    implementation: str | None = None,
    tuning: Tuning | None = None,
) -> jax.Array:
    """`x / (k + alpha / size * sum(x²)) ** beta`, summed over a window of the last axis.

    The window has `(size - 1) // 2` channels behind and `size // 2` ahead, as in cuDNN. PyTorch's
    even windows lean the other way. `implementation` is `"cudnn"`, `"xla"`, or None for the faster.
    There is one algorithm, which is deterministic, so `tuning` changes nothing.
    """
    x = as_array("x", x)
    as_float_dtype(x.dtype, "the dtype of x")
    if x.ndim == 0:
        raise ValueError("x must be [..., channels], got a scalar")
    for name, value in {"alpha": alpha, "beta": beta, "k": k}.items():
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise TypeError(f"{name} must be a static, finite number, got {value!r}")
    resolve_tuning(tuning)
    is_named = implementation is not None
    problem = Problem(
        as_count("size", size, maximum=2**63 - 1), float(alpha), float(beta), float(k), is_named
    )
    chosen = choose(IMPLEMENTATIONS, implementation, problem)
    decision = Decision(implementation or "xla")
    with jax.named_scope(Note("local_response_norm", lambda _: decision)):
        return _run(xla if x.size == 0 else chosen, problem, x)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(implementation: ModuleType, problem: Problem, x: jax.Array) -> jax.Array:
    def run_shard(x: jax.Array) -> tuple[jax.Array]:
        return (implementation.run(problem, jnp.atleast_2d(x)).reshape(x.shape),)

    return per_shard(run_shard, (x,), (0,), (0,), batch_rank=x.ndim - 1)[0]
