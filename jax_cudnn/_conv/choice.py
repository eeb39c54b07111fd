"""Chooses what runs a convolution, for `conv`, `conv_transpose` and the drop-ins alike."""

import dataclasses
import math
from collections.abc import Sequence
from types import ModuleType

import jax

from jax_cudnn._conv import cudnn, ranking, xla
from jax_cudnn._conv.problem import Problem
from jax_cudnn._dispatch import choose, cuda_devices, require_tuned
from jax_cudnn._shapes import Size
from jax_cudnn._transforms import Use, is_on_mesh

IMPLEMENTATIONS = {"cudnn": cudnn, "xla": xla}


def first_choice(problem: Problem, implementation: str | None) -> ModuleType:
    """The implementation that was named, or else the one to take unless XLA is faster."""
    if implementation is None and problem.tuning.algorithm:
        require_tuned(cudnn, problem)
    return choose(IMPLEMENTATIONS, implementation, problem)


class Sizes:
    """What the choice needs to know of the operands, beyond the problem."""

    def __init__(self, x: jax.Array, w: jax.Array, result_shape: Sequence[Size]) -> None:
        self.elements = x.size, w.size, math.prod(result_shape)
        self.is_on_mesh = is_on_mesh(x, w)

    def for_use(self, problem: Problem, use: Use) -> tuple[ModuleType, Problem]:
        """What runs a problem that cuDNN can take."""
        if not problem.is_free or ranking.cudnn_beats_xla(problem, *self.elements, use):
            return cudnn, problem
        may_be_split = self.is_on_mesh or (use.training and len(cuda_devices()) > 1)
        return on_xla(problem, may_be_split)


def on_xla(problem: Problem, may_be_split: bool) -> tuple[ModuleType, Problem]:
    # `vmap` turns a weight gradient into a grouped convolution, which XLA partitions wrongly. Our
    # own rules for the three passes avoid that.
    return (cudnn, dataclasses.replace(problem, on_xla=True)) if may_be_split else (xla, problem)
