"""Calls outside `jit`: what runs the kernels, what is kept between calls, and what is skipped."""

import concurrent.futures
import contextlib
import gc
import weakref
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import jax_cudnn as jc
from jax_cudnn._accelerate import caching, eager, signatures
from jax_cudnn._accelerate.rules import scans
from tests import stand_in
from tests.accelerate.test_walking import HOLDERS, XS, R, layer
from tests.checks import assert_close, normal

TRANSFORMS = {
    "call": lambda f: f,
    "grad": lambda f: jax.grad(lambda *args: f(*args).sum()),
    "vmap": lambda f: jax.vmap(f, (None, 1)),
}


@pytest.fixture(autouse=True)
def _compile_anew():
    """The stand-in notes a kernel when it is compiled."""
    jax.clear_caches()


def step(h, x):
    return (h := jnp.tanh(h @ R + x)), h


@contextlib.contextmanager
def compiling_nothing(caplog):
    with jax.log_compiles():
        yield
    assert not [message for message in caplog.messages if "Compiling" in message]


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize("is_jitted", [False, True])
def test_a_loop_is_fused_and_compiles_once(transform, is_jitted, tolerance, caplog):
    def f(r, xs):
        return layer(r, xs, jax.nn.softplus)

    f = jax.jit(f) if is_jitted else f
    with mock.patch.object(scans, "fused", wraps=scans.fused) as fused:
        transform(jc.accelerate(f))(R, XS)
    assert fused.call_count == 1
    with compiling_nothing(caplog):
        found = [transform(jc.accelerate(f))(r, XS) for r in (R, -R)]
    assert_close(found, [transform(f)(r, XS) for r in (R, -R)], tolerance)


@pytest.mark.parametrize("name", HOLDERS)
def test_loops_at_any_depth(name, as_on_a_gpu):
    found = jc.accelerate(HOLDERS[name])(R, XS)
    assert stand_in.calls
    ours, plain = map(TRANSFORMS["grad"], (jc.accelerate(HOLDERS[name]), HOLDERS[name]))
    assert_close((found, ours(R, XS)), (HOLDERS[name](R, XS), plain(R, XS)), 1e-4)


def test_a_convolution(as_on_a_gpu, always_ours, caplog):
    def f(w, x):
        return jax.lax.conv_transpose(x, w, (2,), "SAME")

    w, gradient = normal(0, (3, 8, 8)), TRANSFORMS["grad"]
    gradient(jc.accelerate(f))(w, XS)
    with compiling_nothing(caplog):
        found = gradient(jc.accelerate(f))(w, XS)
    assert stand_in.calls
    assert_close(found, gradient(f)(w, XS), 1e-4)


def test_a_choice_of_the_user_s_stands(as_on_a_gpu):
    found = jc.accelerate(lambda: jc.lax.scan(step, XS[0], XS, implementation="xla"))()
    assert not stand_in.calls
    assert_close(found, jax.lax.scan(step, XS[0], XS), 1e-6)


def test_a_differentiated_loop_stays(as_on_a_gpu):
    gradient = TRANSFORMS["grad"](layer)
    with pytest.warns(RuntimeWarning, match="already differentiated"):
        found = jc.accelerate(gradient)(R, XS)
    assert not stand_in.calls
    assert_close(found, gradient(R, XS), 1e-6)


def test_numbers_in_a_body_are_read_at_each_call(as_on_a_gpu):
    def f(scale):
        return layer(R, XS, lambda sums: jnp.tanh(sums) + 1 / (jnp.exp(1 / scale(sums)) + 2))

    ours = jc.accelerate(f)
    for number in 1.0, 0.0, -0.0, R[0], R[1]:
        scale = lambda sums, number=number: number * (2 + jnp.tanh(sums))  # noqa: E731
        assert_close(ours(scale), f(scale), 1e-4)


@pytest.mark.parametrize("holder", [lambda f: f, jax.checkpoint])
def test_rules_are_read_at_each_call(holder, as_on_a_gpu):
    settings = {}
    clipped = jax.custom_vjp(lambda x: x)
    clipped.defvjp(
        lambda x: ((0.5 * x, 0.25 * x)[settings["value"]], None),
        lambda _, dy: (jnp.clip(dy, -settings["bound"], settings["bound"]),),
    )

    def f(r):
        return holder(lambda r: layer(r, XS, lambda sums: clipped(jnp.sin(sums))))(r).sum()

    ours = jax.grad(jc.accelerate(f))
    for settings["bound"], settings["value"] in (0.1, 0), (2.0, 0), (2.0, 1), (0.1, 0):
        assert_close(ours(R), jax.grad(f)(R), 1e-4)


