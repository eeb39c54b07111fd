"""First states, flips, sums of two loops and `jit`s between a loop and the work around it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_cudnn as jc
from jax_cudnn._tiled import tiling
from tests.accelerate.support import equations_of
from tests.tiled.support import assert_same, check, compose, draw, gates, with_gradients

B, T, D, N = 2, 13, 6, 4
OPERANDS = (
    -gates(0, D, N),
    draw(1, B, D, N),
    gates(2, B, T, D),
    draw(3, B, T, D),
    draw(4, B, T, N),
    draw(5, B, T, N),
)


def scanned(a, b, reverse=False, axis=1):
    inputs = [jnp.moveaxis(x, axis, 0) for x in (a, b)]
    first = jnp.zeros_like(inputs[1], shape=inputs[1].shape[1:])
    h = lax.scan(lambda h, x: (x[0] * h + x[1],) * 2, first, inputs, reverse=reverse)[1]
    return jnp.moveaxis(h, 0, axis)


def associative(a, b, reverse=False, axis=1):
    return lax.associative_scan(compose, (a, b), reverse, axis)[1]


def contract(h, c):
    return jnp.einsum("btdn,btn->btd", h, c)


def model(spelling, loop, read=contract):
    def f(rate, first, delta, u, b, c):
        decays = jnp.exp(jnp.einsum("btd,dn->btdn", delta, rate))
        h = spelling(loop, decays, jnp.einsum("btd,btn->btdn", delta * u, b), first)
        h, *others = h if isinstance(h, tuple) else (h,)
        return read(h, c) + u, others

    return f


def join(*parts):
    return jnp.concatenate(parts, 1)


def added(loop, a, b, first):
    return loop(a, b.at[:, 0].add(a[:, 0] * first))


def set_in_reverse(loop, a, b, first):
    h = loop(a, b.at[:, -1:].set(a[:, -1:] * first[:, None] + b[:, -1:]), True)
    return h, h[:, 0]


def added_under_vmap(loop, a, b, first):
    return jax.vmap(lambda a, b, h: loop(a, b.at[0].add(a[0] * h), axis=0))(a, b, first)


def in_front(loop, a, b, first):
    h = loop(join(jnp.ones_like(a[:, :1]), a), join(first[:, None], b))
    return h[:, 1:], h[:, -1]


def behind_in_reverse(loop, a, b, first):
    a = jnp.pad(a, ((0, 0), (0, 1), (0, 0), (0, 0)))
    h = loop(a, join(b, first[:, None]), True)[:, :-1]
    return h, h[:, 0]


def in_front_under_vmap(loop, a, b, first):
    def one(a, b, h):
        a, b = jnp.concatenate([jnp.zeros_like(a[:1]), a]), jnp.concatenate([h[None], b])
        return loop(a, b, axis=0)[1:]

    return jax.vmap(one)(a, b, first)


def flipped(loop, a, b, first):
    h = jnp.flip(loop(jnp.flip(a, 1), b[:, ::-1]), 1)
    return h, h[:, 0]


def flipped_states(loop, a, b, first):
    return loop(a, b)[:, ::-1]


def flipped_decays(loop, a, b, first):
    return loop(a[:, ::-1], b)


def flipped_around(spelling):
    def f(loop, a, b, first):
        return jax.tree.leaves(spelling(loop, a[:, ::-1], b[:, ::-1], first))[0][:, ::-1]

    return f


def both_ways(loop, a, b, first):
    return loop(a, b) + loop(a[:, ::-1], b[:, ::-1])[:, ::-1]


def three_loops(loop, a, b, first):
    return (added(loop, a, b, first) + loop(a, b, True) + loop(a * a, b)) * 0.5


def in_jit(loop, a, b, first):
    return jax.jit(loop)(a, b)


def in_two_jits(loop, a, b, first):
    return jax.jit(functools.partial(in_front, jax.jit(loop)))(a, b, first)


def in_one_jit_twice(loop, a, b, first):
    return both_ways(jax.jit(loop), a, b, first)


SPELLINGS = {
    **{f.__name__: f for f in (added, set_in_reverse, added_under_vmap)},
    **{f.__name__: f for f in (in_front, behind_in_reverse, in_front_under_vmap)},
    **{f.__name__: f for f in (flipped, flipped_states, flipped_decays, both_ways, three_loops)},
    **{f"{f.__name__}_and_flipped": flipped_around(f) for f in (added, in_front)},
    **{f.__name__: f for f in (in_jit, in_two_jits, in_one_jit_twice)},
}
LOOP_COUNTS = {"both_ways": 2, "three_loops": 3, "in_one_jit_twice": 2}
each_loop = pytest.mark.parametrize("loop", [scanned, associative])


def stacks_states(f, *args):
    """Whether any array of a training step is as large as the states of all steps."""
    equations = equations_of(with_gradients(jc.accelerate(f)), *args)
    return any(v.aval.size >= B * T * D * N for e in equations for v in e.outvars)


@each_loop
@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(passes, name, loop):
    f, count = model(SPELLINGS[name], loop), LOOP_COUNTS.get(name, 1)
    assert len(check(f, *OPERANDS)) == count
    assert not stacks_states(f, *OPERANDS)
    row = "scan" if loop is scanned else "associative_scan", "fused"
    assert [(e.operation, e.implementation) for e in jc.explain(f, *OPERANDS)] == [row] * count


@each_loop
@pytest.mark.parametrize("name", SPELLINGS)
def test_forward_mode_runs_the_user_s_own_equations(as_on_a_gpu, always_ours, name, loop):
    def pushed(f):
        return jax.jit(lambda *args: jax.jvp(f, args, args))(*OPERANDS)

    f = model(SPELLINGS[name], loop)
    assert_same(pushed(jc.accelerate(f)), pushed(f))


@pytest.mark.parametrize("name", ["set_in_reverse", "in_front_and_flipped", "both_ways"])
@pytest.mark.parametrize("in_chunks", [False, True])
def test_on_the_kernels(kernels, monkeypatch, name, in_chunks):
    for setting in ("_FEWEST_STEPS_TO_CUT", "_SHORTEST_CHUNK") * in_chunks:
        monkeypatch.setattr(tiling, setting, 2)
    check(model(SPELLINGS[name], associative if in_chunks else scanned), *OPERANDS)


@pytest.mark.parametrize("name", ["added", "in_front_and_flipped", "in_one_jit_twice"])
def test_under_vmap_and_checkpoint(passes, name):
    f, axes = jax.checkpoint(model(SPELLINGS[name], associative)), (None, 0, None, 0, None, None)
    operands = [
        x if n is None else np.stack([x, 2 * x]) for x, n in zip(OPERANDS, axes, strict=True)
    ]
    check(jax.vmap(f, axes), *operands, ours=jax.vmap(jc.accelerate(f), axes))


@each_loop
@pytest.mark.parametrize("name", ["added", "in_front", "in_front_and_flipped", "both_ways"])
def test_nan_and_infinity_reach_the_same_places(passes, name, loop):
    f = model(SPELLINGS[name], loop)
    ours, plain = with_gradients(jc.accelerate(f)), with_gradients(f)
    for n, operand in enumerate(OPERANDS):
        for value, index in (np.nan, 0), (-np.inf, 0), (np.inf, operand.size - 1):
            operands = [x.copy() for x in OPERANDS]
            operands[n].flat[index] = value
            masks = (jax.tree.map(np.isfinite, each(*operands)) for each in (ours, plain))
            jax.tree.map(np.testing.assert_array_equal, *masks)


@each_loop
def test_a_step_that_is_sliced_off_spoils_no_gradient(passes, loop):
    def f(scale, *operands):
        return model(in_front, loop, lambda h, c: contract(jnp.log(h * h) * scale, c))(*operands)

    rate, first, *streams = OPERANDS
    operands = draw(6, N), rate, np.zeros_like(first), *streams
    check(f, *operands, tolerance=1e-3)
    assert not stacks_states(f, *operands)


@each_loop
@pytest.mark.parametrize("name", ["added", "in_front_and_flipped", "in_one_jit_twice"])
def test_in_a_shard_map(passes, name, loop):
    mesh = jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (jax.P(), *[jax.P("x")] * 5), "out_specs": jax.P("x")}
    f = jax.shard_map(model(SPELLINGS[name], loop), mesh=mesh, **specs)
    check(f, *OPERANDS)
    assert not stacks_states(f, *OPERANDS)


def with_first_in_front(loop, a, b, first):
    return loop(join(jnp.ones_like(a[:, :1]), a), join(first[:, None], b))


def states_returned_too(loop, a, b, first):
    return (added(loop, a, b, first),) * 2


def sum_returned_too(loop, a, b, first):
    return (both_ways(loop, a, b, first),) * 2


def two_steps_in_front(loop, a, b, first):
    return loop(join(a[:, :2], a), join(first[:, None], first[:, None], b))[:, 2:]


NEAR_MISSES = {
    "another step": lambda loop, a, b, h: loop(a, b.at[:, 1].add(h)),
    "the last step": lambda loop, a, b, h: loop(a, b.at[:, -1].set(h)),
    "the first step, in reverse": lambda loop, a, b, h: loop(a, b.at[:, 0].add(h), True),
    "the first step, then flipped": lambda loop, a, b, h: loop(a, b.at[:, 0].add(h)[:, ::-1]),
    "a part of the step": lambda loop, a, b, h: loop(a, b.at[:, 0, :2].add(h[:, :2])),
    "another axis": lambda loop, a, b, h: loop(a, b.at[0].add(h[0])),
    "a product": lambda loop, a, b, h: loop(a, b.at[:, 0].multiply(h)),
    "a step that is computed": lambda loop, a, b, h: loop(a, b.at[:, h.argmax() % T].add(h)),
    "a slice that keeps the first state": lambda *x: with_first_in_front(*x)[:, :-1],
    "a state behind": lambda loop, a, b, h: loop(join(a, a[:, :1]), join(b, h[:, None]))[:, 1:],
    "a flip of another axis": lambda loop, a, b, h: loop(a, b[:, ::-1, ::-1]),
    "states and their flip": lambda loop, a, b, h: (s := loop(a, b)) + s[:, ::-1],
    "a function of a sum": lambda *x: jnp.tanh(both_ways(*x)),
    "a square of a sum": lambda *x: (s := both_ways(*x)) * s,
    **{f.__name__: f for f in (states_returned_too, sum_returned_too, two_steps_in_front)},
}


@each_loop
@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_keep_their_values(passes, name, loop):
    f = model(NEAR_MISSES[name], loop)
    with jax.default_matmul_precision("highest"):
        assert_same(with_gradients(jc.accelerate(f))(*OPERANDS), with_gradients(f)(*OPERANDS))
    assert stacks_states(f, *OPERANDS)


def test_a_sum_in_float16_is_left_alone(passes):
    def halved(loop, a, b, first):
        return both_ways(loop, a.astype("float16"), b.astype("float16"), first).astype("float32")

    assert stacks_states(model(halved, associative), *OPERANDS)


def test_an_update_by_a_function_is_left_alone(passes):
    f = model(lambda loop, a, b, _: loop(a, b.at[:, 0].apply(jnp.sin)), associative)
    assert_same(jax.jit(jc.accelerate(f))(*OPERANDS), f(*OPERANDS))


def test_a_jit_stays_if_it_has_settings_or_opening_it_saves_nothing(passes):
    def jits(f):
        equations = jax.make_jaxpr(jc.accelerate(f))(*OPERANDS).eqns
        return [e for e in equations if e.params.get("name") == "associative"]

    placed = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "x"), jax.P())
    assert not jits(model(in_jit, associative))
    assert jits(model(lambda loop, a, b, _: (jax.jit(loop)(a, b),) * 2, associative))
    assert jits(model(lambda loop, a, b, _: jax.jit(loop, out_shardings=placed)(a, b), associative))
