"""Stock Keras models on JAX."""

import re
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import jax_cudnn as jc
from jax_cudnn._accelerate.rules import scans
from tests.accelerate.support import INPUTS, LENGTHS, STEPS, UNITS, X, check, drawn_like, kernels_of
from tests.checks import assert_close, normal, with_gradients

keras = pytest.importorskip("keras")
layers = keras.layers
if keras.backend.backend() != "jax":
    pytest.skip("Keras has another back end", allow_module_level=True)

PADDED = X * (np.arange(STEPS) < LENGTHS[:, None])[..., None]
DROPPING = {"dropout": 0.25, "recurrent_dropout": 0.25, "seed": 1}
ALL = {"return_sequences": True, "return_state": True}
# Each layer, and whether it has a mask.
LAYERS = {
    "LSTM": (lambda: layers.LSTM(UNITS, use_cudnn=False, **ALL), False),
    "GRU": (lambda: layers.GRU(UNITS, go_backwards=True, **ALL), False),
    "GRU that resets first": (lambda: layers.GRU(UNITS, reset_after=False, **DROPPING), True),
    "masked LSTM": (lambda: layers.LSTM(UNITS, **DROPPING, **ALL), True),
    "SimpleRNN": (lambda: layers.SimpleRNN(UNITS, **DROPPING, **ALL), True),
    "both LSTMs": (lambda: layers.Bidirectional(layers.LSTM(UNITS, **DROPPING, **ALL)), True),
    "both GRUs": (lambda: layers.Bidirectional(layers.GRU(UNITS)), False),
    "both masked GRUs": (lambda: layers.Bidirectional(layers.GRU(UNITS, **ALL)), True),
}


def function_of(layer, is_masked=False):
    x = keras.Input((STEPS, INPUTS))
    model = keras.Model(x, layer(layers.Masking()(x) if is_masked else x))
    seeds = [np.asarray(each.value) for each in model.non_trainable_variables]
    params = drawn_like([each.value for each in model.trainable_variables])
    return lambda params, x: model.stateless_call(params, seeds, x, training=True)[0], params


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, tolerance):
    make, is_masked = LAYERS[name]
    check(*function_of(make(), is_masked), PADDED, tolerance=tolerance)


@pytest.mark.parametrize("is_bidirectional", [False, True])
def test_the_lstm_that_keras_takes_on_a_gpu(is_bidirectional, tolerance, monkeypatch):
    """It is `jax.experimental.rnn`'s, and no scan."""

    def make(use_cudnn):
        layer = layers.LSTM(UNITS, use_cudnn=use_cudnn, **ALL if is_bidirectional else {})
        return function_of(layers.Bidirectional(layer) if is_bidirectional else layer)

    (plain, params), (f, _) = make(False), make("auto")
    if tolerance < 1e-3:  # on the CPU it can be traced, though not run
        sizes = mock.Mock(compute_rnn_workspace_reserve_space_sizes=lambda *_: (1, 1))
        monkeypatch.setattr("jax.experimental.rnn.gpu_rnn", sizes)
        monkeypatch.setattr("keras.src.backend.jax.rnn._is_gpu_available", lambda: True)
    ours = jc.accelerate(f)
    assert len(kernels_of(lambda *args: jax.vjp(ours, *args)[0], params, X)) == 1
    assert [(e.operation, e.implementation) for e in jc.explain(f, params, X)] == [
        ("scan", "fused")
    ]
    assert_close(with_gradients(ours)(params, X), with_gradients(plain)(params, X), tolerance)


def masked_model():
    """Some releases' recurrent layers drop the mask, so the second `Masking` finds it again."""
    recurrent = layers.GRU(UNITS, return_sequences=True, zero_output_for_mask=True, **DROPPING)
    rest = layers.Masking(), layers.BatchNormalization(), layers.Dense(1)
    return keras.Sequential([keras.Input(X.shape[1:]), layers.Masking(), recurrent, *rest])


def test_the_recipe_keeps_fit_evaluate_and_predict(tolerance):
    page = (Path(__file__).parents[2] / "docs/accelerate.md").read_text()
    recipe = {"jc": jc}
    exec(re.search(r"^def accelerate_keras.*?\n(?=\n\n\S)", page, re.S | re.M)[0], recipe)
    targets = normal(1, (len(X), STEPS, 1))

    def history(prepare):
        keras.utils.set_random_seed(0)
        model = masked_model()
        prepare(model)
        model.compile("sgd", "mse", metrics=["mae"])
        fitted = model.fit(PADDED, targets, epochs=2, shuffle=False, verbose=0).history
        scores = model.evaluate(PADDED, targets, verbose=0)
        return fitted, scores, model.predict(PADDED, verbose=0), model.get_weights()

    with mock.patch.object(scans, "fused", wraps=scans.fused) as fused:
        actual = history(recipe["accelerate_keras"])
    assert fused.call_count == 3  # for each of the three steps
    assert_close(actual, history(lambda _: None), tolerance)


@pytest.mark.parametrize("is_inside", [False, True], ids=["around the call", "inside the call"])
@pytest.mark.parametrize("around", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_masks_seeds_and_statistics_come_out(is_inside, around, as_on_a_gpu):
    def results(wrap):
        keras.utils.set_random_seed(0)
        model = masked_model()
        for layer in model.layers if is_inside else ():
            layer.call = wrap(layer.call)

        def step(params, rest):
            call = model.stateless_call if is_inside else wrap(model.stateless_call)
            y, rest = call(params, rest, PADDED, training=True)
            return keras.losses.MeanSquaredError()(X[..., :1], y), rest

        groups = model.trainable_variables, model.non_trainable_variables
        return around(step)(*([variable.value for variable in group] for group in groups))

    assert_close(results(jc.accelerate), results(lambda f: f), 1e-4)
