"""Bad arguments, what cuDNN leaves to XLA, and the drop-ins as Flax calls them."""

import inspect
import warnings

import jax
import numpy as np
import pytest

import jax_cudnn as jc
from tests.checks import assert_close, normal

X, W = normal(0, (2, 6, 6, 4)), normal(1, (3, 3, 4, 8))


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (jc.conv, {"w": W[0, 0]}, "w must be"),
        (jc.conv, {"x": X[0, 0]}, "x must be"),
        (jc.conv, {"x": X[..., :3]}, "x must have 4 channels"),
        (jc.conv, {"groups": 3}, "groups=3 must divide"),
        (jc.conv, {"stride": 0}, "stride must be at least 1"),
        (jc.conv, {"dilation": (1, 2, 3)}, "dilation must be an integer or 2"),
        (jc.conv, {"padding": "CAUSAL"}, "padding must be one of"),
        (jc.conv, {"padding": [(1, 2, 3), 1]}, "padding must be one of"),
        (jc.conv, {"padding": -4}, "padding crops more"),
        (jc.conv, {"bias": X[0, 0, 0]}, r"bias must have shape \(8,\)"),
        (jc.conv, {"residual": X}, r"residual must have shape \(2, 6, 6, 8\)"),
        (jc.conv, {"activation": "gelu"}, "activation must be one of"),
        (jc.conv, {"x": X.astype(int), "w": W.astype(int)}, "must be float32"),
        (jc.conv, {"implementation": "fast"}, "implementation must be one of"),
        (jc.conv, {"tuning": jc.Tuning(algorithm="standard")}, "tuning.algorithm must be"),
        (jc.conv_transpose, {"transpose_kernel": "no"}, "transpose_kernel must be a static True"),
        (jc.conv_transpose, {"output_padding": -1}, "output_padding must be at least 0"),
        (jc.conv_transpose, {"transpose_kernel": True}, "x must have 8 channels"),
    ],
)
def test_bad_argument(function, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        function(**{"x": X, "w": W} | arguments)


@pytest.mark.parametrize("name", jc.lax.__all__)
def test_drop_ins_take_every_argument_of_their_namesakes(name):
    ours, theirs = (
        [(each.name, each.default) for each in inspect.signature(function).parameters.values()]
        for function in (getattr(jc.lax, name), getattr(jax.lax, name))
    )
    assert ours == [*theirs, ("implementation", None), ("tuning", None)]


@pytest.mark.parametrize(
    ("shapes", "dtype", "options", "reason"),
    [
        ([(2, 3, 5), (4, 3, 2)], "int32", {}, "int32"),
        ([(2, 3, 5), (4, 3, 2)], "complex64", {}, "complex64"),
        ([(2, 1, 3, 3, 3, 3), (1, 1, 2, 2, 2, 2)], "float32", {}, "1 to 3 spatial"),
        ([(2, 3, 5), (4, 3, 2)], "float32", {"batch_group_count": 2}, "batch groups"),
        ([(2, 3, 5), (4, 3, 2)], "float32", {"precision": "BF16_BF16_F32_X3"}, "precision"),
    ],
)
def test_what_cudnn_cannot_do_goes_to_xla(shapes, dtype, options, reason):
    x, w = (normal(n, shape, dtype, scale=3) for n, shape in enumerate(shapes))
    arguments = (x, w, (1,) * (x.ndim - 2), "VALID")
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.lax.conv_general_dilated(*arguments, **options)
        for tuning in (None, jc.Tuning(algorithm="forward:eng1")):
            with warnings.catch_warnings(action="ignore"):
                actual = jc.lax.conv_general_dilated(*arguments, tuning=tuning, **options)
            np.testing.assert_array_equal(actual, expected)
    with pytest.raises(jc.UnsupportedError, match=reason):
        jc.lax.conv_general_dilated(*arguments, implementation="cudnn", **options)


@pytest.mark.parametrize("implementation", ["xla", "default"], indirect=True)
def test_an_algorithm_is_dropped_with_a_warning_where_cudnn_cannot_run(implementation):
    x, w = normal(0, (2, 3, 5)), normal(1, (4, 3, 2))
    arguments, tuning = (x, w, (1,), "VALID"), jc.Tuning(algorithm="forward:eng1")
    with pytest.warns(RuntimeWarning, match="algorithm='forward:eng1'.*batch groups"):
        y = jc.lax.conv_general_dilated(*arguments, batch_group_count=2, tuning=tuning)
    assert_close(y, jax.lax.conv_general_dilated(*arguments, batch_group_count=2))


@pytest.mark.parametrize("flavour", ["linen", "nnx"])
def test_flax_conv_takes_the_drop_in(implementation, flavour):
    flax = pytest.importorskip(f"flax.{flavour}")

    def drop_in(*arguments, **options):
        return jc.lax.conv_general_dilated(*arguments, implementation=implementation, **options)

    def run(function):
        options = {"strides": 2, "precision": "highest", "conv_general_dilated": function}
        if flavour == "nnx":
            return flax.Conv(4, 8, (3, 3), rngs=flax.Rngs(0), **options)(X)
        return flax.Conv(8, (3, 3), **options).init_with_output(jax.random.key(0), X)[0]

    assert_close(run(drop_in), run(jax.lax.conv_general_dilated))
