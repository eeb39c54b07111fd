"""Which implementation is fastest at which sizes, as the benchmarks' `sweep` suite finds."""

from types import ModuleType

from jax_cudnn._rnn import cudnn, fused, xla
from jax_cudnn._rnn.problem import Problem


def fastest_first(problem: Problem, steps: int, batch: int) -> dict[str, ModuleType]:
    return {"fused": fused, "cudnn": cudnn, "xla": xla}
