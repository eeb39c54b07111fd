"""`jc.lax.scan` as a drop-in, and `jc.explain`."""

import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from jax.interpreters import mlir

import jax_cudnn as jc
from tests import stand_in
from tests.checks import assert_close, assert_identical, normal
from tests.scan.bodies import CELLS, both, fused

R, H, XS = normal(0, (8, 8), scale=0.3), normal(1, (3, 8)), normal(2, (9, 3, 8))


@pytest.fixture(autouse=True)
def _on_the_stand_in():
    with stand_in.installed():
        yield


def step(h, x):
    return both(jnp.tanh(h @ R + x))


@pytest.mark.parametrize("reverse", [False, True])
def test_counters_keys_and_flags_in_the_carry(reverse):
    def body(carry, x):
        key, now = jax.random.split(carry["key"])
        h = step(carry["h"], x + jax.random.normal(now, x.shape) / (1 + carry["count"]))[0]
        is_on = jnp.where(carry["on"], h, -h) + 0.1 * (carry["on"] @ R) > 0
        new = {
            "h": h,
            "key": key,
            "count": carry["count"] + 2,
            "on": is_on,
            "fixed": carry["fixed"],
        }
        return new, (h * carry["fixed"], carry["count"], is_on, 1.0)

    def run(scan):
        init = {"h": H, "key": jax.random.key(0), "count": 0, "on": H > 0, "fixed": 2.0}
        carry, ys = scan(body, init, XS, reverse=reverse)
        return carry | {"key": jax.random.key_data(carry["key"])}, ys

    ours, plain = run(fused), run(jax.lax.scan)
    assert jax.tree.map(jax.typeof, ours) == jax.tree.map(jax.typeof, plain)
    assert_close(ours, plain, 1e-5)


@pytest.mark.parametrize(("steps", "batch", "units"), [(0, 3, 8), (9, 0, 8), (9, 3, 0)])
def test_empty_axes(steps, batch, units):
    def run(scan):
        body = lambda h, x: both(h @ R[:units, :units] + x)  # noqa: E731
        return scan(body, H[:batch, :units], XS[:steps, :batch, :units])

    assert_identical(run(fused), run(jax.lax.scan))


def test_a_loop_that_is_called_again_compiles_nothing(caplog):
    def gradient(r):
        body = lambda h, x: both(jax.nn.softplus(h @ r + x))  # noqa: E731
        return fused(body, H, XS)[1].sum()

    jax.grad(gradient)(R), gradient(R)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        jax.grad(gradient)(R), gradient(R)
    assert not [each for each in caplog.messages if "Compiling" in each]


def test_a_primitive_that_vmap_can_t_map():
    double = Primitive("double")
    double.def_abstract_eval(lambda x: x)
    mlir.register_lowering(double, mlir.lower_fun(lambda x: 2 * x, multiple_results=False))
    assert_close(fused(lambda h, x: step(h, double.bind(x)), H, XS), fused(step, H, 2 * XS))


def test_jax_s_own_errors_come_through():
    with pytest.raises(TypeError, match="carry input and carry output must have equal types"):
        fused(lambda h, x: (h[0], x), H, XS)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"implementation": "cudnn"}, jc.UnsupportedError, "only its own cells"),
        ({"implementation": "fast"}, ValueError, "implementation"),
        ({"tuning": jc.Tuning(algorithm="standard")}, jc.UnsupportedError, "only with"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        jc.lax.scan(step, H, XS, **options)


def test_a_huge_body_is_declined():
    def body(h, x):
        return both(functools.reduce(lambda h, _: jax.lax.sin(h), range(2100), h))

    with pytest.raises(jc.UnsupportedError, match="more than 2,000 operations"):
        fused(body, H, XS)


@pytest.mark.parametrize("implementation", ["default", "xla"], indirect=True)
def test_explain(implementation):
    def model(xs, name):
        _, xs = jax.jit(lambda xs: jc.lax.scan(step, H, xs))(xs)
        _, xs = jax.lax.scan(step, H, xs)
        _, xs = jc.lax.scan(lambda h, x: (jnp.fft.irfft(jnp.fft.rfft(h + x)), x), H, xs)
        _, xs = jc.lax.scan(step, H, xs, implementation=name)
        jc.rnn(jc.init_weights(jax.random.key(0), "rnn", 8, 8), xs, implementation=name)
        return jc.lax.scan(step, H, xs[:2])

    entries, first = jc.explain(model, XS, name="xla"), model.__code__.co_firstlineno
    assert [each.implementation for each in entries] == ["fused"] * 2 + ["xla"] * 4
    assert [each.source for each in entries] == [f"{__file__}:{first + n}" for n in range(1, 7)]
    assert entries[0].reason == "" and f"fft at {__file__}:{first + 3}" in entries[2].reason
    assert "fewer than 8 steps" in str(entries).splitlines()[6]


def test_the_default_leaves_an_accumulation_of_gradients_alone():
    def accumulate(xs):
        gradient = jax.grad(lambda r, x: jnp.tanh(x @ r).sum())
        return jc.lax.scan(lambda total, x: (total + gradient(R, x), None), np.zeros_like(R), xs)

    assert "running sum" in jc.explain(accumulate, XS)[0].reason


def test_training_keeps_no_state_that_is_its_own_sum(transformed_tolerance):
    loop = CELLS["spiking"]
    p, state, xs = loop.operands()
    _, pullback = jax.vjp(lambda r: loop.run(fused, p | {"r": r}, state, xs), p["r"])
    per_step = [each for each in jax.tree.leaves(pullback) if np.size(each) >= xs.size]
    made = [each for each in per_step if not np.array_equal(each, xs)]
    assert len(made) == 2  # the potentials, and the spikes for the matrix's gradient


def test_a_second_derivative_follows_the_forward_rule(transformed_tolerance):
    squash = jax.custom_vjp(lambda v: jnp.tanh(v))
    squash.defvjp(lambda v: (jnp.tanh(v), v), lambda v, dv: (dv / (1 + v * v),))

    def penalty(scan, h):
        loss = lambda h: (scan(lambda h, x: both(squash(h @ R + x)), h, XS[:3])[1] ** 2).sum()  # noqa: E731
        return (jax.grad(loss)(h) ** 2).sum()

    ours, plain = (
        jax.jit(jax.grad(penalty, 1), static_argnums=0)(s, H) for s in (fused, jax.lax.scan)
    )
    assert_close(ours, plain, transformed_tolerance)


def test_residual_layers_before_the_cell_are_not_multiplied_out():
    def step(h, x):
        for _ in range(7):
            x = x + x @ R
        return both(jnp.tanh(x + h @ R))

    with stand_in.installed():
        assert str(jax.make_jaxpr(lambda: fused(step, H, XS))()).count("dot_general") <= 14


def test_debug_nans_finds_one(transformed_tolerance):
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        fused(lambda h, x: both(jnp.sqrt(h @ R + x)), H, XS)
