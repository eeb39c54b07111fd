"""cuDNN's flat weight buffer."""

from typing import Any

import numpy as np

from jax_cudnn._rnn.weights import (
    Architecture,
    Layer,
    Weights,
    architecture_from_sizes,
    as_weights,
    read_weights,
    unflatten,
)
from jax_cudnn.interop._arrays import Array, concatenate, read_array, to_device


def from_flat(
    flat: Any,
    cell: str,
    input_size: int,
    hidden_size: int,
    *,
    num_layers: int = 1,
    bidirectional: bool = False,
    proj_size: int | None = None,
) -> Weights:
    """Splits cuDNN's buffer, as `jax.experimental.rnn` holds it. The sizes are `init_weights`'s."""
    architecture = architecture_from_sizes(
        cell, input_size, hidden_size, num_layers, bidirectional, proj_size
    )
    array = read_array("flat", flat)
    size = architecture.parameter_count
    if array.shape != (size,):
        raise ValueError(
            f"flat must have shape ({size},) for {cell=}, {input_size=}, {hidden_size=}, "
            f"{num_layers=}, {bidirectional=} and {proj_size=}, got {array.shape}"
        )
    return as_weights(unflatten(to_device(array), architecture))


def to_flat(weights: Any) -> Array:
    """Packs weights into cuDNN's buffer: all matrices, then all biases, or zeros for them."""
    architecture, layers = read_for_export(weights, "cuDNN's buffer")
    parts = []
    for layer, direction, name, shape in architecture.flat_layout():
        cell = layers[layer][direction]
        parts.append(cell[name].ravel() if name in cell else np.zeros(shape, cell["w_hh"].dtype))
    return to_device(concatenate(parts))


def read_for_export(weights: Any, target: str) -> tuple[Architecture, list[Layer]]:
    architecture, layers = read_weights(weights, convert=read_array)
    if "forward" not in architecture.directions:
        raise ValueError(f"weights have only a reverse direction, which {target} can't express")
    return architecture, layers
