import jax
import pytest

import jax_cudnn as jc
from tests.interop.support import HIDDEN, INPUT, X, assert_close, assert_same, some_weights

eqx = pytest.importorskip("equinox")
LSTM = pytest.importorskip("jax_cudnn.equinox").LSTM

KEY = jax.random.key(0)
WEIGHTS = some_weights(num_layers=2)


def test_dropout_follows_inference_mode():
    layer = LSTM.from_weights(WEIGHTS, dropout=0.5)
    assert_close(layer(X, key=KEY), jc.lstm(WEIGHTS, X, dropout=0.5, key=KEY))
    assert_close(layer(X, inference=True), jc.lstm(WEIGHTS, X))
    assert_close(eqx.nn.inference_mode(layer)(X, key=KEY), jc.lstm(WEIGHTS, X))
    with pytest.raises(ValueError, match=r"needs a key.*inference_mode"):
        layer(X)


def test_gradients_of_per_example_code():
    layer = LSTM.from_weights(WEIGHTS)
    grads = eqx.filter_jit(eqx.filter_grad(lambda layer: jax.vmap(layer)(X)[0].sum()))(layer)
    assert_close(grads.weights, jax.jit(jax.grad(lambda w: jc.lstm(w, X)[0].sum()))(WEIGHTS))


def test_serialisation(tmp_path):
    eqx.tree_serialise_leaves(tmp_path / "lstm.eqx", LSTM.from_weights(WEIGHTS))
    like = LSTM(INPUT, HIDDEN, num_layers=2, key=KEY)
    assert_same(eqx.tree_deserialise_leaves(tmp_path / "lstm.eqx", like).weights, WEIGHTS)
