import jax
import numpy as np
import pytest

import jax_cudnn as jc
from tests.interop.support import HIDDEN, X, assert_close, some_weights

nn = pytest.importorskip("flax.linen")
errors = pytest.importorskip("flax.errors")
GRU = pytest.importorskip("jax_cudnn.linen").GRU

KEY = jax.random.key(0)
WEIGHTS = some_weights("gru", num_layers=2)


def test_dropout_follows_deterministic():
    def apply(seed=None, **call):
        rngs = None if seed is None else {"dropout": jax.random.key(seed)}
        layer = GRU(HIDDEN, num_layers=2, dropout=0.5)
        return layer.apply({"params": WEIGHTS}, X, rngs=rngs, **call)[0]

    assert_close(apply(deterministic=True), jc.gru(WEIGHTS, X)[0])
    assert_close(apply(1, deterministic=False), apply(1, deterministic=False))
    assert not np.allclose(apply(1, deterministic=False), apply(2, deterministic=False))
    with pytest.raises(ValueError, match="deterministic"):
        apply(1)
    with pytest.raises(errors.InvalidRngError, match="dropout"):
        apply(deterministic=False)


def test_converted_weights_with_one_bias_are_its_parameters():
    weights = some_weights("gru")
    del weights["layer_0"]["forward"]["b_hh"]
    assert_close(GRU(HIDDEN).apply({"params": weights}, X), jc.gru(weights, X))


def test_inside_a_model_and_under_lifted_transformations():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            layer = nn.vmap(nn.remat(GRU), **axes)(HIDDEN, num_layers=2, name="gru")
            return layer(x)[0] + layer(x)[0]

    y, variables = jax.jit(Model().init_with_output)(KEY, X)
    second = jax.tree.map(lambda leaf: leaf[1], variables["params"]["gru"])
    assert_close(y[1], 2 * jc.gru(second, X[1])[0])


def test_parameters_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match=r"has num_layers=1, but its parameters are for .*=2"):
        GRU(HIDDEN).apply({"params": WEIGHTS}, X)
    with pytest.raises(ValueError, match=r"has features=7, but its parameters are for .*=4"):
        GRU(7, num_layers=2).apply({"params": WEIGHTS}, X)
    with pytest.raises(errors.ScopeParamNotFoundError, match="layer_0"):
        GRU(HIDDEN).apply({"params": {"cell": {"kernel": X}}}, X)
