"""SiLU, and packed sequences against each of them convolved alone."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn as jc
from tests.checks import assert_close, normal, with_gradients

STARTS = [[0, 1, 7], [4, 5, 12], []]
STEPS = 13
RESETS = np.array([np.isin(np.arange(STEPS), starts) for starts in STARTS])
causal = functools.partial(jc.conv, padding="CAUSAL")


def one_by_one(x, w, bias, stride, **options):
    def row(x, starts):
        pairs = itertools.pairwise(sorted({0, *starts, STEPS}))
        return jnp.concatenate([causal(x[a:b], w, bias, **options) for a, b in pairs])[::stride]

    return jnp.stack(list(map(row, x, STARTS)))


@pytest.mark.parametrize(
    ("groups", "outputs", "window", "stride", "dilation", "activation"),
    [
        (6, 6, 4, 1, 1, "silu"),
        (6, 12, 3, 2, 2, None),
        (1, 5, 3, 1, 3, "relu"),
        (2, 4, 2, 3, 1, "silu"),
        (6, 6, 9, 1, 2, None),
    ],
)
def test_values_and_gradients(groups, outputs, window, stride, dilation, activation):
    shapes = (3, STEPS, 6), (window, 6 // groups, outputs), (outputs,)
    operands = list(itertools.starmap(normal, enumerate(shapes)))
    options = {"groups": groups, "stride": stride, "dilation": dilation, "activation": activation}
    with jax.default_matmul_precision("highest"):
        actual = with_gradients(functools.partial(causal, resets=RESETS, **options))(*operands)
        assert_close(actual, with_gradients(functools.partial(one_by_one, **options))(*operands))


@pytest.mark.parametrize("groups", [1, 6])
def test_no_nan_crosses_a_reset(groups):
    x, w = normal(0, (3, STEPS, 6), "bfloat16"), normal(1, (4, 6 // groups, 6), "bfloat16")
    x[0, 6] = np.nan
    y = causal(x, w, groups=groups, resets=RESETS)
    assert y.dtype == x.dtype
    assert np.argwhere(np.isnan(np.float32(y)).any(-1)).tolist() == [[0, 6]]


def test_silu_follows_the_bias_and_the_residual(implementation):
    x, w, bias, residual = itertools.starmap(
        normal, enumerate([(2, 9, 8), (3, 8, 8), (8,), (2, 9, 8)])
    )
    run = functools.partial(jc.conv, precision="highest", implementation=implementation)
    plain = jax.lax.conv_general_dilated(
        x, w, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"), precision="highest"
    )
    actual = run(x, w, bias, residual=residual, activation="silu")
    assert_close(actual, jax.nn.silu(plain + bias + residual))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"padding": "SAME"}, ValueError, "needs padding='CAUSAL'"),
        ({"resets": RESETS[0]}, ValueError, "resets must"),
        ({"implementation": "fused"}, jc.UnsupportedError, "the fused kernels are depthwise"),
        ({"implementation": "cudnn"}, jc.UnsupportedError, "cuDNN takes no resets"),
    ],
)
def test_a_call_that_cannot_reset_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        causal(jnp.ones((3, STEPS, 6)), jnp.ones((4, 6, 6)), **{"resets": RESETS} | options)
