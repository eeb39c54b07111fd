"""The initial state that a model holds."""

import numpy as np
import pytest

import jax_cudnn as jc
from tests.interop.support import BATCH, HIDDEN, assert_close, assert_same
from tests.interop.test_onnx import TIME_MAJOR_X, helper, make_model, run
from tests.interop.test_onnx_graphs import declare, find, store


def drawn(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def start_from(model, layer, *names):
    find(model, f"y{layer}").input.extend(["", *names])


def prepend(model, *nodes):
    for n, (operator, inputs, output, attributes) in enumerate(nodes):
        model.graph.node.insert(n, helper.make_node(operator, inputs, [output], **attributes))


def test_a_stack_with_some_of_its_states():
    model = make_model("LSTM", "bidirectional", layers=2)
    store(model.graph, h0=drawn(2, BATCH, HIDDEN), c1=-drawn(2, BATCH, HIDDEN))
    start_from(model, 0, "h0")
    start_from(model, 1, "", "c1")
    with pytest.raises(ValueError, match=r"learned states \['h0', 'c1'\].*with_state=True"):
        jc.interop.from_onnx(model)
    weights, state = jc.interop.from_onnx(model, with_state=True)
    assert_close(jc.lstm(weights, TIME_MAJOR_X, state, time_major=True)[0], run(model))


def test_a_dynamic_batch_is_one():
    model, h = make_model("GRU"), drawn(1, 1, HIDDEN)
    store(model.graph, h=h, one=[1])
    prepend(
        model,
        ("Shape", ["x0"], "batch", {"start": 1, "end": 2}),
        ("Concat", ["one", "batch", "one"], "repeats", {"axis": 0}),
        ("Tile", ["h", "repeats"], "tiled", {}),
    )
    start_from(model, 0, "tiled")
    weights, state = jc.interop.from_onnx(model, with_state=True)
    assert_same(state, h)
    y, _ = jc.gru(weights, TIME_MAJOR_X, np.repeat(state, BATCH, 1), time_major=True)
    assert_close(y, run(model))


def test_a_batch_first_node():
    model, h = make_model("RNN", "bidirectional", layout=1), drawn(3, 2, HIDDEN)
    store(model.graph, h=h)
    start_from(model, 0, "h")
    assert_same(jc.interop.from_onnx(model, with_state=True)[1], h.swapaxes(0, 1))


def test_zeros_and_inputs_are_no_learned_state():
    model = make_model("LSTM")
    expected = jc.interop.from_onnx(model)
    store(model.graph, h=np.zeros((1, BATCH, HIDDEN), np.float32))
    model.graph.input.append(declare("c"))
    start_from(model, 0, "h", "c")
    assert_same(jc.interop.from_onnx(model), expected)
    assert_same(jc.interop.from_onnx(model, with_state=True), (expected, None))


@pytest.mark.parametrize("scale", [0, 1])
def test_a_state_of_unknown_shape_passes_only_as_zeros(scale):
    model = make_model("GRU")
    store(model.graph, h=scale * drawn(1, 1, HIDDEN))
    model.graph.input.append(declare("other"))
    prepend(model, ("Shape", ["other"], "sizes", {}), ("Expand", ["h", "sizes"], "wide", {}))
    start_from(model, 0, "wide")
    if scale == 0:
        assert jc.interop.from_onnx(model, with_state=True)[1] is None
    else:
        with pytest.raises(ValueError, match="'wide' of GRU node 'node0' can't be read"):
            jc.interop.from_onnx(model)


def test_a_random_state_is_refused():
    model = make_model("GRU")
    prepend(model, ("RandomNormal", [], "noise", {"shape": [1, BATCH, HIDDEN]}))
    start_from(model, 0, "noise")
    with pytest.raises(ValueError, match="is random"):
        jc.interop.from_onnx(model, with_state=True)
