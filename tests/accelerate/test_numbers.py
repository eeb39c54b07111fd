"""The promise on numbers, for loops that are no RNNs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn as jc
from benchmarks.cells import CELLS
from stress import numerical
from stress.numerical_programs import FAMILIES
from tests.accelerate.support import equations_of, kernels_of
from tests.scan.bodies import both


@pytest.mark.parametrize("number", range(2 * len(FAMILIES)), ids=numerical.kind_of)
def test_a_sample_of_the_numerical_programs(number, tolerance):
    assert not numerical.misses(numerical.program_of(number))


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def is_exact(f, *args):
    (launch,) = kernels_of(f, *args)
    return launch.params["kernel"].problem.layer.has_exact_matmuls


def loop_of(step):
    return jc.accelerate(lambda r, xs: jax.lax.scan(lambda h, x: both(step(h, r, x)), xs[0], xs))


@pytest.mark.parametrize(
    "step",
    [
        lambda h, r, x: jnp.tanh(h @ r + x),
        lambda h, r, x: 0.9 * h + jnp.sin(h @ r * x),
        lambda h, r, x: h + jax.nn.sigmoid(h @ r) * (jnp.tanh(h * x) - h),
        lambda h, r, x: jnp.where(x > 0, h, jnp.tanh(h @ r).clip(-0.5, 0.5)),
        lambda h, r, x: jnp.tanh((h * (1 - x[:, :1])) @ r),
        lambda h, r, x: jnp.tanh(jax.nn.standardize(h @ r) + x),
    ],
)
def test_a_bounded_operand_and_a_squashed_product_are_quick(step, as_on_a_gpu):
    assert not is_exact(loop_of(step), floats(32, 32), floats(9, 16, 32))


@pytest.mark.parametrize(
    "step",
    [
        lambda h, r, x: h @ r + x,
        lambda h, r, x: jax.nn.relu(h @ r + x),
        lambda h, r, x: jnp.tanh(h) @ r,
        lambda h, r, x: x + jnp.tanh(h @ r),
        lambda h, r, x: 1.1 * h + jnp.tanh(h @ r),
        lambda h, r, x: jnp.tanh((h * x) @ r),
        lambda h, r, x: jax.nn.softmax(jnp.log(h @ r) + x),
        lambda h, r, x: jax.nn.sigmoid(jnp.log(h @ r) + x),
        lambda h, r, x: jnp.tanh(x / (h @ r)),
        lambda h, r, x: jnp.clip(h @ r * x / (h @ r * x).sum(-1, keepdims=True), 1e-30, 1),
        lambda h, r, x: jnp.clip(h @ r + x, -1e9, 1e9),
        lambda h, r, x: jax.nn.sigmoid(jnp.log(jnp.tanh(h @ r)) + x),
        lambda h, r, x: jax.nn.sigmoid(h @ r + jnp.log(h)),
        lambda h, r, x: 1e9 * jnp.tanh(h @ r),
        lambda h, r, x: 1e-9 * jnp.tanh(h @ r),
        lambda h, r, x: jnp.where(h @ r > 0, jnp.tanh(h), 0),
        lambda h, r, x: jnp.tanh(jnp.dot(h, r, precision="highest")),
    ],
)
def test_any_other_cell_is_exact(step, as_on_a_gpu):
    assert is_exact(loop_of(step), floats(32, 32), floats(9, 16, 32))


@pytest.mark.parametrize("name", [name for name in CELLS if name != "min-gru"])
def test_the_benchmark_s_cells(name, as_on_a_gpu):
    cell = CELLS[name]
    p = {key: floats(*shape) for key, shape in cell.shapes().items()}
    found = is_exact(lambda *a: cell.run(jc.lax.scan, *a), p, floats(9, 16, cell.hidden))
    assert found == (name in ("slstm", "spiking", "leaky"))


def test_one_sequence_keeps_all_digits_unless_vmap_adds_more(as_on_a_gpu):
    f, r = loop_of(lambda h, r, x: jnp.tanh(h @ r + x @ r)), floats(32, 32)

    def digits(f, *args):
        products = (e for e in equations_of(f, *args) if e.primitive.name == "dot_general")
        (hoisted,) = {e.params["precision"] for e in products}
        return is_exact(f, *args), hoisted == (jax.lax.Precision.HIGHEST,) * 2

    assert digits(f, r, floats(9, 32)) == (True, True)
    assert digits(jax.vmap(f, (None, 0)), r, floats(16, 9, 32)) == (False, False)
    assert digits(jax.vmap(f), floats(16, 32, 32), floats(16, 9, 32)) == (True, True)


def test_exact_products_yield_to_tensor_cores_at_a_large_batch(as_on_a_gpu):
    f = loop_of(lambda h, r, x: h @ r + x)
    found = [jc.explain(f, floats(512, 512), floats(64, n, 512))[0] for n in (16, 8192)]
    assert [entry.implementation for entry in found] == ["fused", "rescheduled"]


def test_an_exact_cancellation_keeps_its_order(tolerance):
    def f(xs, offset, r):
        def step(h, x):
            return both((x + offset) + (h @ r + 0.001 * r[0]))

        return jax.lax.scan(step, jnp.zeros_like(xs[0]), xs)[1]

    xs = np.float32(1e6 + np.arange(9 * 2 * 8).reshape(9, 2, 8) % 5)
    args = xs, np.full(8, -1e6, np.float32), np.full((8, 8), 0.05, np.float32)
    np.testing.assert_allclose(jax.jit(jc.accelerate(f))(*args), jax.jit(f)(*args), rtol=1e-5)
