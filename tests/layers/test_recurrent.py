"""What the recurrent layers of all three frameworks have in common."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn as jc
from tests.interop.support import BATCH, HIDDEN, INPUT, X, assert_close, assert_same

KEY = jax.random.key(0)
ONES = jax.nn.initializers.ones


class Nnx:
    """`build` returns a callable layer, and its weights."""

    def __init__(self):
        self.nnx = pytest.importorskip("flax.nnx")
        self.layers = pytest.importorskip("jax_cudnn.nnx")

    def build(self, name, **options):
        layer = getattr(self.layers, name)(INPUT, HIDDEN, rngs=self.nnx.Rngs(0), **options)
        return layer, self.nnx.to_pure_dict(self.nnx.state(layer))["weights"]


class Linen:
    def __init__(self):
        pytest.importorskip("flax.linen")
        self.layers = pytest.importorskip("jax_cudnn.linen")

    def build(self, name, **options):
        module = getattr(self.layers, name)(HIDDEN, **options)
        variables = module.init(KEY, X)
        return module.bind(variables), variables["params"]


class Equinox:
    def __init__(self):
        pytest.importorskip("equinox")
        self.layers = pytest.importorskip("jax_cudnn.equinox")

    def build(self, name, **options):
        names = {
            "dtype": "compute_dtype",
            "param_dtype": "dtype",
            "kernel_init": "input_init",
            "recurrent_kernel_init": "recurrent_init",
        }
        options = {names.get(option, option): value for option, value in options.items()}
        layer = getattr(self.layers, name)(INPUT, HIDDEN, key=KEY, **options)
        return layer, layer.weights


@pytest.fixture(params=[Nnx, Linen, Equinox])
def build(request):
    return request.param().build


@pytest.mark.parametrize(
    ("name", "sizes", "options", "steps"),
    [
        (
            "LSTM",
            {"num_layers": 2, "bidirectional": True, "proj_size": 2},
            {"cell_clip": (-0.1, 0.1), "clip_nan": True},
            {"lengths": np.array([2, 5])},
        ),
        ("GRU", {}, {"time_major": True}, {"mask": X[..., 0] > 0}),
        ("RNN", {}, {"activation": "relu"}, {"resets": X[..., 0] > 0}),
    ],
)
def test_a_layer_is_its_function(build, name, sizes, options, steps):
    layer, weights = build(name, **sizes, **options)
    fresh = jc.init_weights(KEY, name.lower(), INPUT, HIDDEN, **sizes)
    assert jax.tree.map(jnp.shape, weights) == jax.tree.map(jnp.shape, fresh)
    batch = X.shape[1] if options.get("time_major") else BATCH
    assert_same(layer.init_state(batch), jc.init_state(weights, batch))
    state = jax.tree.map(jnp.ones_like, layer.init_state(batch))
    expected = getattr(jc, name.lower())(weights, X, state, **options, **steps)
    assert_close(layer(X, state, **steps), expected)


def test_the_compute_dtype_is_apart_from_the_parameters(build):
    layer, weights = build("GRU", dtype=jnp.bfloat16, param_dtype=jnp.float16)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(weights)} == {"float16"}
    assert jax.eval_shape(lambda: layer(X))[0].dtype == jnp.bfloat16


def test_initializers(build):
    twos = jax.nn.initializers.constant(2)
    options = {"kernel_init": ONES, "recurrent_kernel_init": twos, "bias_init": ONES}
    cell = build("LSTM", forget_bias=5.0, **options)[1]["layer_0"]["forward"]
    assert (cell["w_ih"] == 1).all() and (cell["w_hh"] == 2).all()
    assert (cell["b_ih"] + cell["b_hh"]).reshape(4, HIDDEN)[:, 0].tolist() == [2, 5, 2, 2]
    assert set(build("GRU", use_bias=False)[1]["layer_0"]["forward"]) == {"w_ih", "w_hh"}


@pytest.mark.parametrize(
    ("option", "value"),
    [("implementation", "quick"), ("tuning", jc.Tuning(algorithm="quick")), ("precision", "quick")],
)
def test_options_reach_the_operation(build, option, value):
    with pytest.raises(ValueError, match=f"(?is){option}.*quick"):
        build("GRU", **{option: value})[0](X)
