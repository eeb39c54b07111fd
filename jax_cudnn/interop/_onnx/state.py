"""Reads the initial state that a model holds, rather than takes as an input."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from onnx import numpy_helper

from jax_cudnn._rnn.weights import Architecture
from jax_cudnn.interop._arrays import common_dtype, read_array, to_device
from jax_cudnn.interop._onnx.folding import RANDOM, FoldingError, depends_on_input, trials
from jax_cudnn.interop._onnx.graph import Node, Value, ancestors
from jax_cudnn.interop._onnx.layer import STATES, is_batch_first

Learned = dict[tuple[int, int], tuple[str, np.ndarray]]  # by layer, and then 0 for h or 1 for c


def learned_states(nodes: list[Node]) -> Learned:
    """The name and the `[directions, batch, hidden]` array of each state that isn't zeros."""
    found = {}
    for n, node in enumerate(nodes):
        for part, value in enumerate(map(node.inputs.get, STATES)):
            if value and not depends_on_input(value) and (array := _read(node, value)) is not None:
                found[n, part] = value.name, array
    return found


def as_state(learned: Learned, sizes: Architecture) -> Any:
    """Puts learned states in the form of the call's `state`, with zeros for the rest; or None."""
    if not learned:
        return None
    arrays = [array for _, array in learned.values()]
    count, batch = len(sizes.directions), max(array.shape[1] for array in arrays)
    state = [np.zeros(shape, common_dtype(arrays)) for shape in sizes.state_shapes((batch,))]
    for (n, part), (name, array) in learned.items():
        shapes = [(count, size, sizes.hidden_size) for size in (batch, 1)]
        if part >= len(state) or array.shape not in shapes:
            raise ValueError(f"The initial state {name!r} of shape {array.shape} doesn't fit")
        state[part][n * count : (n + 1) * count] = array
    return tuple(map(to_device, state)) if sizes.cell == "lstm" else to_device(state[0])


def _read(node: Node, value: Value) -> np.ndarray | None:
    label = f"The initial state {value.name!r} of {node}"
    try:
        arrays = [trial.evaluate(value) for trial in trials()]
    except FoldingError as error:
        if not any(_nonzero_sources(value)):
            return None
        raise ValueError(
            f"{label} can't be read: {error}. Export the model with the state as an input"
        ) from error
    if not arrays[0].any():
        return None
    if arrays[0].ndim != 3:
        raise ValueError(f"{label} must have 3 axes, got shape {arrays[0].shape}")
    small, large = (a.swapaxes(0, 1) if is_batch_first(node) else a for a in arrays)
    state = small if small.shape == large.shape else small[:, :1]  # for a dynamic batch
    for array in (small, large):
        is_alike = array.shape[::2] == state.shape[::2]
        if not is_alike or not np.array_equal(array, np.broadcast_to(state, array.shape), True):
            raise ValueError(f"{label} depends on the sizes of the model's input")
    return read_array(label, state)


def _nonzero_sources(value: Value) -> Iterator[Value]:
    """The floating constants and random numbers that may make it other than zeros."""
    for source in ancestors(value):
        tensor, node = source.stored, source.node
        if node and node.is_among(["ConstantOfShape"]):
            tensor = node.attributes.get("value")
        if node and node.proto.op_type.startswith(RANDOM):
            yield source
        elif tensor is not None:
            array = np.ones(()) if tensor.data_location else numpy_helper.to_array(tensor)
            if jnp.issubdtype(array.dtype, jnp.floating) and array.any():
                yield source
