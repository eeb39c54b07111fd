"""Cells that are affine in their one state, which the kernels cut into chunks of time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn as jc
from jax_cudnn._recurrence.affine import is_affine
from jax_cudnn._scan.pipeline import compile_loop
from tests.checks import (
    assert_close,
    assert_identical,
    normal,
    on_cpu_in_float64,
    reference,
    with_gradients,
)
from tests.scan.bodies import CELLS, Loop, both, clip_gradient, fused

PLANE = [3, 21]


def gated_with_resets(p, h, inputs):
    x, gate, done = inputs
    h = jnp.where(done > 2, p["a"], h)
    return both(h + jax.nn.sigmoid(gate - 5) * (x - h))


def rotating(p, state, inputs):
    (u, v), (x, _, _) = state, inputs
    cos, sin = 0.99 * jnp.cos(p["a"]), 0.99 * jnp.sin(p["a"])
    return (cos * u - sin * v + x, sin * u + cos * v), v


def damped(p, h, inputs):
    x, gate, scale = inputs
    return both((0.99 * jnp.cos(p["a"]) * h + x * scale) / (1 + gate**2 / 100))


def loop_of(body, states=None):
    state = (PLANE,) * states if states else PLANE
    return Loop(body, state, (PLANE, PLANE, [3, 1]), {"a": [21]})


AFFINE = {"gated": loop_of(gated_with_resets), "damped": loop_of(damped)}


def cell_of(loop):
    program = jax.make_jaxpr(functools.partial(loop.run, jax.lax.scan))(*loop.operands())
    (recurrence,) = compile_loop(program.eqns[-1]).recurrences.values()
    return recurrence.cell


@pytest.mark.parametrize("loop", [*AFFINE.values(), CELLS["min-gru"]])
def test_affine_cells_are_found(loop):
    assert is_affine(cell_of(loop))


def test_several_states_keep_their_order():
    assert not is_affine(cell_of(loop_of(rotating, 2)))


@pytest.mark.parametrize(
    "term",
    [
        lambda h, x: h * h,
        lambda h, x: x / h,
        lambda h, x: jnp.where(h > 0, h, x),
        lambda h, x: jax.nn.relu(h),
        lambda h, x: jax.lax.stop_gradient(h),
        lambda h, x: clip_gradient(h),
        lambda h, x: h.astype(jnp.bfloat16).astype(h.dtype),
        lambda h, x: h.mean(-1, keepdims=True),
    ],
)
def test_others_are_not(term):
    assert not is_affine(cell_of(Loop(lambda p, h, x: both(h + term(h, x)), PLANE, PLANE)))


@pytest.mark.parametrize(
    ("inputs", "in_kernel"),
    [(lambda a, b, c: (jnp.sin(a), b), True), (lambda a, b, c: (jnp.sin(a), b * c), False)],
)
def test_the_kernel_takes_pointwise_work_unless_it_would_read_more(inputs, in_kernel, tolerance):
    def body(p, h, x):
        slope, offset = inputs(*x)
        return both(slope * h + offset)

    loop = Loop(body, PLANE, (PLANE,) * 3)
    assert ("sin" in str(cell_of(loop).program)) == in_kernel
    loop.check(2e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "tiling", "steps", "dtype"),
    [
        ("gated", "chunks_8", 1301, "float32"),
        ("gated", "chunks_16", 1, "float32"),
        ("gated", "chunks_32", 256, "bfloat16"),
        ("gated", "pointwise", 131, "float32"),
        ("damped", "chunks_16", 777, "float32"),
        ("damped", "chunks_32", 300, "float32"),
    ],
)
def test_values_and_gradients(name, tiling, steps, dtype):
    loop, reverse = AFFINE[name], steps % 3 == 0
    scan = functools.partial(fused, tuning=jc.Tuning(algorithm=tiling))
    operands, run = loop.operands(dtype, steps), functools.partial(loop.run, reverse=reverse)
    expected = reference(functools.partial(run, jax.lax.scan), *operands)
    step = with_gradients(functools.partial(run, scan))
    assert_close(step(*operands), expected, 2e-5 if dtype == "float32" else 3e-2)
    assert_identical(step(*operands), step(*operands))


@pytest.mark.gpu
def test_a_reset_stops_a_nan_and_an_infinity():
    loop = AFFINE["gated"]
    p, h, (x, gate, done) = loop.operands(steps=1301)
    x[100, 0, 0], x[700, 1, 9], h[2, 20] = np.nan, np.inf, np.nan
    ours, plain = (
        with_gradients(functools.partial(loop.run, scan))(p, h, (x, gate, done))
        for scan in (fused, jax.lax.scan)
    )
    assert_identical(*(jax.tree.map(np.isfinite, each) for each in (ours, plain)))
    finite = functools.partial(np.nan_to_num, posinf=0, neginf=0)
    assert_close(*(jax.tree.map(finite, each) for each in (ours, plain)), 2e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(("rate", "mean", "noise"), [(1e-4, 300, 30), (1e-3, 1e6, 1)])
def test_a_long_memory_of_a_large_mean_keeps_its_digits(rate, mean, noise):
    def average(scan, xs):
        return (
            scan(lambda h, x: both(h + rate * (x - h)), jnp.full(4, mean, xs.dtype), xs)[1] - mean
        )

    xs = mean + normal(0, (40_000, 4), scale=noise)
    ours, plain = (average(scan, xs) for scan in (fused, jax.lax.scan))
    with on_cpu_in_float64():
        exact = np.asarray(average(jax.lax.scan, np.float64(xs)))
    assert abs(np.asarray(ours) - exact).max() <= 4 * abs(np.asarray(plain) - exact).max()
