"""RNNs on our own recurrence kernels: what they can take, and how a call is cut into layers."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp

from jax_cudnn import _extension
from jax_cudnn._dispatch import cuda_devices
from jax_cudnn._precision import precision_refusal
from jax_cudnn._rnn import recurrence
from jax_cudnn._rnn.kernels import ALGORITHMS
from jax_cudnn._rnn.problem import Inputs, Outputs, Problem, layer_by_layer
from jax_cudnn._rnn.weights import Layer
from jax_cudnn._rnn.widening import run_widened

_LARGEST_HIDDEN = 512
_UNIT_ALIGNMENT = 4  # the kernels move up to this many units at once


def refusals(problem: Problem) -> Iterator[str]:
    sizes, is_float32 = problem.architecture, problem.dtype == jnp.float32
    if (largest := largest_hidden()) == 0:
        yield "the fused kernels need compute capability 9.0 or later"
    elif sizes.hidden_size > largest:
        yield f"the fused kernels take a hidden size up to {largest}, got {sizes.hidden_size}"
    if sizes.proj_size is not None:
        yield "the fused kernels have no projection"
    if problem.dtype == jnp.float64:
        yield "the fused kernels have no float64 form"
    if is_float32 and problem.precision == jax.lax.Precision.HIGHEST:
        yield "the fused kernels have TF32's precision in float32, not 'highest'"
    if is_float32 and problem.mode == "relu":
        yield "in float32 the fused kernels need a bounded state, which ReLU doesn't give"
    if reason := precision_refusal(problem.precision, problem.dtype):
        yield reason
    if (algorithm := problem.tuning.algorithm) in ALGORITHMS:
        yield f"algorithm {algorithm!r} is cuDNN's"
    elif algorithm and _extension.why_unavailable() is None:
        tilings = _extension.load().fused_tilings()
        names = [name for name, hidden, *_ in tilings if hidden >= sizes.hidden_size]
        if algorithm not in names:
            yield f"the tilings for this hidden size are {', '.join(names)}, got {algorithm!r}"


def run(problem: Problem, layers: Sequence[Layer], inputs: Inputs) -> Outputs:
    hidden = problem.architecture.hidden_size
    hidden += -hidden % _UNIT_ALIGNMENT

    def run_widened_layer(problem: Problem, layers: Sequence[Layer], inputs: Inputs) -> Outputs:
        return recurrence.run_layer(problem, layers[0], inputs)

    def run_layer(problem: Problem, layer: Layer, inputs: Inputs) -> Outputs:
        problem = dataclasses.replace(problem, dropout=0.0)
        return run_widened(run_widened_layer, hidden, problem, [layer], inputs)

    return layer_by_layer(run_layer, problem, layers, inputs)


@functools.cache
def largest_hidden() -> int:
    """What all the process's GPUs can hold. With none, lowering has the last word."""
    if not cuda_devices() or _extension.why_unavailable() is not None:
        return _LARGEST_HIDDEN
    # One of each kind is enough, and spares the others a context.
    kinds = {each.device_kind: each for each in jax.local_devices(backend="cuda")}
    return min(_extension.load().largest_fused_hidden(d.local_hardware_id) for d in kinds.values())
