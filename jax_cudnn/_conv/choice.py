"""Chooses what runs a convolution, for `conv`, `conv_transpose` and the drop-ins alike."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from types import ModuleType

from jax_cudnn._conv import accuracy, cudnn, fused, xla
from jax_cudnn._conv.problem import Problem
from jax_cudnn._dispatch import choose, cuda_devices, decide_among, warn_if_untuned
from jax_cudnn._select import convolutions
from jax_cudnn._select.decision import Decision
from jax_cudnn._shapes import Size, is_symbolic
from jax_cudnn._transforms import Use

IMPLEMENTATIONS = {"fused": fused, "cudnn": cudnn, "xla": xla}
Choice = tuple[ModuleType, Problem]


def first_choice(problem: Problem, implementation: str | None) -> ModuleType:
    """The implementation that was named, or else the one to take unless XLA is faster."""
    if implementation is None and problem.tuning.algorithm:
        warn_if_untuned(cudnn, problem)
    return choose(_candidates(problem, implementation), implementation, problem)


def decide_by_use(
    problem: Problem, implementation: str | None, w_shape: Sequence[int], y_shape: Sequence[Size]
) -> Callable[[Use], Decision]:
    def decide(use: Use) -> Decision:
        chosen, own = by_use(problem, implementation, w_shape, y_shape, is_on_mesh=False)(use)
        wins = not own.on_xla and 0 not in (*w_shape, *y_shape)
        faster = [name for name, module in IMPLEMENTATIONS.items() if wins and module is chosen]
        return decide_among(_candidates(problem, implementation), implementation, problem, faster)

    return decide


def by_use(
    problem: Problem,
    implementation: str | None,
    w_shape: Sequence[int],
    y_shape: Sequence[Size],
    is_on_mesh: bool,
) -> Callable[[Use], Choice]:
    """What runs a problem that cuDNN or the fused kernels can take."""
    _, w_spec, y_spec = problem.dimension_numbers
    outputs, inputs = w_shape[w_spec[0]] // problem.groups, w_shape[w_spec[1]]
    # `conv` takes any number of batch axes, where the drop-ins have exactly one.
    batch = math.prod(y_shape[y_spec[0] : y_spec[0] + len(y_shape) - len(y_spec) + 1])
    may_fuse = problem.is_depthwise and not any(fused.refusals(problem))
    may_take_cudnn = not any(cudnn.refusals(problem))

    def best(use: Use) -> Choice:
        if not problem.auto_select:
            return fused if implementation == "fused" else cudnn, problem
        if is_symbolic(*w_shape):  # how a problem is put to cuDNN depends on these
            return xla, problem
        if may_fuse and convolutions.fused_is_fastest(problem, batch, outputs, use):
            return fused, problem
        groups = problem.groups * use.members  # Examples are groups only of the weight gradient.
        is_safe = may_take_cudnn and accuracy.keeps_groups_apart(groups, inputs, outputs)
        if is_safe and convolutions.cudnn_beats_xla(problem, batch, inputs, outputs, use):
            return cudnn, problem
        return on_xla(problem, is_on_mesh or (use.training and len(cuda_devices()) > 1))

    return best


def _candidates(problem: Problem, implementation: str | None) -> dict[str, ModuleType]:
    """None passes over "fused" in silence if it is of no use, or if the tuning asks for cuDNN."""
    if implementation is not None or (problem.is_depthwise and problem.auto_select):
        return IMPLEMENTATIONS
    return {"cudnn": cudnn, "xla": xla}


def on_xla(problem: Problem, may_be_split: bool) -> Choice:
    # `vmap` turns a weight gradient into a grouped convolution, which XLA partitions wrongly. Our
    # own rules for the three passes avoid that.
    return (cudnn, dataclasses.replace(problem, on_xla=True)) if may_be_split else (xla, problem)
