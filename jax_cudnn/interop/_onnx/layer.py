"""Finds the recurrent nodes, and reads one as a layer."""

import collections
import itertools
from collections.abc import Sequence

import numpy as np

from jax_cudnn._arguments import check_choice
from jax_cudnn._rnn.weights import DIRECTIONS
from jax_cudnn.interop._assembly import Cell, Tensor, Variant, check_activation
from jax_cudnn.interop._onnx.folding import fold
from jax_cudnn.interop._onnx.graph import Node

# Where each of our gates is in ONNX's order: i, o, f, g for an LSTM, and z, r, n for a GRU.
GATE_ORDERS = {"LSTM": (0, 2, 3, 1), "GRU": (1, 0, 2), "RNN": (0,)}
DIRECTION_NAMES = {
    "forward": DIRECTIONS[:1],
    "reverse": DIRECTIONS[1:],
    "bidirectional": DIRECTIONS,
}
LENGTHS, STATES = 4, (5, 6)  # positions among a node's inputs
_ACTIVATIONS = {"LSTM": ("sigmoid", "tanh", "tanh"), "GRU": ("sigmoid", "tanh"), "RNN": ("tanh",)}
_INPUTS = ((1, "W", 3), (2, "R", 3), (3, "B", 2))  # position, name and number of axes
_ATTRIBUTES = {
    *("activations", "activation_alpha", "activation_beta", "clip", "direction", "hidden_size"),
    *("input_forget", "layout", "linear_before_reset", "output_sequence"),
}


def choose(nodes: list[Node], names: str | Sequence[str] | None) -> list[Node]:
    # By the ending, so that a runtime's own variant is refused rather than passed over.
    found = [node for node in nodes if node.proto.op_type.endswith(tuple(GATE_ORDERS))]
    if not found:
        raise ValueError(
            "model has no LSTM, GRU or RNN node. Its exporter may have written the steps out as "
            "other operators, as PyTorch's does for nn.RNN unless it is given dynamo=False"
        )
    counts = collections.Counter(node.name for node in found)
    for n, node in enumerate(found):
        if counts[node.name] > 1:  # as the branches of an If may
            node.name += f"#{n}"
    if names is None:
        return found
    by_name = {node.name: node for node in found}
    wanted = [names] if isinstance(names, str) else list(names)
    if not wanted or not set(wanted) <= set(by_name):
        raise ValueError(f"nodes must be among {list(by_name)}, got {names!r}")
    return [by_name[name] for name in wanted]


def read_layer(node: Node, variant: Variant) -> dict[str, Cell]:
    _check_operator(node)
    _check_options(node, variant)
    direction = node.attributes.get("direction", b"forward").decode()
    check_choice(f"direction of {node}", direction, tuple(DIRECTION_NAMES))
    directions = DIRECTION_NAMES[direction]
    w, r, b = (_input(node, *spec) for spec in _INPUTS)
    if w is None or r is None:
        raise ValueError(f"{node} lacks its input {'W' if w is None else 'R'}")
    order = GATE_ORDERS[node.proto.op_type]
    rows = len(order) * r.array.shape[2]
    for tensor, size in ((r, rows), (w, rows), (b, 2 * rows)):
        if tensor is not None and tensor.array.shape[:2] != (len(directions), size):
            raise ValueError(
                f"{tensor.label} must have a shape that starts with {(len(directions), size)}, got "
                f"{tensor.array.shape}"
            )
    _check_units(node, r.array.shape[2])
    parts = {"w_ih": w, "w_hh": r}
    if b is not None:
        parts["b_ih"], parts["b_hh"] = (Tensor(b.label, half) for half in np.split(b.array, 2, 1))
    return {
        direction: {name: Tensor(t.label, t.array[n]).reordered(order) for name, t in parts.items()}
        for n, direction in enumerate(directions)
    }


def is_batch_first(node: Node) -> bool:
    return bool(node.attributes.get("layout"))


def _input(node: Node, position: int, role: str, ndim: int) -> Tensor | None:
    if (value := node.inputs.get(position)) is None:
        return None
    label = f"{role} ({value.name!r}) of {node}"
    return Tensor.read(label, fold(label, value), ndim)


def _check_operator(node: Node) -> None:
    if "Quant" in node.proto.op_type:
        raise ValueError(f"model is quantised, as its {node} shows: convert the float original")
    if not node.is_among(GATE_ORDERS):
        raise ValueError(
            f"{node} of domain {node.proto.domain!r} is not ONNX's own LSTM, GRU or RNN, and can't "
            "be converted"
        )
    if 0 not in node.inputs:
        raise ValueError(f"{node} lacks its input X")
    if unknown := sorted(set(node.attributes) - _ATTRIBUTES):
        raise ValueError(f"{node} has the attribute {unknown[0]!r}, which is not understood")


def _check_units(node: Node, units: int) -> None:
    """PyTorch exports a projected LSTM as a node whose sizes disagree."""
    states = filter(None, map(node.inputs.get, STATES))
    sizes = {f"initial state {state.name!r}": state.shape[-1] for state in states if state.shape}
    for source, size in (sizes | {"hidden_size": node.attributes.get("hidden_size")}).items():
        if isinstance(size, int) and size != units:
            raise ValueError(
                f"{node} has {units} units by its R, but {size} by its {source}. If it is an LSTM "
                "with a projection, which ONNX can't express, convert its state_dict"
            )


def _check_options(node: Node, variant: Variant) -> None:
    """Refuses options that make a node compute something other than the caller's cell does."""
    attributes, operator = node.attributes, node.proto.op_type
    peepholes = _input(node, 7, "the peepholes P", 2)
    refused = {
        "peepholes (input P)": peepholes is not None and peepholes.array.any(),
        "clip, which bounds the gates' inputs": "clip" in attributes,
        "input_forget=1": attributes.get("input_forget"),
    }
    for option, present in refused.items():
        if present:
            raise ValueError(
                f"{node} has {option}: that is another function, and can't be converted"
            )
    if operator == "GRU":
        flag = attributes.get("linear_before_reset", 0)
        variant.check_reset(f"{node} has linear_before_reset={flag}", bool(flag))
    usual = _ACTIVATIONS[operator]
    found = [name.decode().lower() for name in attributes.get("activations", ())] or usual
    for name, expected in zip(found, itertools.cycle(usual)):
        if operator == "RNN":
            variant.check_rnn_activation(f"an activation of {node}", name)
        else:
            check_activation(f"an activation of {node}", name, expected)
