"""Which implementation should be fastest at which sizes. The `sweep` benchmark checks it."""

from types import ModuleType

from jax_cudnn._rnn import cudnn, fused, xla
from jax_cudnn._rnn.problem import Problem

_IMPLEMENTATIONS = {"fused": fused, "cudnn": cudnn, "xla": xla}

_FEWEST_FUSED_STEPS = 4  # below this, loading the weights takes longer than XLA's unrolled steps
# Above hidden size 256 an H100 holds 112 sequences at once, and loads the weights for each wave.
_MANY_WIDE_SEQUENCES, _FEWEST_STEPS_IN_WAVES = 1024, 16
# cuDNN costs more to start than XLA, and earns that back over many steps or much arithmetic.
_FEWEST_CUDNN_STEPS, _LEAST_CUDNN_WORK = 8, 2**32


def fastest_first(problem: Problem, steps: int, batch: int) -> dict[str, ModuleType]:
    return {name: _IMPLEMENTATIONS[name] for name in _ranking(problem, steps, batch)}


def _ranking(problem: Problem, steps: int, batch: int) -> tuple[str, ...]:
    sizes, tuning = problem.architecture, problem.tuning
    # Only cuDNN has algorithms. "fused" and "xla" also let XLA choose their products by timing.
    if tuning.deterministic or tuning.algorithm:
        return "cudnn", "fused", "xla"
    sequences = batch * len(sizes.directions)
    work = steps * sequences * sizes.hidden_size**2
    is_worth_cudnn = steps >= _FEWEST_CUDNN_STEPS or work >= _LEAST_CUDNN_WORK
    unfused = ("cudnn", "xla") if is_worth_cudnn else ("xla", "cudnn")
    runs_in_waves = sizes.hidden_size > 256 and sequences > _MANY_WIDE_SEQUENCES
    if steps < (_FEWEST_STEPS_IN_WAVES if runs_in_waves else _FEWEST_FUSED_STEPS):
        return unfused[0], "fused", unfused[1]
    return "fused", *unfused
