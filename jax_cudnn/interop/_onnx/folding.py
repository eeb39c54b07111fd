"""Computes the values that don't depend on a model's input, with onnx's own evaluator."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from jax_cudnn.interop._onnx.graph import MEASURING, Dimension, Node, Value, ancestors, subgraphs

RANDOM = ("Bernoulli", "Multinomial", "Random")  # how such operators' names start


class FoldingError(ValueError):
    """A value can't be folded. The message says which value or node is in the way."""


class Trial:
    """Evaluates values with a made-up size for each dynamic axis, a different one for each."""

    def __init__(self, smallest: int) -> None:
        self.known: dict[Value, np.ndarray] = {}
        self.made_up: dict[str | None, int] = {}
        self._unused = itertools.count(smallest)

    def size(self, dimension: Dimension) -> int:
        """Axes of one name share a size, and an axis without a name shares none."""
        if isinstance(dimension, int):
            return dimension
        if dimension is None or dimension not in self.made_up:
            self.made_up[dimension] = next(self._unused)
        return self.made_up[dimension]

    def evaluate(self, value: Value) -> np.ndarray:
        try:
            return self._elements(value)
        except RecursionError:
            raise FoldingError(f"{value.name!r} is computed in a cycle or too many steps") from None

    def _elements(self, value: Value) -> np.ndarray:
        if value in self.known:
            return self.known[value]
        if value.stored is not None:
            self.known[value] = _decode(value)
        elif node := value.node:
            read = self._measurable if node.is_among(MEASURING) else self._elements
            self.known |= _run(
                node, {operand.name: read(operand) for operand in node.inputs.values()}
            )
        else:
            raise FoldingError(f"{value.name!r} is not among the model's initializers")
        return self.known[value]

    def _measurable(self, value: Value) -> np.ndarray:
        """An array of the value's shape."""
        if value in self.known or value.shape is None or not depends_on_input(value):
            return self._elements(value)
        return np.broadcast_to(np.float32(0), [self.size(dimension) for dimension in value.shape])


def trials() -> Iterator[Trial]:
    """Makes two trials. What holds in both is taken to hold for all sizes."""
    return map(Trial, (3, 11))


def fold(label: str, value: Value) -> np.ndarray:
    """Evaluates a value, which must be the same for every input."""
    results = []
    for trial in trials():
        try:
            results.append(trial.evaluate(value))
        except FoldingError as error:
            origin = f"is computed by a {value.node}, and " if value.node else ""
            raise ValueError(f"{label} {origin}can't be read: {error}") from error
        if not trial.made_up:
            return results[0]
    if not np.array_equal(results[0], results[1]):
        raise ValueError(f"{label} depends on the sizes of the model's input")
    return results[0]


def depends_on_input(value: Value) -> bool:
    return any(ancestor.stored is None and ancestor.node is None for ancestor in ancestors(value))


def _decode(value: Value) -> np.ndarray:
    if value.stored.data_location:
        raise FoldingError(
            f"{value.name!r} is in an external file: load it, as onnx.load does by default"
        )
    try:
        return numpy_helper.to_array(value.stored)
    except (KeyError, TypeError, ValueError) as error:
        raise FoldingError(f"{value.name!r} is malformed: {error}") from error


def _run(node: Node, operands: dict[str, np.ndarray]) -> dict[Value, np.ndarray]:
    if node.is_among(["Dropout"]) and 2 in node.inputs and operands[node.inputs[2].name]:
        raise FoldingError(f"{node} is in training mode, so export the model for inference")
    if node.proto.op_type.startswith(RANDOM):
        raise FoldingError(f"{node} is random")
    if subgraphs(node.proto):
        raise FoldingError(f"{node} is control flow, which is not folded")
    outputs = node.outputs.values()
    graph = helper.make_graph(
        [node.proto],
        node.name,
        [helper.make_empty_tensor_value_info(name) for name in operands],
        [helper.make_empty_tensor_value_info(output.name) for output in outputs],
    )
    try:
        results: Any = ReferenceEvaluator(graph, node.opsets).run(None, operands)
        return dict(zip(outputs, results, strict=True))
    except RecursionError:
        raise
    except Exception as error:  # its operators raise whatever NumPy does
        raise FoldingError(f"onnx's evaluator fails on {node}: {error!s:.200}") from error
