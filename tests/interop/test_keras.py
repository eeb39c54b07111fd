import os

import numpy as np
import pytest

import jax_cudnn as jc
from tests.interop.support import HIDDEN, X, assert_close, assert_same, randomized

os.environ.setdefault("KERAS_BACKEND", "jax")
keras = pytest.importorskip("keras")
layers = keras.layers

CELLS = {"LSTM": jc.lstm, "GRU": jc.gru, "SimpleRNN": jc.rnn}


def recurrent(name, **options):
    zeros = {"kernel_initializer": "zeros", "recurrent_initializer": "zeros"}
    return getattr(layers, name)(HIDDEN, return_sequences=True, **zeros, **options)


def built(layer):
    layer.build(X.shape)
    layer.set_weights(randomized(layer.get_weights()))
    return layer


@pytest.mark.parametrize(("name", "use_bias"), [*((name, True) for name in CELLS), ("GRU", False)])
def test_a_bidirectional_stack(name, use_bias):
    stack = [layers.Bidirectional(recurrent(name, use_bias=use_bias)) for _ in range(2)]
    model = built(keras.Sequential(stack))
    weights = jc.interop.from_keras(model)
    assert_close(CELLS[name](weights, X)[0], np.asarray(model(X)))
    assert_same(jc.interop.from_keras([layer.get_weights() for layer in stack]), weights)
    assert_same(jc.interop.from_keras([layer.weights for layer in stack]), weights)


def test_stacked_cells():
    layer = built(layers.RNN([layers.GRUCell(HIDDEN) for _ in range(2)], return_sequences=True))
    assert_close(jc.gru(jc.interop.from_keras(layer), X)[0], np.asarray(layer(X)))


def test_a_backward_relu_rnn():
    layer = built(recurrent("SimpleRNN", activation="relu", go_backwards=True))
    weights = jc.interop.from_keras({"reverse": layer}, activation="relu")
    assert_close(jc.rnn(weights, X, activation="relu")[0], np.asarray(layer(X))[:, ::-1])


def test_other_functions_are_refused():
    resets_before = built(recurrent("GRU", reset_after=False))
    two_layers = built(keras.Sequential([recurrent("LSTM"), recurrent("LSTM")]))
    for source, message in [
        (resets_before, "reset_after=False"),
        (resets_before.get_weights(), "reset_after=False"),
        (built(recurrent("LSTM", activation="relu")), "activation is relu"),
        (built(recurrent("GRU", recurrent_activation="hard_sigmoid")), "is hard_sigmoid"),
        (built(recurrent("SimpleRNN", activation="relu")), "pass activation='relu'"),
        (built(recurrent("LSTM", go_backwards=True)), "go_backwards=True"),
        (built(layers.Bidirectional(recurrent("GRU"), merge_mode="sum")), "merge_mode='sum'"),
        (recurrent("LSTM"), "not built"),
        (two_layers.get_weights(), "pass a list per layer"),
    ]:
        with pytest.raises(ValueError, match=message):
            jc.interop.from_keras(source)
    with pytest.raises(TypeError, match=r"source\.layers\[1\] must be .*Dense"):
        jc.interop.from_keras(built(keras.Sequential([recurrent("LSTM"), layers.Dense(1)])))
