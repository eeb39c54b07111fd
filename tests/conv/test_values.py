"""Values and gradients of every implementation, against `jax.lax` in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn as jc
from tests.checks import DTYPES, assert_close, check_against_reference, normal, with_gradients
from tests.conv.cases import assert_close_with_nans, check, check_random_problem, drop_in

NHWC = ("NHWC", "HWIO", "NHWC")


@pytest.mark.parametrize("implementation", ["stand-in"], indirect=True)
@pytest.mark.parametrize("seed", range(48))
def test_random_problem(implementation, seed):
    check_random_problem(seed, implementation)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(64))
def test_random_problem_on_cudnn(seed):
    check_random_problem(seed, "cudnn")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("channels", "groups"), [(16, 1), (3, 1), (6, 2)])
def test_bias_residual_and_relu(implementation, dtype, channels, groups):
    # Small integers keep the sums exact, and the half keeps them off the kink.
    rng = np.random.default_rng(0)
    shapes = (2, 6, 7, channels), (3, 3, channels // groups, 8), (8,), (2, 6, 7, 8)
    operands = [rng.integers(-1, 2, shape).astype(jnp.dtype(dtype)) for shape in shapes]
    operands[2] += operands[2].dtype.type(0.5)

    def run(implementation, x, w, bias, residual):
        conv = functools.partial(
            jc.conv, x, w, groups=groups, precision="highest", implementation=implementation
        )
        return (
            conv(bias, residual=residual, activation="relu"),
            conv(bias, activation="relu"),
            conv(residual=residual),
        )

    (fused, *_), _ = check_against_reference(run, operands, implementation, dtype)
    x, w, bias, residual = map(np.float32, operands)
    plain = jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, NHWC, groups)
    assert_close(fused, np.maximum(plain + bias + residual, 0), dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("spoiled", ["x", "w", "bias", "residual"])
def test_a_nan_passes_the_relu(implementation, dtype, spoiled):
    rng = np.random.default_rng(0)
    shapes = {"x": (2, 8, 8, 16), "w": (1, 1, 16, 16), "bias": (16,), "residual": (2, 8, 8, 16)}
    arrays = {k: rng.integers(-1, 2, shape).astype(jnp.dtype(dtype)) for k, shape in shapes.items()}
    arrays[spoiled].flat[5] = np.nan

    def run(name, arrays):
        return jc.conv(**arrays, activation="relu", implementation=name)

    actual = with_gradients(functools.partial(run, implementation))(arrays)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = with_gradients(functools.partial(run, "xla"))(arrays)
    assert np.isnan(np.float32(actual[0])).any()
    assert_close_with_nans(actual, expected, dtype)


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(9, 4), (3, 4, 2), (2,)], {"padding": "CAUSAL", "dilation": 2}),
        ([(2, 3, 9, 8, 4), (3, 2, 4, 2)], {"padding": [1, (0, 2)], "stride": (2, 1)}),
        ([(2, 9, 9, 6), (3, 3, 3, 10)], {"groups": 2}),
        ([(2, 9, 9, 4), (3, 3, 1, 12)], {"groups": 4, "stride": 2}),
        ([(2, 9, 9, 8), (3, 4, 1, 8)], {"groups": 8, "dilation": (2, 1)}),
        ([(2, 9, 9, 8), (2, 2, 8, 8)], {"padding": 4}),
        ([(2, 9, 9, 8), (3, 3, 8, 8)], {"padding": -2}),
        ([(2, 21, 20, 3), (7, 7, 3, 16), (16,)], {"stride": 2, "padding": 3}),
        ([(2, 5, 6, 7, 8), (2, 3, 2, 8, 8)], {"precision": None}),
        ([(0, 3, 3, 3), (3, 3, 3, 4), (4,)], {}),
        ([(2, 3, 3, 3), (3, 3, 3, 0)], {}),
        ([(2, 3, 3, 0), (3, 3, 0, 4), (4,)], {}),
        ([(2, 3, 3, 3), (5, 5, 3, 4)], {"padding": "VALID"}),
    ],
)
def test_conv(implementation, shapes, options):
    check(jc.conv, shapes, implementation, **options)


def test_unread_rows_get_no_gradient(implementation):
    shapes = (2, 10, 10, 8), (3, 3, 8, 8)
    _, (dx, _) = check(jc.conv, shapes, implementation, stride=3, padding="VALID")
    assert dx[:, :9, :9].all() and not dx[:, 9].any() and not dx[:, :, 9].any()


def test_causal_padding_sees_only_the_past():
    y = jc.conv(jnp.eye(6)[..., None], jnp.ones((3, 1, 1)), padding="CAUSAL")[..., 0]
    np.testing.assert_array_equal(y, np.tril(np.triu(np.ones((6, 6))), 2))


@pytest.mark.parametrize("transpose_kernel", [False, True])
@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize("outputs", [1, 8])
def test_conv_transpose_names_mean_what_they_do_in_flax(
    implementation, padding, transpose_kernel, outputs
):
    w_shape = (4, 3, outputs, 6) if transpose_kernel else (4, 3, 6, outputs)
    options = {"padding": padding, "transpose_kernel": transpose_kernel}
    shapes = (2, 5, 4, 6), w_shape
    y, _ = check(jc.conv_transpose, shapes, implementation, stride=(2, 3), **options)
    operands = [normal(n, shape) for n, shape in enumerate(shapes)]
    assert_close(y, jax.lax.conv_transpose(*operands, (2, 3), precision="highest", **options))
    run = drop_in("conv_transpose", strides=(2, 3), precision="highest", **options)
    check_against_reference(run, operands, implementation, "float32")


def test_conv_transpose_numbers_mean_what_they_do_in_pytorch(implementation):
    torch = pytest.importorskip("torch")
    shapes = (2, 5, 4, 6), (4, 3, 5, 6), (10,)
    options = {"stride": 3, "padding": (1, 2), "output_padding": (2, 0), "dilation": 2, "groups": 2}
    y, _ = check(jc.conv_transpose, shapes, implementation, transpose_kernel=True, **options)
    x, w, bias = (torch.tensor(normal(n, shape)) for n, shape in enumerate(shapes))
    expected = torch.nn.functional.conv_transpose2d(
        x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1), bias, **options
    )
    assert_close(y, expected.permute(0, 2, 3, 1).numpy())


def test_highest_precision_is_exact_on_large_integers(implementation):
    rng = np.random.default_rng(0)
    x = rng.integers(2049, 4096, (4, 16, 16, 32)).astype("f")
    w = rng.integers(-2, 3, (3, 3, 32, 32)).astype("f")
    with jax.default_matmul_precision("highest"):
        y = jc.conv(x, w, padding="VALID", implementation=implementation)
    windows = np.lib.stride_tricks.sliding_window_view(np.int64(x), (3, 3), axis=(1, 2))
    np.testing.assert_array_equal(y, np.einsum("nhwcij,ijco->nhwo", windows, np.int64(w)))


def test_mixed_precision(implementation):
    x, w, bias = normal(0, (2, 9, 8), "bfloat16"), normal(1, (3, 8, 8)), normal(2, (8,))
    assert jc.conv(x, w, implementation=implementation).dtype == jnp.float32
    assert jc.conv(x, w.astype(x.dtype), bias, implementation=implementation).dtype == x.dtype

    def run(name, *operands):
        dtype = jnp.bfloat16 if operands[1].dtype == jnp.float32 else None
        return jc.conv(*operands, dtype=dtype, implementation=name)

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        y, _ = check_against_reference(run, (x, w, bias), implementation, "bfloat16")
    assert y.dtype == jnp.bfloat16


def test_a_wider_preferred_element_type(implementation):
    x, w = normal(0, (2, 8, 9), "bfloat16"), normal(1, (8, 8, 3), "bfloat16")
    y = jc.lax.conv_general_dilated(
        x, w, (1,), "SAME", preferred_element_type=jnp.float32, implementation=implementation
    )
    assert y.dtype == jnp.float32
    assert_close(y, jax.lax.conv(np.float32(x), np.float32(w), (1,), "SAME", "highest"))
