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

    def clip(self, c: jax.Array) -> jax.Array:
        if self.cell_clip is None:
            return c
        # Not `jnp.clip`, which halves the gradient of a value that lies on a bound.
        low, high = self.cell_clip
        c = jnp.where(c >= low, c, low) if self.clip_nan else jnp.where(c < low, low, c)
        return jnp.where(c > high, high, c)


class Inputs(NamedTuple):
    """The traced part of a call, less the weights. Axis 1 of each array is the batch."""

    x: jax.Array  # [time, batch, input], zero where not valid
    h: jax.Array  # [layers * directions, batch, out]
    c: jax.Array  # [layers * directions, batch, hidden for an LSTM, else 0], clipped
    valid: jax.Array | None = None  # [time, batch]
    resets: jax.Array | None = None  # [time, batch], False where not valid
    kept: Sequence[jax.Array] = ()  # dropout's mask for each layer's output but the last


class Outputs(NamedTuple):
    y: jax.Array
    h: jax.Array
    c: jax.Array


def layer_by_layer(
    run_layer: Callable[[Problem, Layer, Inputs], Outputs],
    problem: Problem,
    layers: Sequence[Layer],
    inputs: Inputs,
) -> Outputs:
    """Runs a stack one layer at a time, with dropout between the layers."""
    x, finals = inputs.x, []
    for n, layer in enumerate(layers):
        own = slice(n * len(layer), (n + 1) * len(layer))
        layer_inputs = inputs._replace(x=x, h=inputs.h[own], c=inputs.c[own], kept=())
        x, *final = run_layer(problem, layer, layer_inputs)
        finals.append(final)
        if n < len(inputs.kept):
            x = jnp.where(inputs.kept[n], x / (1 - problem.dropout), 0)
    h, c = map(jnp.concatenate, zip(*finals, strict=True))
    return Outputs(x, h, c)


def direction_by_direction(
    run_direction: Callable[[str, Inputs], Outputs], layer: Layer, inputs: Inputs
) -> Outputs:
    """Runs a layer one direction at a time. Each gets a state with a leading axis of 1."""
    outputs = [
        run_direction(direction, inputs._replace(h=inputs.h[n : n + 1], c=inputs.c[n : n + 1]))
        for n, direction in enumerate(layer)
    ]
    y, h, c = zip(*outputs, strict=True)
    return Outputs(jnp.concatenate(y, axis=-1), jnp.concatenate(h), jnp.concatenate(c))
