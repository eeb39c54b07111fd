"""Builds a model of standard nodes from weights."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from onnx import TensorProto, helper, numpy_helper

from jax_cudnn._arguments import MAX_SIZE
from jax_cudnn._rnn.weights import BIASES, Architecture, Layer
from jax_cudnn.interop._arrays import common_dtype
from jax_cudnn.interop._assembly import Tensor, Variant
from jax_cudnn.interop._onnx.layer import DIRECTION_NAMES, GATE_ORDERS

_OPSET, _BFLOAT16_OPSET = 14, 22


class _Graph:
    """A graph being written. It takes the names of values, and arrays or lists for constants."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.initializers: list[Any] = []

    def store(self, name: str, array: Any) -> str:
        self.initializers.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def add(self, operator: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        """Adds a node with one output, and returns its name."""
        name = name or f"{operator}_{len(self.nodes)}"
        names = [
            operand if isinstance(operand, str) else self.store(f"{name}_input_{n}", operand)
            for n, operand in enumerate(inputs)
        ]
        self.nodes.append(helper.make_node(operator, names, [name], name, **attributes))
        return name


def make_model(sizes: Architecture, layers: list[Layer], variant: Variant, time_major: bool) -> Any:
    dtype = common_dtype(jax.tree.leaves(layers))
    states = "hc" if sizes.cell == "lstm" else "h"
    graph = _Graph()
    x = "x" if time_major else graph.add("Transpose", "x", perm=(1, 0, 2))

    # An input with an initializer is optional. These defaults broadcast over the batch.
    graph.store("lengths", np.array([MAX_SIZE], np.int32))
    for state in states:
        graph.store(f"{state}0", np.zeros(sizes.state_shapes((1,))[0], dtype))
    steps, batch = (graph.add("Gather", graph.add("Shape", x), [n]) for n in range(2))
    lengths = graph.add("Min", "lengths", graph.add("Cast", steps, to=TensorProto.INT32))
    lengths = graph.add("Expand", graph.add("Max", lengths, np.int32(0)), batch)
    column = graph.add("Unsqueeze", lengths, [1])
    initial = [graph.add("Expand", f"{state}0", graph.add("Shape", column)) for state in states]

    operator, count = sizes.cell.upper(), len(sizes.directions)
    for n, layer in enumerate(layers):
        name, rows = f"layer_{n}", np.arange(n * count, (n + 1) * count)
        arrays = _arrays(layer, operator).items()
        stored = {role: graph.store(f"{name}_{role}", a.astype(dtype)) for role, a in arrays}
        inputs = [x, stored["W"], stored["R"], stored.get("B", ""), lengths]
        inputs += [graph.add("Gather", state, rows) for state in initial]
        outputs = [f"{name}_{letter}" for letter in f"y{states}"]
        attributes = _attributes(sizes, variant)
        graph.nodes.append(helper.make_node(operator, inputs, outputs, name, **attributes))
        x = graph.add("Transpose", outputs[0], perm=(0, 2, 1, 3))
        x = graph.add("Reshape", x, [0, 0, sizes.output_features])
    graph.add("Transpose", x, name="y", perm=(0, 1, 2) if time_major else (1, 0, 2))

    # An empty sequence keeps its state, where ONNX Runtime would return zeros.
    is_empty = graph.add("Equal", column, np.int32(0))
    for state, first in zip(states, initial, strict=True):
        last = graph.add("Concat", *(f"layer_{n}_{state}" for n in range(len(layers))), axis=0)
        graph.add("Where", is_empty, first, last, name=state)

    ports = _signature(sizes, states, dtype, time_major)
    opset = _BFLOAT16_OPSET if dtype == jnp.bfloat16 else _OPSET
    return helper.make_model_gen_version(
        helper.make_graph(graph.nodes, sizes.cell, *ports, graph.initializers),
        opset_imports=[helper.make_opsetid("", opset)],
        producer_name="jax_cudnn",
    )


def _arrays(layer: Layer, operator: str) -> dict[str, np.ndarray]:
    """A node's W, R and, if the layer has any bias, B."""
    order = np.argsort(GATE_ORDERS[operator]).tolist()

    def stacked(name: str) -> np.ndarray:
        arrays = [cell.get(name, np.zeros(len(cell["w_hh"]))) for cell in layer.values()]
        return np.stack([Tensor(name, np.asarray(a)).reordered(order).array for a in arrays])

    arrays = {"W": stacked("w_ih"), "R": stacked("w_hh")}
    if any(name in cell for cell in layer.values() for name in BIASES):
        arrays["B"] = np.hstack([stacked(name) for name in BIASES])
    return arrays


def _attributes(sizes: Architecture, variant: Variant) -> dict[str, Any]:
    direction = next(
        name for name, directions in DIRECTION_NAMES.items() if directions == sizes.directions
    )
    own: dict[str, dict[str, Any]] = {
        "lstm": {},
        "gru": {"linear_before_reset": int(variant.reset_after)},
        "rnn": {"activations": [variant.activation.title()] * len(sizes.directions)},
    }
    return {"direction": direction, "hidden_size": sizes.hidden_size, **own[sizes.cell]}


def _signature(
    sizes: Architecture, states: str, dtype: np.dtype, time_major: bool
) -> tuple[list[Any], list[Any]]:
    def floats(name: str, *shape: int | str | None) -> Any:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)

    axes = ("time", "batch") if time_major else ("batch", "time")
    stacked, _, units = sizes.state_shapes((1,))[0]
    inputs = [
        floats("x", *axes, sizes.input_size),
        helper.make_tensor_value_info("lengths", TensorProto.INT32, [None]),
        *(floats(f"{state}0", stacked, None, units) for state in states),
    ]
    finals = [floats(state, stacked, "batch", units) for state in states]
    return inputs, [floats("y", *axes, sizes.output_features), *finals]
