"""The kernel of a short causal depthwise convolution, against the same in `jax.lax`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn as jc
from tests.accelerate.support import kernels_of
from tests.tiled.support import assert_same, draw, flags, on_cpu, with_gradients


def convolve(implementation, x, w, bias, resets=None, activation="silu"):
    options = {"groups": x.shape[-1], "activation": activation, "implementation": implementation}
    return jc.conv(x, w, bias, padding="CAUSAL", resets=resets, **options)


def operands(steps=70, channels=12, taps=4, dtype="float32"):
    shapes = (2, steps, channels), (taps, 1, channels), (channels,)
    return [draw(n, *shape, dtype=dtype) for n, shape in enumerate(shapes)]


@pytest.mark.parametrize(
    ("steps", "channels", "taps", "dtype", "activation", "has_resets"),
    [
        (70, 12, 4, "float32", "silu", True),
        (97, 520, 4, "bfloat16", "silu", False),
        (64, 6, 8, "float16", None, True),
        (33, 3, 2, "bfloat16", "silu", True),
        (2, 4, 5, "float32", "silu", False),
        (9, 5, 1, "float32", None, True),
    ],
)
def test_values_and_gradients(kernels, steps, channels, taps, dtype, activation, has_resets):
    options = {"resets": flags(3, 2, steps) if has_resets else None, "activation": activation}
    ours, plain = (functools.partial(convolve, name, **options) for name in ("fused", "xla"))
    given = operands(steps, channels, taps, dtype)
    assert len(kernels_of(with_gradients(ours), *given)) == 2
    tolerance = 2e-5 if dtype == "float32" else 2e-2
    assert_same(with_gradients(ours)(*given), on_cpu(with_gradients(plain), *given), tolerance)


def test_no_nan_crosses_a_reset_in_either_direction(kernels):
    (x, w, bias), resets = operands(), np.tile(np.isin(np.arange(70), (30, 33)), (2, 1))
    x[0, 30] = x[1, 32] = np.nan
    y, (dx, _, _) = with_gradients(functools.partial(convolve, "fused", resets=resets))(x, w, bias)
    assert np.argwhere(np.isnan(y).any(-1)).tolist() == [[0, 30], [0, 31], [0, 32], [1, 32]]
    assert {step for _, step in np.argwhere(np.isnan(dx).any(-1))} == {30, 31, 32}


def total(f):
    return lambda *args: jnp.sin(f(*args)).sum()


TRANSFORMS = {
    "jvp": lambda f: lambda *args: jax.jvp(f, args, args),
    "per example": lambda f: jax.vmap(jax.grad(total(f), (1, 2)), (0, None, None)),
    "ensemble": lambda f: (
        lambda x, w, b: jax.vmap(jax.grad(total(f)), (None, 0, None))(x, jnp.stack([w, -w]), b)
    ),
    "second": lambda f: jax.grad(lambda *args: jnp.square(jax.grad(total(f))(*args)).sum(), 1),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations(passes, name):
    ours, plain = (
        jax.jit(TRANSFORMS[name](functools.partial(convolve, n))) for n in ("fused", "xla")
    )
    assert_same(ours(*operands()), on_cpu(plain, *operands()), 1e-4)


def test_without_silu_it_can_be_transposed(passes):
    (x, w, bias), resets = operands(), flags(3, 2, 70)

    def transposed(name, x):
        return jax.linear_transpose(lambda x, b: convolve(name, x, w, b, resets, None), x, bias)(x)

    assert_same(transposed("fused", x), on_cpu(functools.partial(transposed, "xla"), x))


@pytest.mark.parametrize("name", [None, "xla", "fused"])
def test_explicitly_sharded_channels(as_on_a_gpu, name):
    (x, w, bias), resets = operands(), flags(3, 2, 70)
    mesh = jax.make_mesh(
        (2,), ("a",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")
    )
    expected = convolve("xla", x, w, bias, resets)
    with jax.set_mesh(mesh):
        x, w = (jax.device_put(each, jax.P(None, None, "a")) for each in (x, w))
        assert_same(jax.jit(functools.partial(convolve, name))(x, w, bias, resets), expected)


def test_the_default_takes_it_unless_it_is_small(as_on_a_gpu):
    for channels, expected in ((1024, "fused"), (12, "xla")):
        given, default = operands(channels=channels), functools.partial(convolve, None)
        assert [entry.implementation for entry in jc.explain(default, *given)] == [expected]
        assert_same(jax.jit(default)(*given), convolve("xla", *given))
