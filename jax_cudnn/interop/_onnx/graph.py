"""A model's nodes at every depth, linked to their values so that scopes no longer matter."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Collection
from typing import Any

import onnx
import onnx.inliner
from onnx import helper

STANDARD_DOMAINS = ("", "ai.onnx")
MEASURING = ("Shape", "Size")  # read no element of their input
_MOST_AXES = 64  # a larger tensor is no shape, so inference can do without its elements
# The last opset in which an operator has an attribute that later became an input.
_LAST_OPSETS = {
    ("Slice", "starts"): 9,
    ("Dropout", "ratio"): 11,
    ("Split", "split"): 12,
    ("Squeeze", "axes"): 12,
    ("Unsqueeze", "axes"): 12,
    ("ReduceL2", "axes"): 17,
}

Dimension = int | str | None  # a size, the name of one, or unknown


@dataclasses.dataclass(eq=False)
class Value:
    """A value that is stored in the file, computed by a node, or else an input."""

    name: str
    stored: Any = None
    node: "Node | None" = dataclasses.field(default=None, repr=False)
    shape: tuple[Dimension, ...] | None = None


@dataclasses.dataclass(eq=False)
class Node:
    proto: Any
    opsets: dict[str, int]
    name: str
    inputs: dict[int, Value]  # by position, without those that are left out
    outputs: dict[int, Value]
    inner_results: list[Value] = dataclasses.field(default_factory=list)  # its subgraphs' outputs

    def __str__(self) -> str:
        return f"{self.proto.op_type} node {self.name!r}"

    def is_among(self, operators: Collection[str]) -> bool:
        return self.proto.op_type in operators and self.proto.domain in STANDARD_DOMAINS

    @property
    def attributes(self) -> dict[str, Any]:
        return {
            attribute.name: helper.get_attribute_value(attribute)
            for attribute in self.proto.attribute
        }


def read_nodes(source: Any) -> list[Node]:
    graph = getattr(source, "graph", source)
    if source is graph:
        opsets = {"": _newest_opset(graph)}
    else:
        opsets = {opset.domain: opset.version for opset in source.opset_import}
    large = [tensor for tensor in graph.initializer if math.prod(tensor.dims) > _MOST_AXES]
    model = helper.make_model(
        _without(graph, large),
        opset_imports=[helper.make_opsetid(*opset) for opset in opsets.items()],
        functions=getattr(source, "functions", ()),
    )
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    # Shapes only help to prove things, and the error comes where one is missed.
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    model_opsets = {opset.domain: opset.version for opset in model.opset_import}
    return _link(model.graph, large, collections.ChainMap(), model_opsets)[0]


def subgraphs(proto: Any) -> list[Any]:
    return [attribute.g for attribute in proto.attribute if attribute.HasField("g")]


def ancestors(value: Value) -> set[Value]:
    """The value, and those whose elements it is computed from."""
    found, pending = set(), [value]
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            if value.node and not value.node.is_among(MEASURING):
                pending += (*value.node.inputs.values(), *value.node.inner_results)
    return found


def trace_back(value: Value, through: Collection[str]) -> list[Value]:
    """The chain that ends in the value, each link the first input of one of those operators."""
    chain = [value]
    while (node := chain[0].node) and node.is_among(through) and 0 in node.inputs:
        if node.inputs[0] in chain:  # a malformed graph, with a cycle
            break
        chain.insert(0, node.inputs[0])
    return chain


def _without(graph: Any, tensors: list[Any]) -> Any:
    """Turns those initializers into inputs: onnx's tools copy a model, and stop at 2 GB."""
    inputs = {t.name: helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in tensors}
    return helper.make_graph(
        graph.node,
        graph.name,
        list(({info.name: info for info in graph.input} | inputs).values()),
        graph.output,
        [tensor for tensor in graph.initializer if tensor.name not in inputs],
        value_info=graph.value_info,
    )


def _newest_opset(graph: Any) -> int:
    """A bare graph states none, but its attributes may give its age away."""
    used = {
        (proto.op_type, attribute.name) for proto in graph.node for attribute in proto.attribute
    }
    return min(
        (last for use, last in _LAST_OPSETS.items() if use in used),
        default=onnx.defs.onnx_opset_version(),
    )


def _link(
    graph: Any, tensors: list[Any], outer: collections.ChainMap[str, Value], opsets: dict[str, int]
) -> tuple[list[Node], list[Value]]:
    """The graph's nodes at every depth, and its results."""
    own = {info.name: Value(info.name) for info in graph.input}
    own |= {t.name: Value(t.name, t, shape=tuple(t.dims)) for t in (*graph.initializer, *tensors)}
    own |= {name: Value(name) for proto in graph.node for name in proto.output}
    for info in (*graph.input, *graph.value_info, *graph.output):
        if info.name in own and info.type.tensor_type.HasField("shape"):
            own[info.name].shape = tuple(map(_dimension, info.type.tensor_type.shape.dim))
    scope = outer.new_child(own)

    def values(names: list[str]) -> dict[int, Value]:
        return {n: scope.get(name) or Value(name) for n, name in enumerate(names) if name}

    nodes = []
    for proto in graph.node:
        name = proto.name or next(filter(None, proto.output), "")
        node = Node(proto, opsets, name, values(proto.input), values(proto.output))
        for value in node.outputs.values():
            value.node = node
            if node.is_among(["Constant"]):
                value.stored = node.attributes.get("value")
        nodes.append(node)
        for subgraph in subgraphs(proto):
            inner, results = _link(subgraph, [], scope, opsets)
            nodes += inner
            node.inner_results += results
    return nodes, list(values([output.name for output in graph.output]).values())


def _dimension(dim: Any) -> Dimension:
    if dim.dim_value > 0:
        return dim.dim_value
    return None if dim.dim_param in ("", "?") else dim.dim_param
