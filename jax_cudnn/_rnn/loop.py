"""RNNs as a rescheduled loop. Only `implementation=None` takes it."""

import functools
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from jax_cudnn._precision import ResolvedPrecision, matmul, precision_refusal
from jax_cudnn._recurrence.codegen.primitives import with_slope_of
from jax_cudnn._rnn import xla
from jax_cudnn._rnn.problem import Inputs, Outputs, Problem
from jax_cudnn._rnn.weights import Layer
from jax_cudnn._scan.api import scan


def refusals(problem: Problem) -> Iterator[str]:
    if reason := precision_refusal(problem.precision, problem.dtype):
        yield reason


def run(problem: Problem, layers: Sequence[Layer], inputs: Inputs) -> Outputs:
    uses = xla.Operations(functools.partial(scan, implementation="rescheduled"), _matmul)
    return xla.run(problem, layers, inputs, uses)


def _matmul(x: jax.Array, w: jax.Array, dtype: np.dtype, precision: ResolvedPrecision) -> jax.Array:
    """The gradient of float32 sums would put the backward pass's products in float32 too."""
    if dtype.itemsize > 2:
        return matmul(x, w, dtype, precision)
    sums = matmul(*jax.lax.stop_gradient((x, w)), dtype, precision)
    narrow = jax.numpy.matmul(x.astype(dtype), w.astype(dtype).T, precision=precision)
    return with_slope_of(sums, narrow.astype(sums.dtype))
