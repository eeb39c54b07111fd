"""Whether cuDNN should be faster than XLA, for a convolution as it is used."""

from jax_cudnn._conv.problem import Problem
from jax_cudnn._shapes import Size
from jax_cudnn._transforms import Use


def cudnn_beats_xla(problem: Problem, batch: Size, inputs: int, outputs: int, use: Use) -> bool:
    return True
