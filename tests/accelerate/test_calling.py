"""`accelerate` as a wrapper: the same Python runs, on the same objects, with the same rules."""

import collections
import dataclasses
import functools
import gc
import itertools
import threading
import traceback
import types
import warnings
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn as jc
from tests import stand_in
from tests.accelerate.support import equations_of, is_upgraded, kernels_of
from tests.accelerate.test_walking import XS, R, layer
from tests.checks import assert_close, run_python

pytestmark = pytest.mark.usefixtures("as_on_a_gpu")

LOG, LAST = [], None


@pytest.fixture(params=[lambda f: f, jax.jit], ids=["eager", "jit"])
def around(request):
    return request.param


@dataclasses.dataclass
class Options:  # it has no hash
    scale: float


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    ys: jax.Array


class Model:
    def __init__(self):
        self.r, self.calls = jnp.array(R), 0

    @jc.accelerate
    def __call__(self, xs):
        """Encodes."""
        self.calls += 1
        return layer(self.r, xs)


def loss(r):
    return layer(r, XS).sum()


def test_what_is_no_array_passes_through(around):
    @jc.accelerate
    def f(xs, count, options, *, name, activation, is_last):
        for _ in range(count):
            xs = layer(R, options.scale * xs, activation)
        return {name: xs[-1] if is_last else xs, "rest": (options, count, None, np.arange(2))}

    def program(xs):
        options = Options(0.5)
        found = f(xs, 2, options, name="y", activation=jnp.sin, is_last=True)
        assert list(found) == ["y", "rest"]
        assert found["rest"][0] is options and found["rest"][1:3] == (2, None)
        assert isinstance(found["rest"][3], np.ndarray)
        return found["y"]

    expected = layer(R, 0.5 * layer(R, 0.5 * XS, jnp.sin), jnp.sin)[-1]
    assert_close(around(program)(XS), expected, 1e-4)


def test_arguments_are_the_caller_s_own(around):
    seconds, count = 1.7e9 + np.arange(8.0), jnp.array(3)

    @jc.accelerate
    def f(rate, seconds, count):
        return jnp.exp(-rate * np.diff(seconds)).sum() * int(count)

    slope = around(jax.grad(lambda rate: f(rate, seconds, count)))(0.5)
    assert slope == pytest.approx(-21 * np.exp(-0.5), 1e-5)


def test_keys_and_constant_results_are_arrays(around):
    def program(key):
        key, one = jc.accelerate(lambda key: (key, jnp.float32(1)))(key)
        assert isinstance(one, jax.Array)
        return key

    assert around(program)(jax.random.key(3)) == jax.random.key(3)


def test_a_method():
    model = Model()
    assert len(kernels_of(model, XS)) == 1
    assert (Model.__call__.__name__, Model.__call__.__doc__) == ("__call__", "Encodes.")
    assert_close(model(XS), layer(R, XS), 1e-4)
    assert model.calls == 2


def test_it_runs_exactly_when_the_plain_function_would(caplog):
    calls = itertools.count()
    ours = jc.accelerate(lambda r: loss(r) + next(calls))
    step = jax.jit(jax.value_and_grad(ours))
    assert_close([step(R)[0], ours(R), ours(R)], [loss(R) + n for n in range(3)], 1e-4)
    with jax.log_compiles():
        step(R)
    assert not caplog.messages and next(calls) == 3


def test_a_setting_that_changes_between_programs(around):
    settings = {}

    def f(r):
        return loss(settings["scale"] * r)

    for settings["scale"] in 1.0, 0.5, 1.0:
        assert_close(around(jax.grad(jc.accelerate(f)))(R), jax.grad(f)(R), 1e-4)


def test_closed_over_tracers(around):
    model = Model()

    def total(r):
        model.r = r
        total, model.r = model(XS).sum(), None
        return total

    with jax.checking_leaks():
        found = around(jax.grad(total))(R)
    assert_close(found, jax.grad(loss)(R), 1e-4)


def test_no_argument_outlives_a_trace():
    rectify, arguments = jax.jit(lambda x: jax.nn.relu(x)), []

    def f(r, options):
        arguments.extend(map(weakref.ref, (r, options)))
        return rectify(loss(r))

    jax.make_jaxpr(jax.grad(lambda r: jc.accelerate(f)(r, Options(1))))(R)
    gc.collect()
    assert [reference() for reference in arguments] == [None, None]


