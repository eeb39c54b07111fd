"""Which implementation should be fastest at which sizes. The `sweep` benchmark checks it."""

from types import ModuleType

import jax.numpy as jnp

from jax_cudnn._rnn import cudnn, fused, xla
from jax_cudnn._rnn.problem import Problem

_IMPLEMENTATIONS = {"fused": fused, "cudnn": cudnn, "xla": xla}

_FEWEST_STEPS = 8  # below this, packing the weights takes longer than XLA's unrolled steps
_MOST_WIDE_SEQUENCES = 448  # above hidden size 256, an H100 holds 112 at once


def fastest_first(problem: Problem, steps: int, batch: int) -> dict[str, ModuleType]:
    return {name: _IMPLEMENTATIONS[name] for name in _ranking(problem, steps, batch)}


def _ranking(problem: Problem, steps: int, batch: int) -> tuple[str, ...]:
    sizes, tuning = problem.architecture, problem.tuning
    # The other two leave products to XLA, which chooses them by timing.
    if tuning.deterministic or tuning.algorithm:
        return "cudnn", "fused", "xla"
    if steps < _FEWEST_STEPS:
        return "xla", "fused", "cudnn"
    is_wide = sizes.hidden_size > 256
    is_slow_on_cudnn = is_wide and sizes.cell == "gru" and problem.dtype == jnp.float32
    unfused = ("xla", "cudnn") if is_slow_on_cudnn else ("cudnn", "xla")
    if is_wide and batch * len(sizes.directions) > _MOST_WIDE_SEQUENCES:
        return *unfused, "fused"
    return "fused", *unfused
