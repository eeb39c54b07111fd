"""Which RNN implementation should be fastest, for a call as it is used."""

from jax_cudnn import _thresholds as at
from jax_cudnn._rnn.problem import Problem
from jax_cudnn._shapes import Size, is_symbolic
from jax_cudnn._transforms import Use


def fastest_first(problem: Problem, steps: Size, batch: Size, use: Use) -> list[str]:
    if not problem.is_free:
        return ["cudnn", "fused", "xla"]
    if is_symbolic(steps, batch, use.copies):
        return ["fused", "cudnn", "xla"]
    if steps < at.FEWEST_STEPS:
        return ["xla"]
    if use.members * use.examples > 1:
        return ["fused", "loop", "xla"]
    return ["fused", "cudnn", "loop", "xla"]


def fused_beats_scan(problem: Problem, steps: Size, batch: Size, members: Size) -> bool:
    return True


def cudnn_loop_beats_scan(problem: Problem, steps: Size, batch: Size, calls: Size) -> bool:
    return False