def test_arrays_that_are_stored_come_out(around):
    Pair = collections.namedtuple("Pair", "first second")

    def program(xs, wrap):
        model, closed_over, kept = types.SimpleNamespace(), [], None
        table = collections.OrderedDict(gone=xs, inner={"queue": collections.deque(maxlen=1)})

        def f(xs, table, model):
            nonlocal kept
            ys = layer(R, xs)
            del table["gone"]
            table["inner"]["queue"].extend([xs, ys])
            model.pair, model.record = Pair(ys[0], (ys[1], 5)), Record(ys[2])
            kept = ys[3]
            closed_over.append(ys[4]), LOG.append(ys[5])
            return table, Record(ys[6]), jax.vjp(jnp.sin, ys[7])[1], functools.partial(jnp.add, ys)

        same, record, pullback, add = wrap(f)(xs, table, model)
        assert same is table and list(table) == ["inner"]
        stored = *table["inner"]["queue"], model.pair.second, model.record.ys, kept, closed_over
        return stored, LOG.pop(), record.ys, pullback(xs[0]), add(1)

    ours = functools.partial(program, wrap=jc.accelerate)
    with jax.checking_leaks():
        found = around(ours)(XS)
    assert len(kernels_of(ours, XS)) == 1
    assert_close(found, program(XS, lambda f: f), 1e-4)


def test_a_global_may_be_assigned(around):
    def store(r):
        global LAST
        LAST = loss(r)

    assert_close(around(lambda r: jc.accelerate(store)(r) or LAST)(R), loss(R), 1e-4)


def test_a_stored_array_has_its_gradient(around):
    def total(r):
        penalties = []
        jc.accelerate(lambda found: found.append(loss(r)))(penalties)
        return sum(penalties)

    assert_close(around(jax.grad(total))(R), jax.grad(loss)(R), 1e-4)


def test_an_array_that_can_t_be_handed_back_is_an_error():
    def keys(key):
        while True:
            key, own = jax.random.split(key)
            yield own

    with pytest.raises(jc.UnsupportedError, match="such as a generator"):
        jax.jit(lambda key: jc.accelerate(next)(keys(key)))(jax.random.key(0))


@pytest.mark.parametrize("transform", [lambda f: f, jax.value_and_grad])
def test_eager_code_may_read_its_values(transform):
    def history(wrap):
        random, notes = np.random.default_rng(0), []

        def f(r):
            ys = layer(r, XS * random.random())
            notes.append(np.arange(32.0)[ys[-1].argmax()])
            return (ys[ys > 0] if ys.sum() > 0 else ys[ys < 0]).sum()

        return transform(wrap(f))(R), notes, random.random()

    jax.clear_caches()
    found = history(jc.accelerate)
    assert stand_in.calls
    assert_close(found, history(lambda f: f), 1e-4)


def _with_slope(slope, is_reverse_only):
    """The identity. Its rule calls `slope`."""
    if is_reverse_only:
        function = jax.custom_vjp(lambda x: x)
        function.defvjp(lambda x: (x, slope()), lambda kept, dy: (kept * dy,))
    else:
        function = jax.custom_jvp(lambda x: x)
        function.defjvps(lambda dx, *_: slope() * dx)
    return function


@pytest.mark.parametrize("is_in_loop", [False, True])
@pytest.mark.parametrize("is_reverse_only", [False, True])
def test_a_rule_reads_what_it_would_at_its_call(is_reverse_only, is_in_loop, around):
    settings = {}
    scaled = _with_slope(lambda: settings["slope"], is_reverse_only)

    def f(r):
        for settings["slope"] in 0.5, 0.75:
            r = layer(r, XS, lambda s: scaled(jnp.tanh(s)))[:8, 0] if is_in_loop else scaled(r)
        return loss(r)

    # Under its upgrade flags JAX keeps no trace of a rule, so the function is left as it is.
    if any(jax.config.values.get(f"jax_custom_{mode}3") for mode in ("jvp", "vjp")):
        warnings.filterwarnings("ignore", ".*reads a value that changes")
    assert_close(*(around(jax.grad(g))(R) for g in (jc.accelerate(f), f)), 1e-4)


@pytest.mark.skipif(jax.config.values.get("jax_custom_jvp3", False), reason="JAX's own may fail")
def test_a_rule_runs_under_the_settings_of_its_call():
    product = jax.custom_vjp(lambda r: r @ r)
    product.defvjp(lambda r: (r @ r, None), lambda _, dy: (dy,))

    def f(r):
        with jax.default_matmul_precision("highest"), jax.enable_x64():
            return jnp.float32(jax.nn.relu(jnp.float64(product(r)))).sum()

    warnings.filterwarnings("ignore", ".*reads a value that changes")
    gradient = jax.value_and_grad(jc.accelerate(f))
    (dot,) = (e for e in equations_of(gradient, R) if e.primitive.name == "dot_general")
    assert jax.lax.Precision.HIGHEST in dot.params["precision"]


