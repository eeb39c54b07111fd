"""One RNN call in normal form, as every implementation receives it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn._precision import ResolvedPrecision
from jax_cudnn._rnn.weights import Architecture, Layer
from jax_cudnn._tuning import Tuning

State = tuple[jax.Array, ...]  # (h,), or for an LSTM (h, c)


@dataclasses.dataclass(frozen=True)
class Problem:
    """The static part of a call."""

    architecture: Architecture
    mode: str  # "lstm", "gru", "tanh" or "relu"
    dtype: np.dtype
    precision: ResolvedPrecision
    tuning: Tuning
    strict: bool  # whether the user named the implementation
    cell_clip: tuple[float, float] | None
    clip_nan: bool
    dropout: float
    has_resets: bool
    is_free: bool = False  # whether speed alone may decide what runs it
    on_xla: bool = False  # whether a recurrence runs as scans, whatever its sizes

    def clip(self, c: jax.Array) -> jax.Array:
        if self.cell_clip is None:
            return c
        # Not `jnp.clip`, which halves the gradient of a value that lies on a bound.
        low, high = self.cell_clip
        c = jnp.where(c >= low, c, low) if self.clip_nan else jnp.where(c < low, low, c)
        return jnp.where(c > high, high, c)

    def clip_state(self, state: Sequence[jax.Array]) -> State:
        return (state[0], *map(self.clip, state[1:]))


class Inputs(NamedTuple):
    """The traced part of a call, less the weights. Axis 1 of each array is the batch."""

    x: jax.Array  # [time, batch, input], zero where not valid
    state: State  # each [layers * directions, batch, features], clipped
    valid: jax.Array | None = None  # [time, batch]
    resets: jax.Array | None = None  # [time, batch], False where not valid
    kept: Sequence[jax.Array] = ()  # dropout's mask for each layer's output but the last


class Outputs(NamedTuple):
    y: jax.Array
    state: State


def h_and_c(state: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """The state as handlers take it, with an empty `c` if the cell has none.

    An empty array must go no further than its call: XLA crashes on one that enters a `shard_map`.
    """
    h, *c = state
    return h, c[0] if c else jnp.zeros((*h.shape[:-1], 0), h.dtype)


def layer_by_layer(
    run_layer: Callable[[Problem, Layer, Inputs], Outputs],
    problem: Problem,
    layers: Sequence[Layer],
    inputs: Inputs,
) -> Outputs:
    """Runs a stack one layer at a time, with dropout between the layers."""
    x, finals = inputs.x, []
    for n, layer in enumerate(layers):
        state = tuple(each[n * len(layer) : (n + 1) * len(layer)] for each in inputs.state)
        x, final = run_layer(problem, layer, inputs._replace(x=x, state=state, kept=()))
        finals.append(final)
        if n < len(inputs.kept):
            x = jnp.where(inputs.kept[n], x / (1 - problem.dropout), 0)
    return Outputs(x, _concatenate(finals))


def direction_by_direction(
    run_direction: Callable[[str, Inputs], Outputs], layer: Layer, inputs: Inputs
) -> Outputs:
    """Runs a layer one direction at a time. Each gets a state with a leading axis of 1."""
    outputs = [
        run_direction(direction, inputs._replace(state=tuple(a[n : n + 1] for a in inputs.state)))
        for n, direction in enumerate(layer)
    ]
    y, finals = zip(*outputs, strict=True)
    return Outputs(jnp.concatenate(y, axis=-1), _concatenate(finals))


def _concatenate(states: Sequence[State]) -> State:
    return tuple(map(jnp.concatenate, zip(*states, strict=True)))
