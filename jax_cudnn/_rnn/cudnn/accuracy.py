"""What `implementation=None` doesn't give to cuDNN, whose numbers would differ from a scan's."""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from jax_cudnn._rnn.problem import Problem


def is_named(problem: Problem) -> bool:
    """Whether the caller asked for cuDNN as it is, or for one of its algorithms."""
    return problem.implementation_is_named or problem.tuning.algorithm is not None


def refusals(problem: Problem) -> Iterator[str]:
    if is_named(problem):
        return
    if problem.mode == "relu":
        yield "cuDNN's ReLU turns a NaN into 0, and TF32's errors add up in its unbounded state"
    if problem.dtype == jnp.float64 and not all(map(_is_float32, problem.cell_clip or ())):
        yield "cuDNN rounds the bounds of cell_clip to float32"
    if problem.has_padding and problem.auto_select:
        yield "cuDNN would run the padded steps too, and spread a NaN over the final state"


def _is_float32(number: float) -> bool:
    with np.errstate(over="ignore"):
        return float(np.float32(number)) == number