def test_jax_s_own_rules_are_not_traced_ahead(monkeypatch):
    """That would take longer than all else in a deep network."""
    if jax.config.values.get("jax_custom_jvp3"):
        pytest.skip("a hijax rule is watched")
    monkeypatch.setattr("jax_cudnn._accelerate.custom_rules.trace_rule", pytest.fail)
    assert kernels_of(jax.grad(jc.accelerate(lambda r: loss(jax.nn.relu(r)))), R)


def test_a_backward_rule_reads_what_it_would_after_the_last_call(around):
    settings, scaled = {}, jax.custom_vjp(jnp.tanh)
    scaled.defvjp(lambda x: (jnp.tanh(x), None), lambda _, dy: (settings["slope"] * dy,))

    def f(r):
        total = 0
        for settings["slope"] in 0.5, 0.75:
            total += layer(r, XS, scaled).sum()
        return total

    warnings.filterwarnings("ignore", ".*reads a value that changes")
    assert_close(*(around(jax.grad(g))(R) for g in (jc.accelerate(f), f)), 1e-4)


def test_a_rule_that_changes_and_can_t_be_pinned_is_left_to_jax():
    settings, scaled = {}, jax.custom_jvp(lambda x, y: x)
    scaled.defjvp(lambda x, dx: (x[0], settings["slope"] * dx[0]), symbolic_zeros=True)

    def f(r):
        for settings["slope"] in 2.0, 3.0:
            r = scaled(r, XS)
        return loss(r)

    with pytest.warns(RuntimeWarning, match="reads a value that changes"):
        assert_close(*(jax.jit(jax.grad(g))(R) for g in (jc.accelerate(f), f)), 1e-4)


@pytest.mark.parametrize("is_reverse_only", [False, True])
def test_a_rule_may_close_over_an_argument(is_reverse_only, around):
    def f(r, slope):
        return loss(_with_slope(lambda: slope, is_reverse_only)(r))

    ours = jax.grad(jc.accelerate(f))
    assert kernels_of(ours, R, 2.0)
    assert_close(around(ours)(R, 2.0), 2 * jax.grad(loss)(R), 1e-4)


def test_rules_have_their_effects_only_when_jax_runs_them(around):
    def step(r, wrap):
        forward, backward = [], []
        tap = jax.custom_vjp(lambda x: x)
        tap.defvjp(lambda x: (x, forward.append(0)), lambda _, dy: (backward.append(dy) or dy,))
        f = wrap(lambda r: loss(tap(r)))
        return f(r), jax.grad(f)(r), forward, backward

    found = around(functools.partial(step, wrap=jc.accelerate))(R)
    assert_close(found, step(R, lambda f: f), 1e-4)


def test_a_function_that_must_run_again_starts_from_the_same_state():
    def f(r, slope, state):
        state["count"] += 1
        state["keys"].append(jax.random.fold_in(state["keys"].pop(), 1))
        doubled = 2 * slope
        return loss(_with_slope(lambda: doubled, False)(r)) * jax.random.uniform(state["keys"][0])

    def step(r, slope, wrap):
        state = {"count": 0, "keys": [jax.random.key(0)]}
        return jax.grad(wrap(f))(r, slope, state), state["count"]

    with pytest.warns(RuntimeWarning, match="closes over an array") as warned:
        found = jax.jit(step, static_argnums=2)(R, 1.5, jc.accelerate)
    assert len(warned) == 1
    assert_close(found, step(R, 1.5, lambda f: f), 1e-4)


def test_what_jax_allows_only_at_the_top_level_still_runs():
    def f(r, seen):
        seen.append(1)
        with jax.set_mesh(None):
            return loss(r)

    ours, seen = jc.accelerate(f), []
    with pytest.warns(RuntimeWarning, match="set_mesh") as warned:
        found = [ours(R, seen), ours(R, seen)]
    assert len(warned) == 1 and seen == [1, 1]
    assert_close(found, [loss(R)] * 2, 1e-4)


def test_a_reference_is_never_written_twice(around):
    count = jax.new_ref(0)

    def f(count):
        count[...] += 1
        return jnp.ones(2) @ jnp.ones(3)

    with pytest.raises(TypeError, match="contracting dimensions"):
        around(jc.accelerate(f))(count)
    assert count[...] == (around is not jax.jit)