def test_a_jitted_function_s_rules_are_read_when_it_is_differentiated(as_on_a_gpu):
    settings = {"slope": 1.0}
    scaled = jax.custom_vjp(jnp.tanh)
    scaled.defvjp(lambda x: (jnp.tanh(x), None), lambda _, dy: (settings["slope"] * dy,))
    f = jax.jit(lambda r: layer(r, XS, scaled).sum())
    jc.accelerate(f)(R)
    settings["slope"] = 0.5
    assert_close(jax.grad(jc.accelerate(f))(R), jax.grad(f)(R), 1e-4)


def test_programs_that_differ_have_different_signatures():
    def clipped(bound):
        function = jax.custom_vjp(lambda x: x)
        function.defvjp(lambda x: (x, None), lambda _, dy: (jnp.minimum(dy, bound),))
        return function

    def steep(slope):
        function = jax.custom_jvp(lambda x: x)
        function.defjvps(lambda dx, *_: slope * dx)
        return function

    functions = [
        *(lambda x, n=n: n * x for n in (0.0, -0.0, 1.0, R, -R, jnp.array(R), jnp.array(-R))),
        *(jax.jit(lambda x, n=n: x**n) for n in (2, 3)),
        *(jax.checkpoint(function) for function in (jnp.sin, jnp.cos, clipped(1.0), clipped(2.0))),
        *map(clipped, (1.0, 2.0, R, -R)),
        *map(steep, (1.0, 2.0)),
        *(lambda x, p=p: jnp.dot(x, x, precision=p) for p in ("default", "highest")),
    ]
    programs = [jax.make_jaxpr(function)(R) for function in functions]
    assert len(set(map(signatures.of_program, programs))) == len(programs)


def test_the_cache_is_bounded(as_on_a_gpu, monkeypatch):
    monkeypatch.setattr(caching, "_by_structure", type(caching._by_structure)())
    monkeypatch.setattr(caching, "MOST_ENTRIES", 2)
    for steps in 7, 8, 9:
        jc.accelerate(layer)(R, XS[:steps])
    assert len(caching._by_structure) == 2


@pytest.mark.parametrize("is_jitted", [False, True])
def test_the_cache_keeps_nothing_alive(is_jitted, as_on_a_gpu):
    def references():
        r, xs, tracers = jnp.array(R), jnp.array(XS), []

        def f(xs):
            tracers.append(weakref.ref(xs))
            return layer(r, xs, jax.nn.relu).sum()

        f = jax.jit(f) if is_jitted else f
        jc.accelerate(f)(xs), jax.grad(jc.accelerate(f))(xs)
        return [*map(weakref.ref, (r, xs, f)), *tracers]

    found = references()
    for _ in range(3):  # Each of JAX's weak caches lets go of the next one's key.
        gc.collect()
    assert [reference() for reference in found] == [None] * len(found)


def _with_operations(count, body):
    def f(xs):
        for _ in range(count):
            xs = jnp.sin(xs)
        return xs if body is None else jax.lax.scan(body(), xs[0], xs)[1]

    return f


@pytest.mark.parametrize(
    ("count", "body", "intercepted"),
    [
        (100, None, 1),
        (100, lambda: step, 2),
        (100, lambda: lambda h, x: step(h, x), 4),  # Plain JAX would compile it at each call.
        (5, lambda: step, 4),
    ],
)
def test_calls_with_too_little_to_gain_are_left_alone(count, body, intercepted, as_on_a_gpu):
    f = _with_operations(count, body)
    with mock.patch.object(eager, "run", wraps=eager.run) as run:
        found = [jc.accelerate(f)(XS) for _ in range(4)]
    assert run.call_count == intercepted
    assert_close(found, [f(XS)] * 4, 1e-4)


def test_what_gains_nothing_eagerly_is_still_rewritten_under_jit(as_on_a_gpu):
    ours = jc.accelerate(_with_operations(100, lambda: step))
    found = [ours(XS) for _ in range(3)]
    stand_in.calls.clear()
    assert_close(jax.jit(ours)(XS), found[-1], 1e-4)
    assert stand_in.calls


def test_threads(as_on_a_gpu):
    ours, cpu = jc.accelerate(layer), jax.devices("cpu")[0]

    def call(scale):
        with jax.default_device(cpu):
            return ours(scale * R, XS)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        found = list(pool.map(call, (0.25, 0.5, 0.75, 1)))
    assert_close(found, [layer(scale * R, XS) for scale in (0.25, 0.5, 0.75, 1)], 1e-4)
