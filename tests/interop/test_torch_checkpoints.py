"""Layers whose `state_dict` holds something other than their plain weights."""

import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn as jc
from tests.interop.support import HIDDEN, INPUT, X, assert_close, assert_same

torch = pytest.importorskip("torch")
prune = pytest.importorskip("torch.nn.utils.prune")
utils = torch.nn.utils

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*deprecated")


def make_lstm(hidden=HIDDEN):
    torch.manual_seed(0)
    return torch.nn.LSTM(INPUT, hidden, 2, batch_first=True)


FORMS = {
    "norm": utils.weight_norm,
    "norm of the whole": lambda module, name: utils.weight_norm(module, name, None),
    "parametrized": utils.parametrizations.weight_norm,
    "parametrized, last axis": lambda module, name: utils.parametrizations.weight_norm(
        module, name, getattr(module, name).ndim - 1
    ),
    "pruned": lambda module, name: prune.random_unstructured(module, name, 0.3),
}


def reparametrized(module, form, part):
    for name in [name for name, _ in module.named_parameters() if part in name]:
        FORMS[form](module, name)
    for parameter in module.parameters():  # as training would; at first, `v` is the weight itself
        parameter.data *= torch.empty_like(parameter).uniform_(0.5, 1.5)
    return module


@pytest.mark.parametrize("part", ["_", "_l1", "bias"])
@pytest.mark.parametrize("form", FORMS)
def test_effective_weights(form, part):
    module = reparametrized(make_lstm(256), form, part)
    weights = jc.interop.from_torch(module.state_dict(prefix="rnn."), "rnn.")
    assert_close(jc.lstm(weights, X)[0], module(torch.from_numpy(X))[0].detach().numpy())


@pytest.mark.parametrize("form", FORMS)
def test_a_cell_under_the_prefix_that_the_error_gives(form):
    cell = reparametrized(torch.nn.GRUCell(INPUT, HIDDEN), form, "_")
    tensors = torch.nn.DataParallel(cell).state_dict(prefix="_orig_mod.")
    with pytest.raises(ValueError, match=r"under prefix='_orig_mod\.module\.'$"):
        jc.interop.from_torch(tensors)
    y, _ = jc.gru(jc.interop.from_torch(tensors, "_orig_mod.module."), X[:, :1])
    assert_close(y[:, 0], cell(torch.from_numpy(X[:, 0])).detach().numpy())


def test_a_pruned_part_of_a_weight_norm():
    module = reparametrized(make_lstm(), "norm", "weight_hh_l0")
    prune.random_unstructured(module, "weight_hh_l0_v", 0.3)
    weights = jc.interop.from_torch(module.state_dict())
    assert_close(jc.lstm(weights, X)[0], module(torch.from_numpy(X))[0].detach().numpy())


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_a_weight_norm_keeps_its_dtype(dtype):
    module = reparametrized(make_lstm(), "parametrized", "_").to(getattr(torch, dtype))
    w_hh = jc.interop.from_torch(module.state_dict())["layer_0"]["forward"]["w_hh"]
    assert w_hh.dtype.name == dtype
    expected = module.weight_hh_l0.detach().double()
    np.testing.assert_allclose(np.float64(w_hh), expected, rtol=4 * jnp.finfo(dtype).eps)


@pytest.mark.parametrize("has_copy", [True, False])
@pytest.mark.parametrize("owner", ["rnn.module.", "rnn."], ids=["AWD-LSTM", "fastai"])
def test_weight_dropout(owner, has_copy):
    tensors = make_lstm().state_dict(prefix="rnn.module.")
    expected = jc.interop.from_torch(tensors, "rnn.module.")
    raw = tensors[f"{owner}weight_hh_l0_raw"] = tensors.pop("rnn.module.weight_hh_l0")
    if has_copy:
        tensors["rnn.module.weight_hh_l0"] = torch.nn.functional.dropout(raw)
    assert_same(jc.interop.from_torch(tensors, "rnn.module."), expected)
    with pytest.raises(ValueError, match=r"under prefix='rnn\.module\.'"):
        jc.interop.from_torch(tensors, "rnn.")


@pytest.mark.parametrize(
    "apply",
    [utils.spectral_norm, utils.parametrizations.spectral_norm, utils.parametrizations.orthogonal],
)
def test_other_parametrizations_are_refused(apply):
    with pytest.raises(ValueError, match=r"aren't understood: .*weight_hh_l1"):
        jc.interop.from_torch(apply(make_lstm(), "weight_hh_l1").state_dict())


def test_what_is_in_the_way_is_named():
    module = make_lstm()
    plain, matrix = module.state_dict(), module.weight_hh_l0
    quantised = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(module))[0]
    for tensors, message in [
        *(
            (plain | {key: matrix}, f"aren't understood: ..{key}")
            for key in ("weight_ch_l0", "weight_hh_l0_mask", "weight_hh_l2_v", "weight_hh")
        ),
        (plain | {"weight_hh_l0_g": matrix, "weight_hh_l0_v": matrix}, "_g.* is no weight norm"),
        (plain | {"weight_hh_l0_orig": matrix, "weight_hh_l0_mask": matrix[0]}, "_mask.* shape"),
        ({"epoch": 3, "model": plain}, "pass its entry 'model'"),
        (quantised.state_dict(), "quantised"),
    ]:
        with pytest.raises(ValueError, match=message):
            jc.interop.from_torch(tensors)


def test_a_foreign_key_under_the_prefix_is_an_error_unless_ignored():
    module = make_lstm()
    expected = jc.interop.from_torch(module.state_dict())
    module.norm = torch.nn.LayerNorm(HIDDEN)
    tensors = module.state_dict(prefix="rnn.") | {"head.weight": None}
    with pytest.raises(ValueError, match=r"pass ignore=\['rnn.norm.weight', 'rnn.norm.bias'\]"):
        jc.interop.from_torch(tensors, "rnn.")
    with pytest.raises(ValueError, match=r"has \['rnn.norm.bias'\] beside"):
        jc.interop.from_torch(tensors, "rnn.", ignore=["rnn.norm.weight"])
    ignore = ["rnn.norm.weight", "norm.bias"]
    assert_same(jc.interop.from_torch(tensors, "rnn.", ignore=ignore), expected)


@pytest.mark.parametrize("key", ["weight_ho", "bias_fc", "weight_ch_l0"])
def test_a_key_that_is_named_like_a_weight_can_be_ignored(key):
    plain = make_lstm().state_dict()
    with pytest.raises(ValueError, match=key):
        jc.interop.from_torch(plain | {key: None})
    assert_same(
        jc.interop.from_torch(plain | {key: None}, ignore=[key]), jc.interop.from_torch(plain)
    )


@pytest.mark.parametrize("ignore", ["norm.weight", None, [3]])
def test_ignore_is_a_list_of_keys(ignore):
    with pytest.raises(TypeError, match="ignore must be a list of keys"):
        jc.interop.from_torch(make_lstm().state_dict(), ignore=ignore)
