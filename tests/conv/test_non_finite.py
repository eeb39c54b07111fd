"""Where a NaN or an infinity goes: to all that a window joins it to, and no further than in lax.

In lax, each back end decides whether the zeros of padding are multiplied. So one in `w` may reach
its whole channel, and so may one in `dy` in the weight gradient.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn as jc
from tests import stand_in
from tests.conv.cases import on_default
from tests.conv.test_fused import kernels

__all__ = ["kernels"]

pytestmark = pytest.mark.usefixtures("always_ours")


def convolution(window, channels, stride=1, spread=1, padding=(1, 1), dilation=1, groups=1):
    """The drop-in as a function of the implementation, `x` and `w`; and the shapes of those two."""
    rank, (inputs, outputs) = len(window), channels
    spatial = "XYZ"[:rank]
    function = functools.partial(
        jc.lax.conv_general_dilated,
        window_strides=(stride,) * rank,
        padding=(padding,) * rank,
        lhs_dilation=(spread,) * rank,
        rhs_dilation=(dilation,) * rank,
        dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
        feature_group_count=groups,
    )
    shapes = (2, *(9, 12, 7)[:rank], inputs), (*window, inputs // groups, outputs)
    return lambda name, x, w: function(x, w, implementation=name), shapes


DENSE = {
    "7x7 stem": convolution((7, 7), (3, 32), stride=2, padding=(2, 3)),
    "3x3 stem": convolution((3, 3), (3, 16), stride=2, padding=(0, 1)),
    "4x4 stem": convolution((4, 4), (3, 8), stride=2),
    "transposed": convolution((4, 4), (16, 16), spread=2, padding=(2, 2)),
    "transposed to 3": convolution((3, 3), (16, 3), spread=2, padding=(1, 2)),
    "transposed to 1": convolution((4,), (8, 1), spread=2, padding=(0, 1)),
    "grouped": convolution((3,), (256, 256), dilation=2, padding=(3, -1), groups=4),
}
DEPTHWISE = {
    "transposed": convolution((4, 3), (8, 8), spread=2, groups=8),
    "strided too": convolution((3,), (8, 8), stride=3, spread=2, groups=8),
    "multiplied": convolution((3,), (4, 8), spread=3, dilation=2, padding=(1, -1), groups=4),
}
MORE = {
    "3-D stem": convolution((3, 2, 3), (1, 16), stride=2),
    "11 by 4": convolution((11,), (2, 16), stride=4, padding=(5, 5)),
    "cropped stem": convolution((5, 5), (2, 16), stride=3, padding=(-1, 6)),
    "3-D transposed": convolution((3, 3, 3), (16, 1), spread=2),
    "transposed and strided": convolution((3, 3), (8, 8), stride=3, spread=2),
}


def check(run, shapes, implementation, dtype):
    """Spoils a corner and an inner value of `x`, `w` and `dy` in turn, among whole numbers."""
    rng, cpu = np.random.default_rng(0), jax.devices("cpu")[0]
    types = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    shapes = *shapes, jax.eval_shape(functools.partial(run, "xla"), *types).shape

    @functools.partial(jax.jit, static_argnums=0)
    def passes(name, x, w, dy):
        y, pullback = jax.vjp(functools.partial(run, name), x, w)
        return y, *pullback(dy)

    def in_lax(arrays):
        with jax.default_device(cpu):
            return jax.device_get(passes("xla", *map(np.float32, arrays)))

    for spoiled, shape in enumerate(shapes):
        places = [0, math.prod(shape) // 3, -1]
        marks = [np.ones(shape) for shape in shapes]
        marks[spoiled] = np.zeros(shape)
        marks[spoiled].flat[places] = 1
        joined = in_lax(marks)
        for spoiler in (np.nan, np.inf):
            arrays = [rng.choice([-1, 1], shape).astype(jnp.dtype(dtype)) for shape in shapes]
            arrays[spoiled].flat[places] = spoiler
            results = zip(passes(implementation, *arrays), in_lax(arrays), joined, strict=True)
            for n, (actual, expected, count) in enumerate(results):
                actual, where = np.float32(actual), f"result {n}, {spoiler} in operand {spoiled}"
                if n == (spoiled + 1) % 3:  # no gradient reads its own array, nor does y read dy
                    count = np.zeros_like(count)
                assert not np.isfinite(actual[count > 0]).any(), where
                is_clean = np.isfinite(expected)
                if spoiled == 1 or (spoiled, n) == (2, 2):
                    is_clean &= ~count.any(tuple(range(count.ndim - 1)), keepdims=True)
                pair = actual[is_clean], expected[is_clean]
                # In bfloat16 a sum of so few whole numbers is exact, or else rounded once.
                np.testing.assert_allclose(*pair, rtol=2**-7, err_msg=where)


@on_default
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", DENSE)
def test_on_cudnn(implementation, name, dtype):
    check(*DENSE[name], implementation, dtype)


@pytest.mark.gpu  # The stand-in's weight gradient is XLA's, which mixes groups on a CPU.
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("channels", [4, 16, 32])
def test_an_example_s_gradients_are_its_own(channels, dtype):
    run, (x_shape, w_shape) = convolution((3,), (channels,) * 2, dilation=2, padding=(3, -1))
    xs, w = np.ones((8, *x_shape), jnp.dtype(dtype)), np.ones(w_shape, jnp.dtype(dtype))
    xs[2, 0, 3, 0] = np.nan
    gradients = jax.grad(lambda x, w: (run(None, x, w) ** 2).sum(), (0, 1))
    for gradient in jax.jit(jax.vmap(gradients, (0, None)))(xs, w):
        assert [n for n, own in enumerate(gradient) if np.isnan(own).any()] == [2]


@pytest.mark.parametrize("name", DEPTHWISE)
def test_on_the_depthwise_kernels(kernels, name):
    check(*DEPTHWISE[name], kernels, "float32")


@pytest.mark.parametrize("implementation", ["default"], indirect=True)
@pytest.mark.parametrize("name", MORE)
def test_other_geometries(implementation, name):
    check(*MORE[name], implementation, "float32")


@pytest.mark.parametrize("implementation", ["default"], indirect=True)
@pytest.mark.parametrize("name", ["7x7 stem", "transposed", "transposed to 3"])
def test_our_passes_on_xla_as_under_sharding(implementation, name, monkeypatch):
    monkeypatch.setattr("jax_cudnn._select.convolutions.cudnn_beats_xla", lambda *_: False)
    monkeypatch.setattr("jax_cudnn._conv.drop_in.is_on_mesh", lambda *_: True)
    check(*DENSE[name], implementation, "float32")


@pytest.mark.parametrize("implementation", ["stand-in"], indirect=True)
@pytest.mark.parametrize(
    ("window", "outputs", "kernel"),
    [(7, 64, (7, 1, 24)), (3, 32, (1, 1, 32)), (4, 8, (2, 2, 16)), (7, 8, (7, 7, 3))],
)
def test_the_kernel_that_cudnn_gets_for_a_stem(implementation, window, outputs, kernel):
    x, w = (
        jnp.ones((1, 20, 20, 3), jnp.bfloat16),
        jnp.ones((window, window, 3, outputs), jnp.bfloat16),
    )
    jax.jit(functools.partial(jc.conv, stride=2, implementation=implementation)).lower(x, w)
    assert {shapes[1] for _, shapes in stand_in.calls} == {(outputs, *kernel)}


@pytest.mark.parametrize("implementation", ["default"], indirect=True)
def test_forward_mode_through_a_cropped_transposed_convolution(implementation):
    run, (x_shape, w_shape) = DENSE["transposed"]
    x, w = np.ones(x_shape, np.float32), np.ones(w_shape, np.float32)
    x[0, 0, 0, 0] = np.nan
    y, tangent = jax.jit(lambda w: jax.jvp(functools.partial(run, implementation, x), (w,), (w,)))(
        w
    )
    assert 0 < np.isnan(y).sum() < y.size
    np.testing.assert_array_equal(tangent, y)
