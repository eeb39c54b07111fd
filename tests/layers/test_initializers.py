"""Initializers that carry Flax's metadata, and ones that are not initializers at all."""

import jax
import numpy as np
import pytest

import jax_cudnn as jc
from tests.interop.support import HIDDEN, INPUT, X, assert_close

nn = pytest.importorskip("flax.linen")
nnx = pytest.importorskip("flax.nnx")
linen_layers = pytest.importorskip("jax_cudnn.linen")
nnx_layers = pytest.importorskip("jax_cudnn.nnx")

KEY = jax.random.key(0)
NORMAL = jax.nn.initializers.normal(0.3)
P = jax.sharding.PartitionSpec
SPECS = {"w_ih": P("model", None), "w_hh": P(None, "model"), "b_ih": P("model"), "b_hh": P("model")}


def initializers(annotate):
    return {
        "kernel_init": annotate(NORMAL, (None, "model")),
        "recurrent_kernel_init": annotate(NORMAL, ("model",)),
        "bias_init": annotate(NORMAL, ("model",)),
    }


@pytest.mark.parametrize("annotate", [nn.with_partitioning, nn.with_logical_partitioning])
def test_linen_keeps_the_names_on_the_axes_that_they_meant(annotate):
    layer, plain = (
        linen_layers.LSTM(HIDDEN, num_layers=2, **initializers(each))
        for each in (annotate, lambda initializer, _: initializer)
    )
    (y, _), variables = layer.init_with_output(KEY, X)
    assert nn.get_partition_spec(variables)["params"]["layer_1"]["forward"] == SPECS
    assert_close(nn.unbox(variables), plain.init(KEY, X))
    assert_close(layer.apply(variables, X, layer.init_state(len(X)))[0], y)


def test_nnx_shards_the_axes_that_the_names_meant():
    mesh = jax.make_mesh(
        (2,), ("model",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")
    )
    plain = nnx_layers.GRU(INPUT, HIDDEN, **initializers(lambda each, _: each), rngs=nnx.Rngs(0))
    expected = np.asarray(plain(X)[0])
    with jax.set_mesh(mesh):
        layer = nnx_layers.GRU(
            INPUT, HIDDEN, **initializers(nnx.with_partitioning), rngs=nnx.Rngs(0)
        )
        for name, parameter in layer.weights["layer_0"]["forward"].items():
            wanted = jax.NamedSharding(mesh, SPECS[name])
            assert parameter[...].sharding.is_equivalent_to(wanted, parameter.ndim)
        assert_close(layer(X)[0], expected)


@pytest.mark.parametrize(
    "initializer",
    [
        jax.nn.initializers.orthogonal,
        jax.nn.initializers.lecun_normal,
        jax.nn.initializers.normal,
        "zeros",
        lambda *_: np.zeros(3),
    ],
)
def test_a_bad_initializer_is_named(initializer):
    with pytest.raises(TypeError, match=r"^recurrent_init must be an initializer"):
        jc.init_weights(KEY, "gru", 4, 4, recurrent_init=initializer)
    with pytest.raises(TypeError, match=r"^kernel_init must be an initializer"):
        nnx_layers.GRU(4, 4, kernel_init=initializer, rngs=nnx.Rngs(0))


@pytest.mark.parametrize("name", ["time_major", "use_bias", "bidirectional"])
def test_a_string_is_not_a_flag(name):
    with pytest.raises(TypeError, match=f"{name} must be a static True or False, got 'False'"):
        linen_layers.GRU(HIDDEN, **{name: "False"}).init(KEY, X)
