import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn as jc
from jax_cudnn._jax import jaxprs
from tests.checks import assert_close, normal, with_gradients

BATCH, STEPS, INPUTS, UNITS = 3, 9, 4, 8
X = normal(0, (BATCH, STEPS, INPUTS))
XS = X.swapaxes(0, 1)
LENGTHS = np.array([9, 4, 1], np.int32)
DONE = np.random.default_rng(1).random((STEPS, BATCH)) < 0.3


def is_upgraded(*flags):
    return any(jax.config.values.get(f"jax_{flag}3") for flag in flags)


def drawn_like(tree):
    """Random parameters, so that no bias is zero. It takes their types too."""
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten(normal(n, a.shape, a.dtype, 0.3) for n, a in enumerate(leaves))


def equations_of(f, *args):
    for each in jax.make_jaxpr(f)(*args).eqns:
        yield each
        yield from jaxprs.inner_equations(each)


def kernels_of(f, *args):
    """Each launch's equation."""
    return [each for each in equations_of(f, *args) if each.primitive.name == "jax_cudnn"]


def lowered(f, *args):
    return jax.jit(lambda *args: f(*args)).lower(*args).as_text()


def check(f, *args, tolerance, launches=1, accelerate=jc.accelerate):
    """Checks that `f` is fused, and keeps its types, values and gradients."""
    ours = accelerate(f)
    assert len(kernels_of(ours, *args)) == launches
    actual = with_gradients(ours)(*args)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = with_gradients(lambda *args: f(*args))(*args)
    assert jax.tree.map(jnp.result_type, actual) == jax.tree.map(jnp.result_type, expected)
    assert_close(actual, expected, tolerance)