@pytest.mark.parametrize(
    "part",
    [
        "_accelerate.calls.rewrite",
        "_accelerate.differentiated.advice",
        "_accelerate.calls.State.__init__",
        "_jax.forwarding.Forwarding.__init__",
        "_jax.jaxprs.has_own_rule",
        "_jax.jaxprs.pruned",
    ],
)
def test_a_fault_of_ours_costs_only_speed(part, around, monkeypatch):
    def fail(*_, **__):
        raise AssertionError("a new JAX")

    calls = []

    def f(r):
        calls.append(1)
        return _with_slope(lambda: 2, False)(layer(r, XS)).sum()

    expected = jax.grad(f)(R)
    jax.clear_caches()
    monkeypatch.setattr(f"jax_cudnn.{part}", fail)
    with pytest.warns(RuntimeWarning, match="a new JAX"):
        found = around(jax.grad(jc.accelerate(f)))(R)
    assert calls == [1, 1]
    assert_close(found, expected, 1e-4)


def test_errors_keep_their_tracebacks(around):
    calls = itertools.count()

    def faulty(x):
        next(calls)
        raise ValueError("mine")

    with pytest.raises(ValueError, match="mine") as raised:
        around(jc.accelerate(lambda xs: layer(R, xs, faulty)))(XS)
    assert {"layer", "step", "faulty"} <= {frame.name for frame in traceback.extract_tb(raised.tb)}
    assert next(calls) == 1


def test_an_error_in_jax_s_functions_runs_nothing_twice(around):
    batches = iter([XS[..., 1:], XS])
    with pytest.raises(TypeError):
        around(jc.accelerate(lambda r: layer(r, jnp.dot(next(batches), r))))(R)
    assert next(batches) is XS


@pytest.mark.skipif(is_upgraded("custom_vjp"), reason="such a rule is traced to see if it changes")
def test_a_rule_that_jax_would_not_run_draws_nothing():
    draws = itertools.count()
    noisy = jax.custom_vjp(lambda x: x)
    noisy.defvjp(lambda x: (x, None), lambda _, dy: (dy + next(draws),))
    found = jax.jit(jax.grad(jc.accelerate(lambda r: loss(noisy(r)))))(R)
    assert next(draws) == 1
    assert_close(found, jax.grad(loss)(R), 1e-4)


class Logging:
    def __call__(self, r):
        LOG.append(loss(r))


def test_a_method_may_store_an_array_in_a_global():
    assert_close(jax.jit(lambda r: jc.accelerate(Logging())(r) or LOG.pop())(R), loss(R), 1e-4)


@pytest.mark.parametrize(
    ("hold", "take"),
    [
        (lambda y: lambda y=y: y, lambda f: f()),
        (lambda y: lambda *, y=y: y, lambda f: f()),
        (lambda y: {0: y}.values(), sum),
        (lambda y: map(abs, [y * y]), next),
    ],
)
def test_an_array_comes_out_of_a_function_or_an_iterator(hold, take):
    found = jax.jit(lambda r: take(jc.accelerate(lambda r: hold(loss(r)))(r)))(R)
    assert_close(found, take(hold(loss(R))), 1e-4)


def test_an_array_comes_out_of_a_memo():
    table = functools.cache(lambda: jnp.cos(R))
    f = jc.accelerate(lambda r: loss(r * table()))
    assert_close(jax.jit(lambda r: f(r) + f(r))(R), 2 * loss(R * np.cos(R)), 1e-4)


def test_another_thread_s_work_is_not_taken_back():
    loaded, starts, has_loaded, ends = [], *(threading.Event() for _ in range(3))

    def load():
        starts.wait(60)
        loaded.append(XS)
        has_loaded.set()
        ends.wait(60)

    def f(r):
        starts.set()
        has_loaded.wait(60)
        return layer(r, loaded[0])

    threading.Thread(target=load).start()
    jc.explain(f, R)
    ends.set()
    assert len(loaded) == 1


def test_other_errors():
    with pytest.raises(jax.errors.TracerBoolConversionError, match=r"function <lambda> at .*test_"):
        jax.jit(jc.accelerate(lambda x: 1 if x else 0))(jnp.ones(()))
    with pytest.raises(TypeError, match="takes a function, got ndarray"):
        jc.accelerate(XS)


@pytest.mark.parametrize("mode", [jax.disable_jit, jax.debug_nans, jax.debug_infs])
def test_while_debugging_it_is_the_function(mode):
    with mode(True):
        assert not kernels_of(jc.accelerate(loss), R)
    found = jc.accelerate(lambda r: mode(True)(loss)(r))(R)
    assert not stand_in.calls
    assert_close(found, loss(R), 1e-5)


def test_it_imports_no_framework():
    program = "import sys, jax_cudnn; jax_cudnn.accelerate(abs)(1); print(*sys.modules)"
    assert not {"flax", "haiku", "equinox", "keras"} & set(run_python("-c", program).split())
