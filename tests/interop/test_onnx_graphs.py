"""Scopes, computed weights, and what may lie between the nodes of a stack."""

import numpy as np
import pytest

import jax_cudnn as jc
from tests.interop.support import INPUT, assert_close, assert_same
from tests.interop.test_onnx import TIME_MAJOR_X, helper, make_model, numpy_helper, onnx, run


def declare(name, dtype=onnx.TensorProto.FLOAT, shape=None):
    return helper.make_tensor_value_info(name, dtype, shape)


def store(graph, **arrays):
    graph.initializer.extend(numpy_helper.from_array(np.asarray(a), n) for n, a in arrays.items())


def find(model, output):
    return next(node for node in model.graph.node if output in node.output)


def replace_nodes(model, node):
    del model.graph.node[:]
    model.graph.node.append(node)


def branch(nodes, output, tensors=()):
    return helper.make_graph(nodes, "branch", [], [declare(output)], tensors)


def test_a_stack_in_a_branch_in_a_loop():
    model = make_model("LSTM", layers=2)
    expected = jc.interop.from_onnx(model)
    stack = branch(model.graph.node, "x2")
    other = branch([helper.make_node("Identity", ["x0"], ["same"])], "same")
    choice = helper.make_node("If", ["go"], ["chosen"], then_branch=stack, else_branch=other)
    go = declare("go", onnx.TensorProto.BOOL, [])
    inputs = [declare("n", onnx.TensorProto.INT64, []), go, declare("carry")]
    middle = [model.graph.initializer.pop()]
    body = helper.make_graph([choice], "body", inputs, [go, declare("chosen")], middle)
    replace_nodes(model, helper.make_node("Loop", ["once", "yes", "x0"], ["y"], body=body))
    model.graph.output[0].name = "y"
    store(model.graph, once=1, yes=True)
    weights = jc.interop.from_onnx(model)
    assert_same(weights, expected)
    assert_close(jc.lstm(weights, TIME_MAJOR_X, time_major=True)[0], run(model))


def test_branches_that_use_the_same_names():
    models = {"else_branch": make_model("GRU"), "then_branch": make_model("LSTM")}
    branches = {key: branch(m.graph.node, "x1", m.graph.initializer) for key, m in models.items()}
    node = helper.make_node("If", ["go"], ["y"], **branches)
    graph = helper.make_graph([node], "choice", [declare("x0")], [declare("y")])
    with pytest.raises(ValueError, match=r"one of \['node0#0', 'node0#1'\]"):
        jc.interop.from_onnx(graph)
    for n, model in enumerate(models.values()):
        assert_same(jc.interop.from_onnx(graph, f"node0#{n}"), jc.interop.from_onnx(model))


def test_a_loops_own_input_hides_an_outer_weight():
    model = make_model("RNN")
    body = helper.make_graph(model.graph.node, "body", [declare("R0")], [declare("x1")])
    replace_nodes(model, helper.make_node("Loop", ["", "", "R0"], ["y"], body=body))
    with pytest.raises(ValueError, match="'R0' is not among the model's initializers"):
        jc.interop.from_onnx(model)


def test_a_local_function():
    model = make_model("GRU", layers=2)
    expected = jc.interop.from_onnx(model)
    inputs = ["x0", *(tensor.name for tensor in model.graph.initializer)]
    model.functions.append(
        helper.make_function("own", "Stack", inputs, ["x2"], model.graph.node, model.opset_import)
    )
    model.opset_import.append(helper.make_opsetid("own", 1))
    replace_nodes(model, helper.make_node("Stack", inputs, ["x2"], domain="own"))
    assert_same(jc.interop.from_onnx(model), expected)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([("RandomNormalLike", "W0")], "RandomNormalLike node 'v0' is random"),
        ([("Dropout", "W0", "", "yes")], "training mode"),
        ([("Unheard", "W0")], "evaluator fails on Unheard node"),
        ([("Mul", "W0", "x0")], "'x0' is not among"),
        ([("Neg", "v0")], "cycle"),
        ([("Shape", "x0"), ("ConstantOfShape", "v0")], "depends on the sizes"),
    ],
)
def test_weights_that_are_not_constant(steps, message):
    model = make_model("LSTM")
    store(model.graph, yes=True)
    for n, (operator, *inputs) in enumerate(steps):
        model.graph.node.insert(n, helper.make_node(operator, inputs, [f"v{n}"]))
        find(model, "y0").input[1] = f"v{n}"
    with pytest.raises(ValueError, match=f"W .* of LSTM node 'node0'.*{message}"):
        jc.interop.from_onnx(model)


def test_an_unknown_node_or_attribute_is_not_passed_over():
    with pytest.raises(ValueError, match="has the attribute 'zoneout'"):
        jc.interop.from_onnx(make_model("LSTM", zoneout=0.1))
    model = make_model("LSTM", layers=2)
    find(model, "y1").op_type, find(model, "y1").domain = "AttnLSTM", "com.microsoft"
    with pytest.raises(ValueError, match=r"AttnLSTM node 'node1' of domain 'com\.microsoft'"):
        jc.interop.from_onnx(model)


@pytest.mark.parametrize("shape", [(5, 5, INPUT), (5, 1, INPUT), (None, None, INPUT)])
def test_swapped_batch_and_time_are_seen_at_any_size(shape):
    model = make_model("LSTM", layers=2)
    model.graph.input[0].CopyFrom(declare("x0", shape=shape))
    find(model, "t0").attribute[0].ints[:] = 2, 0, 1, 3
    with pytest.raises(ValueError, match="change places"):
        jc.interop.from_onnx(model)


def test_batch_first_nodes():
    model = make_model("GRU", "bidirectional", layers=2, layout=1)
    with pytest.raises(ValueError, match="change places"):
        jc.interop.from_onnx(model)
    find(model, "t0").attribute[0].ints[:] = range(4)
    expected = jc.interop.from_onnx(make_model("GRU", "bidirectional", layers=2))
    assert_same(jc.interop.from_onnx(model), expected)


def test_nodes_must_share_their_lengths():
    model = make_model("GRU", layers=2)
    model.graph.input.append(declare("lengths", onnx.TensorProto.INT32, [None]))
    find(model, "y0").input.append("lengths")
    with pytest.raises(ValueError, match="sequence_lens differ"):
        jc.interop.from_onnx(model)
    find(model, "y1").input.append("lengths")
    assert len(jc.interop.from_onnx(model)) == 2


@pytest.mark.parametrize(("lower", "through_if"), [(0, False), (1, True)])
def test_no_node_may_start_from_another_s_final_state(lower, through_if):
    model = make_model("GRU", layers=3)
    find(model, f"y{lower}").output.append("final")
    find(model, "y2").input.extend(["", "first"])
    passing = helper.make_node("Identity", ["final"], ["first"])
    if through_if:  # as PyTorch exports a `squeeze` of a dynamic axis
        store(model.graph, yes=True)
        same = branch([helper.make_node("Identity", ["final"], ["same"])], "same")
        passing = helper.make_node("If", ["yes"], ["first"], then_branch=same, else_branch=same)
    model.graph.node.insert(8, passing)
    run(model)
    with pytest.raises(ValueError, match=f"state 'first' comes from GRU node 'node{lower}'"):
        jc.interop.from_onnx(model)


def test_huge_static_sizes_are_refused_quickly():
    model = make_model("GRU", layers=2)
    model.graph.input[0].CopyFrom(declare("x0", shape=(10**6, 10**6, INPUT)))
    with pytest.raises(ValueError, match="up to 134,217,728 elements"):
        jc.interop.from_onnx(model)
