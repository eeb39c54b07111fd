"""Which implementation is fastest for which sizes. `python -m benchmarks --suites sweep` checks it."""

from types import ModuleType

from jax_cudnn._rnn import cudnn, fused, xla
from jax_cudnn._rnn.problem import Problem


def fastest_first(problem: Problem, steps: int, batch: int) -> dict[str, ModuleType]:
    return {"fused": fused, "cudnn": cudnn, "xla": xla}
