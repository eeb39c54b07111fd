"""RNNs on cuDNN: what it can take, and how a call is cut into dense stacks that it can run."""

import dataclasses
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp

from jax_cudnn._arguments import MAX_SIZE
from jax_cudnn._dispatch import device_refusals
from jax_cudnn._precision import precision_refusal
from jax_cudnn._rnn import xla
from jax_cudnn._rnn.cells import RESETS_FIRST
from jax_cudnn._rnn.cudnn import accuracy, ragged
from jax_cudnn._rnn.cudnn.kernels import Stack, largest_batch
from jax_cudnn._rnn.problem import Inputs, Outputs, Problem, direction_by_direction, layer_by_layer
from jax_cudnn._rnn.weights import Layer, flatten
from jax_cudnn._rnn.widening import run_widened
from jax_cudnn._shapes import exceeds, is_symbolic
from jax_cudnn._transforms import apply

MAX_STEPS = 65_535  # cuDNN refuses a longer sequence
_SMALLEST_ALIGNED = 128  # below this hidden size launches, not matmuls, take the time


def refusals(problem: Problem) -> Iterator[str]:
    architecture = problem.architecture
    if problem.has_resets:
        yield "cuDNN can't express resets"
    if problem.mode == RESETS_FIRST:
        yield "cuDNN's GRU has no reset_after=False"
    if architecture.proj_size == architecture.hidden_size:
        yield "cuDNN needs a projection to be narrower than the hidden size"
    count = max(map(architecture.parameters_in, {0, architecture.num_layers - 1}))
    if count > MAX_SIZE:
        yield f"cuDNN takes up to {MAX_SIZE:,} parameters in a layer, got {count:,}"
    if reason := precision_refusal(problem.precision, problem.dtype):
        yield reason
    yield from device_refusals(problem.dtype)
    yield from algorithm_refusals(problem)
    yield from accuracy.refusals(problem)


def algorithm_refusals(problem: Problem) -> Iterator[str]:
    algorithm = problem.tuning.algorithm
    if algorithm not in (None, "standard"):
        if problem.dtype == jnp.float64:
            yield f"algorithm {algorithm!r} has no float64 form"
        if problem.architecture.proj_size is not None:
            yield f"algorithm {algorithm!r} can't run a projection"


def run(problem: Problem, layers: Sequence[Layer], inputs: Inputs) -> Outputs:
    inputs = inputs._replace(state=tuple(array.astype(problem.dtype) for array in inputs.state))
    steps, batch, _ = inputs.x.shape
    if not problem.auto_select or not is_symbolic(steps, batch):
        return _run_stack(problem, layers, inputs)

    # Unknown sizes can't be cut into parts. XLA drops one of these branches once it knows them.
    def on_xla() -> Outputs:
        return jax.tree.map(lambda a: a.astype(problem.dtype), xla.run(problem, layers, inputs))

    most = largest_batch(problem, steps) // 2  # which leaves room to widen the layers
    fits = (jnp.asarray(steps) <= MAX_STEPS) & (jnp.asarray(batch) <= jnp.asarray(most))
    return jax.lax.cond(fits, lambda: _run_stack(problem, layers, inputs), on_xla)


def _run_stack(problem: Problem, layers: Sequence[Layer], inputs: Inputs) -> Outputs:
    too_long_both_ways = exceeds(inputs.x.shape[0], MAX_STEPS) and len(layers[0]) == 2
    too_large = problem.architecture.parameter_count > MAX_SIZE // 2
    if inputs.valid is not None or inputs.dropout_masks or too_long_both_ways or too_large:
        y, state = layer_by_layer(_run_layer, problem, layers, inputs)
    else:
        y, state = _run_dense(problem, layers, inputs)  # whole, so that cuDNN pipelines the layers
    return Outputs(y, problem.clip_state(state))  # cuDNN clips c on reading it, not on writing it


def _run_layer(problem: Problem, layer: Layer, inputs: Inputs) -> Outputs:
    is_padded = inputs.valid is not None
    # In one call, each direction multiplies the other's copy of x by zeros, which a NaN survives.
    if is_padded and (len(layer) == 1 or accuracy.is_named(problem)):
        return ragged.run_layer(_run_layer, problem, layer, inputs)
    if not is_padded and (len(layer) == 1 or not exceeds(inputs.x.shape[0], MAX_STEPS)):
        return _run_dense(problem, [layer], inputs)

    def run_direction(direction: str, inputs: Inputs) -> Outputs:
        return _run_layer(problem, {direction: layer[direction]}, inputs)

    return direction_by_direction(run_direction, layer, inputs)


def _run_dense(problem: Problem, layers: Sequence[Layer], inputs: Inputs) -> Outputs:
    if "forward" not in layers[0]:
        mirrored = [{"forward": layer["reverse"]} for layer in layers]
        y, state = _run_dense(problem, mirrored, inputs._replace(x=inputs.x[::-1]))
        return Outputs(y[::-1], state)

    sizes, problem = problem.architecture, dataclasses.replace(problem, dropout=0.0)
    is_aligned = sizes.hidden_size > _SMALLEST_ALIGNED and sizes.proj_size is None
    return run_widened(_run_chunks, ragged.ALIGNMENT if is_aligned else 1, problem, layers, inputs)


def _run_chunks(problem: Problem, layers: Sequence[Layer], inputs: Inputs) -> Outputs:
    weights, state, chunks = flatten(layers, problem.dtype), list(inputs.state), []
    steps = inputs.x.shape[0]
    starts = range(MAX_STEPS, steps, MAX_STEPS) if exceeds(steps, MAX_STEPS) else ()
    for x in jnp.split(inputs.x, list(starts)) if starts else [inputs.x]:
        y, *state = apply(Stack(problem), weights, x, *state)
        chunks.append(y)
    return Outputs(jnp.concatenate(chunks), tuple(state))
