import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn as jc
from jax_cudnn._tiled.passes import Pass
from tests.accelerate.support import kernels_of
from tests.checks import assert_close


def draw(seed, *shape, dtype="float32"):
    parts = np.random.default_rng(seed).standard_normal((2, *shape))
    return (parts[0] + 1j * parts[1] if dtype == "complex64" else parts[0]).astype(jnp.dtype(dtype))


def gates(seed, *shape, dtype="float32"):
    return (1 / (1 + np.exp(-1 - draw(seed, *shape)))).astype(jnp.dtype(dtype))


def flags(seed, *shape):
    return np.random.default_rng(seed).random(shape) < 0.2


def compose(earlier, later):
    return later[0] * earlier[0], later[0] * earlier[1] + later[1]


def running_total(x, scale=2.0):
    totals = jc.lax.associative_scan(jnp.add, scale * x, implementation="fused")
    return jnp.square(totals).sum()


def launches(f, *args):
    return [each for each in kernels_of(f, *args) if isinstance(each.params["kernel"], Pass)]


def with_gradients(f):
    """Gives the results, and the gradients of all inexact operands for fixed cotangents."""

    def evaluate(*args):
        def inexact(*args):
            leaves = jax.tree.leaves(results := f(*args))
            return [a for a in leaves if jnp.issubdtype(a.dtype, jnp.inexact)], results

        leaves, pullback, results = jax.vjp(inexact, *args, has_aux=True)
        given = [draw(n, *a.shape, dtype=a.dtype.name) for n, a in enumerate(leaves)]
        return results, [a for a in jax.tree.leaves(pullback(given)) if a.dtype != jax.float0]

    return jax.jit(evaluate)


def assert_same(actual, expected, tolerance=2e-5):
    def parts(a):
        return (np.real(a), np.imag(a)) if jnp.iscomplexobj(a) else a

    assert jax.tree.map(jnp.result_type, actual) == jax.tree.map(jnp.result_type, expected)
    assert_close(jax.tree.map(parts, actual), jax.tree.map(parts, expected), tolerance)


def on_cpu(f, *args):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(f(*args))


def check(f, *args, ours=None, tolerance=2e-5):
    """Checks that `f` takes the tiled kernels, and keeps its values and gradients."""
    ours = ours or jc.accelerate(f)
    with jax.default_matmul_precision("highest"):
        found = launches(ours, *args)
        assert found, jc.explain(f, *args)
        actual = with_gradients(ours)(*args)
        assert_same(actual, on_cpu(with_gradients(lambda *args: f(*args)), *args), tolerance)
    return found
