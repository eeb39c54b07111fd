"""`jc.compare`."""

import math
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn as jc
from jax_cudnn._accelerate import compare, staged
from jax_cudnn._accelerate.rules import scans
from tests import stand_in
from tests.accelerate.support import INPUTS, UNITS, X, kernels_of
from tests.accelerate.test_walking import XS, R, layer


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setattr(compare, "_MOST_ROUNDS", 4)


def loss(r, xs):
    return (layer(r, xs) ** 2).mean()


def differing(ours, plain):
    """A function that gives other results on each side."""
    return lambda *args: (ours if compare.switch.value else plain)(*args)


def test_it_measures_both_sides(tolerance):
    r, xs = jnp.array(R), jnp.array(XS)
    found = jc.compare(jax.jit(loss, donate_argnums=(0, 1)), r, xs)
    for cost in found.plain, found.accelerated:
        assert 0 < cost.step_seconds < cost.compile_seconds and cost.scratch_bytes > 0
    assert found.value_difference < tolerance and 0 < found.gradient_difference < tolerance
    assert not r.is_deleted() and not xs.is_deleted()
    header, plain, ours, summary = str(found).splitlines()
    assert header.split() == ["step", "scratch", "compiling"]
    assert plain.split()[:3] == ["plain", f"{1e3 * found.plain.step_seconds:.3f}", "ms"]
    assert ours.startswith("accelerated") and f"{found.gradient_difference:.1e}" in summary


def test_without_a_gpu_nothing_runs(monkeypatch):
    monkeypatch.setattr("jax_cudnn._dispatch._can_use_gpu", lambda: False)
    found = jc.compare(pytest.fail, R)
    assert found == compare.Comparison() and "nothing to compare" in str(found)
    with pytest.raises(TypeError, match="takes a function"):
        jc.compare(R)


@pytest.mark.parametrize("around", [lambda f: f, jax.jit])
def test_the_plain_side_of_an_accelerated_function_is_plain(around, as_on_a_gpu):
    f = around(jc.accelerate(loss))
    f(R, XS)
    with mock.patch.object(staged, "run", wraps=staged.run) as run:
        sides = []
        run.side_effect = lambda _: sides.append(compare.switch.value) or mock.DEFAULT
        assert jc.compare(f, R, XS).gradient_difference > 0
    assert set(sides) == {True} and len(kernels_of(f, R, XS)) == 1


def test_any_arguments_and_results(as_on_a_gpu):
    def f(model, xs, activation, *, name, f):
        ys = layer(model["r"], f * xs[: model["steps"]], activation) * model["count"]
        return {name: ys, "rest": (ys > 0, jax.random.key(0), ys[:0], 0 * ys, 1j * ys, "text")}

    model = {"r": R, "count": jnp.array(2), "steps": 8, "unused": np.ones(2), "none": R[:0]}
    found = jc.compare(f, model, XS, jnp.sin, name="y", f=0.5)
    assert stand_in.calls and max(found.value_difference, found.gradient_difference) < 1e-4


@pytest.mark.parametrize(
    ("args", "options"), [((R,), {"grad": False}), ((jnp.arange(2),), {}), ((), {})]
)
def test_without_gradients(args, options, as_on_a_gpu):
    found = jc.compare(lambda *_: layer(R, XS), *args, **options)
    assert found.value_difference < 1e-4 and found.gradient_difference is None
    assert "gradients" not in str(found)


NAN, INF = math.nan, math.inf


@pytest.mark.parametrize(
    ("ours", "plain", "difference"),
    [
        ([[4, 1]], [[4, 2]], 0.25),
        ([[1000], [1e-6]], [[1000], [2e-6]], 0.5),
        ([[NAN, INF, -INF, 1]], [[NAN, INF, -INF, 2]], 0.5),
        ([[0, 0], []], [[0, 0], []], 0),
        ([[1e-9]], [[0]], 1),
        ([[NAN, 1]], [[1, 1]], INF),
        ([[1, 1]], [[INF, 1]], INF),
        ([[INF]], [[-INF]], INF),
        ([[NAN]], [[INF]], INF),
    ],
)
def test_differences(ours, plain, difference, as_on_a_gpu):
    sides = (lambda side=side: list(map(jnp.bfloat16, side)) for side in (ours, plain))
    assert jc.compare(differing(*sides)).value_difference == pytest.approx(difference, 1e-2)


def test_which_results_have_gradients(as_on_a_gpu):
    def gradient_difference(f, *args):
        sides = (lambda *a, scale=scale: f(*a, scale) for scale in (1, 2))
        return jc.compare(differing(*sides), *args).gradient_difference

    assert gradient_difference(lambda x, scale: (x.sum(), scale * x), R) == 0
    assert gradient_difference(lambda x, scale: scale * x, 3.0) == 0.5
    assert gradient_difference(lambda x, scale: scale * jax.nn.softmax(x), R) == 0.5
    assert gradient_difference(lambda x, scale: x[0] + 1e-7 * scale * x[1], [R, R]) < 2e-3


def test_a_slow_step_is_not_run_often(as_on_a_gpu, monkeypatch):
    runs = []

    def f(x):
        jax.debug.callback(lambda: runs.append(time.sleep(0.05)))
        return x

    monkeypatch.setattr(compare, "_MOST_SECONDS", 0.01)
    found = jc.compare(f, R)
    assert len(runs) == 4 and min(found.plain.step_seconds, found.accelerated.step_seconds) >= 0.05


def test_the_persistent_cache_is_passed_over(as_on_a_gpu):
    def f():
        assert not jax.config.jax_enable_compilation_cache
        return jnp.zeros(())

    assert jc.compare(f).plain and jax.config.jax_enable_compilation_cache


def test_objects_and_references_stay_as_they_were(as_on_a_gpu):
    def f(r, count, log):
        count[...] += 1
        log.append(r)
        return loss(r, XS) * count[...] * len(log)

    count, log = jax.new_ref(0), type("Log", (list,), {})()
    assert jc.compare(f, R, count, log).value_difference < 1e-4
    assert count[...] == 0 and not log


@pytest.mark.parametrize("how", ["argument", "function", "closure"])
def test_nnx_modules_keep_their_state(how, as_on_a_gpu):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.RNN(nnx.GRUCell(INPUTS, UNITS, rngs=rngs)),
        nnx.Linear(UNITS, UNITS, rngs=rngs),
        nnx.BatchNorm(UNITS, rngs=rngs),
        nnx.Dropout(0.5, rngs=rngs),
    )
    before = jax.tree.leaves(model)
    calls = {
        "argument": (lambda model, x: model(x), model, X),
        "function": (model, X),
        "closure": (lambda x: model(x), X),
    }
    with mock.patch.object(scans, "fused", wraps=scans.fused) as fused:
        found = jc.compare(*calls[how])
    assert fused.call_count == 1
    assert found.value_difference < 1e-4 and found.gradient_difference < 1e-2
    assert list(map(id, jax.tree.leaves(model))) == list(map(id, before))
    model(X)


def test_an_equinox_model(as_on_a_gpu):
    models = pytest.importorskip("tests.accelerate.test_equinox")
    found = jc.compare(lambda model, x: jax.vmap(model)(x).sum(), models.model_of("GRUCell"), X)
    assert 0 < found.gradient_difference < 1e-4


def test_bad_input(as_on_a_gpu):
    with pytest.raises(TypeError, match="no array"):
        jc.compare(lambda x: None, jnp.ones(3))
    with pytest.raises(TypeError, match="grad must be"):
        jc.compare(jnp.sin, jnp.ones(3), grad=(0, 1))
