"""Each `ConvTranspose` against the framework's own, with the parameters of the latter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.interop.support import assert_close, assert_same, randomized

KEY = jax.random.key(0)
MASK = np.arange(18).reshape(3, 3, 2) % 2 == 0

# The shape of the input, the kernel size, and options.
FLAX_CASES = [
    ((2, 4, 5, 3), (3, 2), {"strides": (2, 3)}),
    ((5, 3), 3, {"strides": 2, "padding": "VALID", "kernel_dilation": 2, "use_bias": False}),
    ((2, 2, 5, 3), (3,), {"padding": 1, "mask": MASK}),
    ((1, 4, 4, 3), (2, 3), {"strides": 2, "padding": [(2, 0), 1], "transpose_kernel": True}),
    ((1, 2, 3, 2, 3), (2, 2, 2), {"strides": (1, 2, 2)}),
    ((2, 3, 4, 3), (4, 3), {"strides": (2, 2), "padding": "CIRCULAR"}),
    ((2, 3, 4, 3), (4, 3), {"strides": (2, 2), "padding": "CIRCULAR", "transpose_kernel": True}),
    ((1, 2, 3, 3), (8, 1), {"strides": (1, 3), "padding": "CIRCULAR", "kernel_dilation": (3, 1)}),
]
EQUINOX_CASES = [
    ((4, 4, 5), (3, 2), {"stride": (2, 3), "padding": ((1, 0), (0, 1)), "output_padding": (1, 2)}),
    ((4, 5), 3, {"stride": 2, "padding": "VALID", "output_padding": 1, "use_bias": False}),
    ((4, 5, 4), (4, 1), {"stride": 3, "padding": "SAME", "output_padding": (0, 1), "groups": 2}),
    ((4, 5, 4), (3, 2), {"stride": 2, "padding": "SAME_LOWER", "dilation": (1, 3)}),
    ((4, 5, 4), (5, 2), {"stride": (2, 3), "padding": "SAME", "padding_mode": "CIRCULAR"}),
]


def framework(name):
    """The framework's own layer, and ours."""
    own = pytest.importorskip("equinox" if name == "equinox" else f"flax.{name}")
    own = own.nn if name == "equinox" else own
    return own.ConvTranspose, pytest.importorskip(f"jax_cudnn.{name}").ConvTranspose


def inputs(shape):
    return randomized(np.empty(shape, np.float32), seed=1)


@pytest.mark.parametrize(("shape", "size", "options"), FLAX_CASES)
def test_linen(shape, size, options):
    theirs, ours = (cls(2, size, **options) for cls in framework("linen"))
    x = inputs(shape)
    params = randomized(jax.eval_shape(theirs.init, KEY, x))
    assert_close(jax.jit(ours.apply)(params, x), jax.jit(theirs.apply)(params, x))


def test_linen_draws_the_same_parameters_under_the_same_name():
    nn = pytest.importorskip("flax.linen")

    class Model(nn.Module):
        layer: type

        @nn.compact
        def __call__(self, x):
            return self.layer(2, (3,), (2,), bias_init=nn.initializers.normal())(x)

    assert_same(*(Model(cls).init(KEY, inputs((2, 5, 3))) for cls in framework("linen")))


@pytest.mark.parametrize(("shape", "size", "options"), [FLAX_CASES[n] for n in (0, 1, 2, 6)])
def test_nnx(shape, size, options):
    nnx = pytest.importorskip("flax.nnx")
    theirs, ours = (cls(3, 2, size, rngs=nnx.Rngs(0), **options) for cls in framework("nnx"))
    assert_same(nnx.state(ours), nnx.state(theirs))
    params = randomized(nnx.state(theirs, nnx.Param))
    nnx.update(theirs, params)
    nnx.update(ours, params)
    call = nnx.jit(lambda layer: layer(inputs(shape)))
    assert_close(call(ours), call(theirs))


@pytest.mark.parametrize(("shape", "size", "options"), EQUINOX_CASES)
def test_equinox(shape, size, options, tmp_path):
    eqx = pytest.importorskip("equinox")
    theirs, ours = (
        cls(len(shape) - 1, 4, 2, size, key=KEY, **options) for cls in framework("equinox")
    )
    theirs = jax.tree.map(jnp.asarray, randomized(theirs))
    eqx.tree_serialise_leaves(tmp_path / "layer.eqx", theirs)
    ours = eqx.tree_deserialise_leaves(tmp_path / "layer.eqx", ours)
    call = jax.jit(lambda layer: jax.vmap(layer)(inputs((2, *shape))))
    assert_close(call(ours), call(theirs))


@pytest.fixture(params=["linen", "nnx", "equinox"])
def trace(request):
    """The shape and dtype of what a layer with these options makes of a float32 input."""
    cls, x = framework(request.param)[1], inputs((3, 3))

    def run(dtype=None, **options):
        if request.param == "equinox":
            return cls(1, 3, 2, 3, key=KEY, compute_dtype=dtype, **options)(x)
        if request.param == "linen":
            return cls(2, 3, dtype=dtype, **options).init_with_output(KEY, x)[0]
        return cls(3, 2, 3, dtype=dtype, rngs=pytest.importorskip("flax.nnx").Rngs(0), **options)(x)

    return lambda **options: jax.eval_shape(lambda: run(**options))


def test_the_compute_dtype(trace):
    assert trace(dtype=jnp.bfloat16).dtype == jnp.bfloat16


@pytest.mark.parametrize("option", ["implementation", "tuning", "precision"])
def test_options_reach_the_operation(trace, option):
    with pytest.raises((TypeError, ValueError), match=f"(?is){option}.*quick"):
        trace(**{option: "quick"})


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((3,), {}, "1 spatial axes and features"),
        ((5, 3), {"mask": MASK[:2]}, "mask must have the kernel's shape"),
        ((5, 3), {"padding": (1, 1)}, "padding must be an integer or one entry per axis"),
    ],
)
def test_bad_arguments_in_flax(shape, options, message):
    with pytest.raises(ValueError, match=message):
        framework("linen")[1](2, 3, **options).init(KEY, inputs(shape))
