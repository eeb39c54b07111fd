"""Inputs and comparisons for the tests of converters and layers."""

import jax
import numpy as np
import pytest

import jax_cudnn as jc

BATCH, TIME, INPUT, HIDDEN = 2, 5, 3, 4
X = np.random.default_rng(0).normal(size=(BATCH, TIME, INPUT)).astype(np.float32)


@pytest.fixture(autouse=True)
def exact_products():
    """On a GPU, float32 products would otherwise be TF32."""
    with jax.default_matmul_precision("highest"):
        yield


def randomized(tree, seed=0):
    """New values for every leaf: frameworks start biases at zero, which would hide mistakes."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda a: rng.uniform(-0.7, 0.7, a.shape).astype(a.dtype), tree)


def some_weights(cell="lstm", **options):
    shapes = jax.eval_shape(
        lambda: jc.init_weights(jax.random.key(0), cell, INPUT, HIDDEN, **options)
    )
    return randomized(shapes)


def assert_close(actual, expected):
    def compare(a, b):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5, strict=True)

    jax.tree.map(compare, actual, expected)


def assert_same(actual, expected):
    """The same structure, dtypes and values."""
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), actual, expected)
