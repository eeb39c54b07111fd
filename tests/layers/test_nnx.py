import jax
import numpy as np
import pytest

import jax_cudnn as jc
from tests.interop.support import HIDDEN, INPUT, X, assert_close, assert_same, some_weights

nnx = pytest.importorskip("flax.nnx")
GRU = pytest.importorskip("jax_cudnn.nnx").GRU

WEIGHTS = some_weights("gru", num_layers=2)


def test_dropout_follows_train_and_eval():
    layer = GRU(INPUT, HIDDEN, num_layers=2, dropout=0.5, rngs=nnx.Rngs(0))
    call = nnx.jit(lambda layer: layer(X)[0])
    plain = jc.gru(layer.weights, X)[0]
    assert not np.allclose(call(layer), call(layer))
    assert_close(layer(X, deterministic=True)[0], plain)
    assert_close(nnx.view(layer, deterministic=True)(X)[0], plain)
    layer.eval()
    assert_close(layer(X)[0], plain)
    layer.train()
    assert not np.allclose(call(layer), plain)


def test_dropout_draws_from_the_stream_that_it_is_given():
    layer = GRU.from_weights(WEIGHTS, dropout=0.5)
    with pytest.raises(ValueError, match="needs rngs with a 'dropout' stream"):
        layer(X)
    key = nnx.Rngs(dropout=1).dropout()
    expected = jc.gru(WEIGHTS, X, dropout=0.5, key=key)
    for rngs in (nnx.Rngs(dropout=1), nnx.Rngs(dropout=1).dropout, key):
        assert_close(layer(X, rngs=rngs), expected)
    layer = GRU.from_weights(WEIGHTS, dropout=0.5, rng_collection="noise", rngs=nnx.Rngs(noise=1))
    assert not np.allclose(layer(X)[0], layer(X)[0])


def test_from_weights_holds_exactly_those_and_trains_them():
    weights = some_weights("gru", bidirectional=True)
    del weights["layer_0"]["forward"]["b_ih"]
    layer = GRU.from_weights(weights, tuning=jc.Tuning(search="heuristic"))
    assert (layer.in_features, layer.hidden_features, layer.bidirectional) == (INPUT, HIDDEN, True)
    assert_same(nnx.to_pure_dict(nnx.state(layer)), {"weights": weights})
    assert_same(jc.interop.to_flat(layer.weights), jc.interop.to_flat(weights))
    grads = nnx.jit(nnx.grad(lambda layer: layer(X)[0].sum()))(layer)
    expected = jax.jit(jax.grad(lambda weights: jc.gru(weights, X)[0].sum()))(weights)
    assert_close(nnx.to_pure_dict(grads)["weights"], expected)


def test_weights_of_another_cell_are_refused():
    with pytest.raises(ValueError, match="weights are for cell 'lstm'"):
        GRU.from_weights(some_weights("lstm"))
