"""The LSTM, GRU and RNN nodes of an ONNX graph."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_cudnn._arguments import check_choice
from jax_cudnn._rnn.weights import DIRECTIONS, Weights
from jax_cudnn.interop._assembly import (
    Cell,
    Tensor,
    assemble,
    check_activation,
    check_rnn_activation,
)

# Where each of our gates is in ONNX's order: i, o, f, g for an LSTM, and z, r, n for a GRU.
_ORDERS = {"LSTM": (0, 2, 3, 1), "GRU": (1, 0, 2), "RNN": (0,)}
_ACTIVATIONS = {"LSTM": ("sigmoid", "tanh", "tanh"), "GRU": ("sigmoid", "tanh"), "RNN": ("tanh",)}
_DIRECTIONS = {"forward": DIRECTIONS[:1], "reverse": DIRECTIONS[1:], "bidirectional": DIRECTIONS}
_INPUTS = ((1, "W", 3), (2, "R", 3), (3, "B", 2))  # position, name and number of axes
# What exporters put between the layers of a stack.
_REARRANGING = ("Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze", "Dropout")
# By TensorProto.DataType: the dtype, and the field that holds the values if `raw_data` doesn't.
_TYPES: dict[int, tuple[Any, str]] = {
    1: (np.float32, "float_data"),
    10: (np.float16, "int32_data"),
    11: (np.float64, "double_data"),
    16: (jnp.bfloat16, "int32_data"),
}


def from_onnx(
    model: Any, nodes: str | Sequence[str] | None = None, *, activation: str = "tanh"
) -> Weights:
    """Converts the weights of an ONNX graph's LSTM, GRU or RNN nodes, as one stack.

    A node's `initial_h`, `initial_c` and `sequence_lens` are no weights: pass them to the call.

    Args:
        model: A `ModelProto`, as from `onnx.load`, or its graph.
        nodes: The name of the node to take, or several, lowest layer first. None takes them all.
        activation: That of an RNN node, `"tanh"` or `"relu"`. Pass it to `jax_cudnn.rnn` too.
    """
    check_choice("activation", activation, ("tanh", "relu"))
    graph = _Graph(getattr(model, "graph", model))
    chosen = graph.recurrent_nodes(nodes)
    for lower, upper in itertools.pairwise(chosen):
        if graph.origin(upper.input[0], _REARRANGING) not in lower.output[:1]:
            raise ValueError(
                f"{_label(upper)} does not take the output of {_label(lower)} as it is, so they "
                "are no stack: convert them one by one, with nodes=<name>"
            )
    return assemble([_layer(graph, node, activation) for node in chosen])


class _Graph:
    def __init__(self, graph: Any) -> None:
        if not hasattr(graph, "initializer"):
            raise TypeError(
                f"model must be a model or graph, as from onnx.load, got {type(graph).__name__}"
            )
        self.nodes = list(graph.node)
        self.producers = {output: node for node in self.nodes for output in node.output}
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        for node in self.nodes:
            if node.op_type == "Constant" and (value := _attributes(node).get("value")):
                self.constants[node.output[0]] = value.t

    def recurrent_nodes(self, names: str | Sequence[str] | None) -> list[Any]:
        found = [node for node in self.nodes if node.op_type in _ORDERS]
        if not found:
            raise ValueError("model has no LSTM, GRU or RNN node in its main graph")
        if names is None:
            return found
        by_name = {_name(node): node for node in found}
        wanted = [names] if isinstance(names, str) else list(names)
        if not wanted or not set(wanted) <= set(by_name):
            raise ValueError(f"nodes must be among {list(by_name)}, got {names!r}")
        return [by_name[name] for name in wanted]

    def origin(self, name: str, through: Sequence[str]) -> str:
        """Follows a value back through nodes of the given types."""
        for _ in self.nodes:  # bounded, in case of a malformed graph with a cycle
            if name not in self.producers or self.producers[name].op_type not in through:
                break
            name = self.producers[name].input[0]
        return name

    def input(self, node: Any, index: int, role: str, ndim: int) -> Tensor | None:
        if index >= len(node.input) or not node.input[index]:
            return None
        label = f"{role} ({node.input[index]!r}) of {_label(node)}"
        name = self.origin(node.input[index], ("Identity",))
        if name in self.constants:
            return Tensor.read(label, _decode(label, self.constants[name]), ndim)
        if name in self.producers:
            raise ValueError(
                f"{label} is computed by a {self.producers[name].op_type} node: fold the model's "
                "constants first"
            )
        raise ValueError(f"{label} is not among the model's initializers")


def _layer(graph: _Graph, node: Any, activation: str) -> dict[str, Cell]:
    attributes = _attributes(node)
    direction = attributes["direction"].s.decode() if "direction" in attributes else "forward"
    check_choice(f"direction of {_label(node)}", direction, tuple(_DIRECTIONS))
    directions = _DIRECTIONS[direction]
    _check_function(graph, node, activation)
    w, r, b = (graph.input(node, n, role, ndim) for n, role, ndim in _INPUTS)
    if w is None or r is None:
        raise ValueError(f"{_label(node)} lacks its input {'W' if w is None else 'R'}")
    order = _ORDERS[node.op_type]
    rows = len(order) * r.array.shape[2]
    for tensor, size in ((r, rows), (w, rows), (b, 2 * rows)):
        if tensor is not None and tensor.array.shape[:2] != (len(directions), size):
            raise ValueError(
                f"{tensor.label} must have a shape that starts with {(len(directions), size)}, got "
                f"{tensor.array.shape}"
            )
    parts = {"w_ih": w, "w_hh": r}
    if b is not None:
        parts["b_ih"], parts["b_hh"] = (Tensor(b.label, half) for half in np.split(b.array, 2, 1))
    return {
        direction: {name: Tensor(t.label, t.array[n]).reordered(order) for name, t in parts.items()}
        for n, direction in enumerate(directions)
    }


def _check_function(graph: _Graph, node: Any, activation: str) -> None:
    """Refuses the options that make a node compute something other than our cells do."""
    attributes, label = _attributes(node), _label(node)
    flags = {name for name, attribute in attributes.items() if attribute.i}
    peepholes = graph.input(node, 7, "the peepholes P", 2)
    refused = {
        "peepholes (input P)": peepholes is not None and peepholes.array.any(),
        "clip, which bounds the gates' inputs": "clip" in attributes,
        "input_forget=1": "input_forget" in flags,
        "linear_before_reset=0": node.op_type == "GRU" and "linear_before_reset" not in flags,
    }
    for option, present in refused.items():
        if present:
            raise ValueError(
                f"{label} has {option}: that is another function, and can't be converted"
            )
    usual = _ACTIVATIONS[node.op_type]
    listed = attributes["activations"].strings if "activations" in attributes else ()
    found = [name.decode().lower() for name in listed] or usual
    for name, expected in zip(found, itertools.cycle(usual)):
        if node.op_type == "RNN":
            check_rnn_activation(f"an activation of {label}", name, activation)
        else:
            check_activation(f"an activation of {label}", name, expected)


def _decode(label: str, tensor: Any) -> np.ndarray:
    if tensor.data_type not in _TYPES:
        raise TypeError(f"{label} must be floating, got ONNX data type {tensor.data_type}")
    if tensor.data_location:
        raise ValueError(f"{label} is in an external file: load it, as onnx.load does by default")
    dtype, field = _TYPES[tensor.data_type]
    if tensor.raw_data:
        values = np.frombuffer(tensor.raw_data, dtype)
    elif field == "int32_data":  # one 16-bit pattern in each
        values = np.array(tensor.int32_data, np.uint16).view(dtype)
    else:
        values = np.array(getattr(tensor, field), dtype)
    if values.size != np.prod(tensor.dims):
        raise ValueError(f"{label} has {values.size} values for its shape {tuple(tensor.dims)}")
    return values.reshape(tuple(tensor.dims))


def _attributes(node: Any) -> dict[str, Any]:
    return {attribute.name: attribute for attribute in node.attribute}


def _name(node: Any) -> str:
    """A node need not have a name; then its first output stands for it."""
    return node.name or next(filter(None, node.output), "")


def _label(node: Any) -> str:
    return f"{node.op_type} node {_name(node)!r}"
