"""What PyTorch's exporters and ONNX Runtime's quantiser really write."""

import numpy as np
import pytest

import jax_cudnn as jc
from tests.interop.support import INPUT, X, assert_close

torch = pytest.importorskip("torch")
onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxscript")

pytestmark = pytest.mark.filterwarnings("ignore")

WIDE = 128  # the default exporter folds only small tensors
OPTIONS = {"num_layers": 2, "bidirectional": True, "batch_first": True}
DYNAMIC = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch", 1: "time"}}}
EXPORTS = {
    "default": {},
    "not optimised": {"optimize": False, "dynamic_shapes": ({0: "batch"},)},
    "traced": {"dynamo": False},
    "not folded": {"dynamo": False, "do_constant_folding": False, **DYNAMIC},
    "old opset": {"dynamo": False, "do_constant_folding": False, "opset_version": 9},
}


@pytest.fixture
def export(tmp_path):
    def export(module, how):
        path = tmp_path / "model.onnx"
        torch.onnx.export(module.eval(), torch.from_numpy(X), path, verbose=False, **EXPORTS[how])
        return onnx.load(path)

    return export


def output(module):
    return module(torch.from_numpy(X))[0].detach().numpy()


class Pair(torch.nn.Module):
    def __init__(self, between):
        super().__init__()
        self.lower = torch.nn.GRU(INPUT, 8, batch_first=True)
        self.upper = torch.nn.GRU(8, 8, batch_first=True)
        self.between = between

    def forward(self, x):
        return self.upper(*self.between(x, *self.lower(x)))


@pytest.mark.parametrize(
    ("cell", "how"), [*(("lstm", how) for how in EXPORTS), ("gru", "default"), ("rnn", "traced")]
)
def test_a_stack(export, cell, how):
    module = getattr(torch.nn, cell.upper())(INPUT, WIDE, **OPTIONS)
    model = export(module, how)
    for source in (model, model.graph):
        assert_close(getattr(jc, cell)(jc.interop.from_onnx(source), X)[0], output(module))


def test_a_weight_norm_that_the_graph_computes(export):
    module = torch.nn.LSTM(INPUT, WIDE, **OPTIONS)
    torch.nn.utils.parametrizations.weight_norm(module, "weight_hh_l1")
    module.parametrizations.weight_hh_l1.original0.data *= 2
    assert_close(jc.lstm(jc.interop.from_onnx(export(module, "default")), X)[0], output(module))


@pytest.mark.parametrize("how", ["traced", "not folded"])
def test_reshaping_that_changes_nothing(export, how):
    module = Pair(lambda x, y, h: [y.flatten(0, 1).reshape(x.shape[0], x.shape[1], -1)])
    assert_close(jc.gru(jc.interop.from_onnx(export(module, how)), X)[0], output(module))


@pytest.mark.parametrize("how", ["traced", "not folded"])
@pytest.mark.parametrize(
    ("between", "message"),
    [
        (lambda x, y, h: [y.transpose(0, 1)], "change places"),
        (lambda x, y, h: [y.transpose(0, 1).reshape(y.shape)], "change places"),
        (lambda x, y, h: [y.unflatten(2, (2, 4)).transpose(2, 3).flatten(2)], "change places"),
        (lambda x, y, h: [y.flip(1)], "from Slice node"),
        (lambda x, y, h: [y, h], "initial state"),
    ],
)
def test_pairs_that_are_no_stack(export, between, message, how):
    with pytest.raises(ValueError, match=f"{message}.*one of ..\\/lower\\/GRU"):
        jc.interop.from_onnx(export(Pair(between), how))


class WithOwnState(torch.nn.Module):
    def __init__(self, value):
        super().__init__()
        self.gru = torch.nn.GRU(INPUT, 8, batch_first=True)
        self.h = torch.nn.Parameter(torch.full((1, 1, 8), value))

    def forward(self, x):
        return self.gru(x, self.h.expand(1, x.shape[0], 8).contiguous())


@pytest.mark.parametrize("how", ["default", "traced", "not folded"])
def test_a_learned_initial_state_is_not_dropped_in_silence(export, how):
    learned = WithOwnState(0.5)
    model = export(learned, how)
    with pytest.raises(ValueError, match=r"learned states.*with_state=True"):
        jc.interop.from_onnx(model)
    weights, state = jc.interop.from_onnx(model, with_state=True)
    assert state.shape == (1, 1 if how == "not folded" else len(X), 8)
    assert_close(jc.gru(weights, X, np.broadcast_to(state, (1, len(X), 8)))[0], output(learned))
    assert jc.interop.from_onnx(export(WithOwnState(0.0), how), with_state=True)[1] is None


def test_a_projection_is_refused(export):
    with pytest.raises(ValueError, match="LSTM with a projection"):
        jc.interop.from_onnx(export(torch.nn.LSTM(INPUT, 8, proj_size=4), "default"))


def test_a_quantised_model_is_refused(export, tmp_path):
    quantization = pytest.importorskip("onnxruntime.quantization")
    model = export(torch.nn.LSTM(INPUT, 8), "traced")
    quantization.quantize_dynamic(model, tmp_path / "quantised.onnx")
    with pytest.raises(ValueError, match="is quantised, as its DynamicQuantizeLSTM"):
        jc.interop.from_onnx(onnx.load(tmp_path / "quantised.onnx"))
