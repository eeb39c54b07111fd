"""What `accelerate` goes into, and what it leaves as it was."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.compute_on import compute_on
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import AxisType

import jax_cudnn as jc
from tests.accelerate.support import check, equations_of, is_upgraded, kernels_of, lowered
from tests.checks import assert_close, assert_identical, normal, with_gradients
from tests.scan.bodies import clip_gradient

R, XS = normal(0, (8, 8), scale=0.3), normal(1, (9, 4, 8))
enters_rules = pytest.mark.skipif(
    is_upgraded("custom_vjp", "custom_jvp"), reason="their loops then stay, with a warning"
)


def layer(r, xs, activation=jnp.tanh, reverse=False):
    def step(h, x):
        return (h := activation(h @ r + x)), h

    return jax.lax.scan(step, jnp.zeros_like(xs[0]), xs, reverse=reverse)[1]


def no_cell(r, xs):
    def step(h, x):
        return (h := jnp.tanh(jnp.fft.irfft(jnp.fft.rfft(h + x) * r[0, :5]))), h

    return jax.lax.scan(step, jnp.zeros_like(xs[0]), xs)[1]


@jax.custom_vjp
def with_vjp(r, xs):
    return layer(r, xs)


with_vjp.defvjp(
    lambda r, xs: (with_vjp(r, xs), (r, xs)),
    lambda kept, dy: (2 * kept[0], layer(kept[0], dy * kept[1], reverse=True)),
)


@jax.custom_jvp
def with_jvp(r, xs):
    return layer(r, xs)


@with_jvp.defjvp
def _(primals, tangents):
    ys = with_jvp(*primals)
    return ys, ys * layer(primals[0], tangents[1], activation=lambda sums: 0.5 * sums)


def slope_of(scale):
    function = jax.custom_jvp(jnp.tanh)
    function.defjvps(lambda dx, y, x: scale * dx)
    return function


HOLDERS = {
    "jit": jax.jit(layer),
    "checkpoint": jax.checkpoint(layer),
    "cond": lambda r, xs: jax.lax.cond(xs.sum() < 1e6, layer, no_cell, r, xs),
    "scan over layers": lambda r, xs: jax.lax.scan(
        lambda xs, r: (layer(r, xs), None), xs, jnp.stack([r, r.T])
    )[0],
    "scan with no state": lambda r, xs: jax.lax.map(lambda xs: layer(r, xs), jnp.stack([xs] * 8)),
    "custom_vjp": with_vjp,
    "custom_jvp": with_jvp,
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=enters_rules if "custom" in name else ()) for name in HOLDERS]
)
def test_loops_at_any_depth(name, tolerance):
    check(HOLDERS[name], R, XS, tolerance=tolerance)


def test_in_a_while(tolerance):
    def f(r, xs):
        return jax.lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, layer(r, s[1])), (0, xs))

    assert len(kernels_of(jc.accelerate(f), R, XS)) == 1
    assert_close(jc.accelerate(f)(R, XS), f(R, XS), tolerance)


def test_a_loop_that_is_moved_out_of_a_cell(tolerance):
    def f(r, xs):
        def step(h, x):
            return jnp.tanh(h @ r + layer(r, x[None] * xs)[-1]), h

        return jax.lax.scan(step, xs[0], xs)

    check(f, R, XS, tolerance=2 * tolerance, launches=2)


@enters_rules
@pytest.mark.parametrize(("f", "launches"), [(with_vjp, 2), (with_jvp, 1)])
def test_rules_are_fused_and_hold_at_the_second_order(f, launches, as_on_a_gpu):
    def gradient(f):
        return jax.grad(lambda r, xs: (f(r, xs) ** 2).sum(), 1)

    check(f, R, XS, tolerance=1e-4)
    assert len(kernels_of(gradient(jc.accelerate(f)), R, XS)) == launches
    assert_close(*(with_gradients(gradient(g))(R, XS) for g in (jc.accelerate(f), f)), 1e-4)


@pytest.mark.parametrize("is_reverse_only", [False, True])
def test_a_rule_that_closes_over_an_array_still_holds(is_reverse_only, as_on_a_gpu):
    def f(r, xs):
        is_open = XS * jnp.sign(jax.lax.stop_gradient(xs).sum()) > 0
        if is_reverse_only:
            gate = jax.custom_vjp(lambda ys: ys)
            gate.defvjp(lambda ys: (ys, None), lambda _, dy: (dy * is_open,))
        else:
            gate = jax.custom_jvp(lambda ys: ys)
            gate.defjvps(lambda dy, *_: dy * is_open)
        return gate(layer(r, xs))

    with pytest.warns(RuntimeWarning, match="closes over an array"):
        check(f, R, XS, tolerance=1e-4, launches=0)


@pytest.mark.parametrize("check_vma", [True, False])
def test_in_shard_map(check_vma, as_on_a_gpu):
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    split = jax.P(None, "data")

    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), split), out_specs=split, check_vma=check_vma)
    def f(r, xs):
        return layer(r, xs) + layer(r.T, xs, reverse=True)

    check(f, R, XS, tolerance=1e-4)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch(kind, as_on_a_gpu):
    def f(r, xs):
        return layer(r, xs) + layer(r.T, xs, reverse=True)

    with jax.set_mesh(jax.make_mesh((2,), ("data",), (kind,), devices=jax.devices("cpu")[:2])):
        xs, ours = jax.device_put(XS, jax.P(None, "data")), jc.accelerate(f)
        assert len(kernels_of(ours, R, xs)) == 1
        assert jax.jit(ours)(R, xs).sharding.is_equivalent_to(xs.sharding, 3)
        losses = [lambda r, xs, g=g: (g(r, xs) ** 2).sum() for g in (ours, f)]
        assert_close(*(jax.jit(jax.grad(each, (0, 1)))(R, xs) for each in losses), 1e-4)


def _dependent(r, xs):
    return layer(r.T, 2 * layer(r, xs))


def _with_a_use_between(r, xs):
    ys = jnp.sin(layer(r, xs))
    return ys, layer(r.T, jnp.cos(xs), reverse=True)


@pytest.mark.parametrize(
    ("f", "launches"),
    [
        (_with_a_use_between, 1),
        (lambda r, xs: [layer(r, n * xs) for n in (1, 2, 3)], 1),
        (_dependent, 2),
        (lambda r, xs: (_dependent(r, xs), _dependent(r, -xs)), 2),
        (lambda r, xs: (layer(r, xs), layer(r, xs, jnp.sin)), 2),
        (lambda r, xs: [layer(r, xs, lambda s, n=n: jnp.tanh(n * s)) for n in (1, 0.5)], 2),
        (lambda r, xs: [layer(r, n * xs, slope_of(0.5)) for n in (1, 2)], 1),
        (lambda r, xs: [layer(r, xs, slope_of(n)) for n in (0.5, 0.25)], 2),
    ],
)
def test_only_independent_loops_that_are_alike_share_a_launch(f, launches, as_on_a_gpu):
    check(f, R, XS, tolerance=1e-4, launches=launches)


@pytest.mark.parametrize(
    "pick",
    [
        lambda ys, n: ys[n, jnp.arange(4)[::-1]],
        lambda ys, n: (ys[n, jnp.arange(4)], ys[n - 1, jnp.arange(4)]),
        lambda ys, n: (ys[n, jnp.arange(4)], ys),
        lambda ys, n: ys[n[:2], jnp.arange(2)],
        lambda ys, n: ys[jnp.argmax(ys[..., 0] * 0, axis=0) + n, jnp.arange(4)],
    ],
)
def test_picks_that_need_the_outputs(pick, as_on_a_gpu):
    check(lambda r, xs: pick(layer(r, xs), jnp.array([8, 2, 5, 1])), R, XS, tolerance=1e-4)


def _nothing_to_gain(r, xs):
    ys = jax.checkpoint(jax.jit(no_cell))(r, jax.nn.relu(xs) + np.arange(8))
    ys = jax.lax.cond(xs.sum() > 0, jnp.sin, jnp.cos, ys)
    return (jc.lax.scan(lambda h, y: (h * y, h), ys[0], ys, implementation="xla")[1] * 2).sum()


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad, lambda f: jax.vmap(f, (None, 1))])
def test_nothing_to_gain_is_the_same_program(transform, as_on_a_gpu):
    ours = jc.accelerate(_nothing_to_gain)
    assert lowered(transform(ours), R, XS) == lowered(transform(_nothing_to_gain), R, XS)


@enters_rules
def test_twice_is_once(as_on_a_gpu):
    def f(r, xs):
        ys = jax.lax.conv_transpose(
            jnp.tile(layer(r, xs), (4096, 1, 1)), xs[:, 0, None] * r, (2,), "SAME"
        )
        return ys.sum() + with_vjp(r, xs).sum()

    once = jc.accelerate(f)
    assert lowered(jax.grad(jc.accelerate(once)), R, XS) == lowered(jax.grad(once), R, XS)


def test_keys_and_counters_in_loops_that_share_a_launch(as_on_a_gpu, always_ours):
    def noisy(r, xs, seed, reverse):
        def step(carry, x):
            key, count, h = carry
            key, own = jax.random.split(key)
            h = jnp.tanh(h @ r + x / (1 + count) + jax.random.normal(own, h.shape))
            return (key, count + 1, h), h

        return jax.lax.scan(step, (jax.random.key(seed), 0, xs[0]), xs, reverse=reverse)[1]

    check(
        lambda r, xs: noisy(r, xs, 0, True) * noisy(r.T, xs, 1, False),
        R,
        XS,
        tolerance=1e-4,
        launches=2,
    )


def test_loops_that_share_a_launch_clip_a_constant_s_gradient_apart(as_on_a_gpu):
    def clipping(r, xs):
        def step(h, x):
            h = jnp.tanh(h @ r + jax.lax.map(lambda row: row @ clip_gradient(r), x))
            return h, h

        return jax.lax.scan(step, jnp.zeros_like(xs[0]), xs)[1]

    check(lambda r, xs: clipping(r, xs) + clipping(r, xs**2), R, XS, tolerance=1e-4)


def test_off_the_gpu_the_program_is_the_same(monkeypatch):
    monkeypatch.setattr("jax_cudnn._dispatch._can_use_gpu", lambda: False)

    def f(r, xs):
        return layer(r, xs)

    assert lowered(jc.accelerate(f), R, XS) == lowered(f, R, XS)
    assert_identical(jc.accelerate(f)(R, XS), f(R, XS))


def test_effects_keep_their_order(as_on_a_gpu):
    seen = []

    def say(name, ys):
        jax.debug.callback(lambda _: seen.append(name), ys, ordered=True)
        return ys

    def f(r, xs):
        say("first", layer(r, xs))
        say("between", xs)
        say("last", layer(r.T, xs))
        layer(r, xs, functools.partial(say, "step"))

    assert len(kernels_of(jc.accelerate(f), R, XS)) == 2
    jc.accelerate(f)(R, XS)
    jax.effects_barrier()
    assert seen == ["first", "between", "last", *["step"] * len(XS)]


def test_references(as_on_a_gpu):
    given, closed_over = jax.new_ref(jnp.zeros(XS.shape)), jax.new_ref(0)

    @jc.accelerate
    @jax.jit
    def f(total, r, xs):
        total[...] += layer(r, xs)
        closed_over[...] += 1

    f(given, R, XS), jax.jit(f)(given, R, XS)
    assert len(kernels_of(f, given, R, XS)) == 1
    assert_close((given[...], closed_over[...]), (2 * layer(R, XS), 2), 1e-4)


def test_donation(as_on_a_gpu):
    xs = jnp.array(XS)
    jc.accelerate(jax.jit(layer, donate_argnums=1))(R, xs)
    assert xs.is_deleted()


def test_names_for_checkpoint_policies(as_on_a_gpu):
    @functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names("kept"))
    def f(r, xs):
        return layer(r, checkpoint_name(jnp.sin(xs), "kept"))

    pullback = jax.eval_shape(lambda xs: jax.vjp(jc.accelerate(f), R, xs)[1], XS)
    assert [each.shape for each in jax.tree.leaves(pullback)].count(XS.shape) == 2


def test_scopes_lines_and_metadata(as_on_a_gpu):
    def f(r, xs):
        with jax.named_scope("encoder"), set_xla_metadata(stage="first"):
            ys = layer(r, xs)
        return jnp.sin(ys)

    *_, ours, sine = jax.make_jaxpr(jc.accelerate(f))(R, XS).eqns
    assert str(ours.source_info.name_stack) == "encoder/jax_cudnn_scan"
    assert ours.ctx.xla_metadata == {"stage": "first"}
    assert f.__code__.co_firstlineno + 3 in (a.line_num for a in sine.source_info.traceback.frames)


def test_a_loop_on_the_host_stays(as_on_a_gpu):
    def f(r, xs):
        try:
            return compute_on("device_host")(jax.jit(layer))(r, xs)
        except TypeError:  # it has become a transformation
            space = jax.memory.Space.Device
            return compute_on(layer, compute_type="device_host", out_memory_spaces=space)(r, xs)

    assert not kernels_of(jc.accelerate(f), R, XS)
    assert "compute_on" in jc.explain(f, R, XS)[0].reason


def test_weak_types_and_64_bits(as_on_a_gpu):
    def f(r, xs):
        def step(carry, x):
            count, h = carry
            return (count + 1, jnp.tanh(h @ r + x)), (count, 1.0)

        with jax.enable_x64():
            return jax.lax.scan(step, (0, xs[0]), xs), layer(jnp.float64(r), jnp.float64(xs))

    ours = jc.accelerate(f)
    assert len(kernels_of(ours, R, XS)) == 1
    assert jax.make_jaxpr(ours)(R, XS).out_avals == jax.make_jaxpr(f)(R, XS).out_avals
    assert_close(ours(R, XS), f(R, XS), 1e-4)


def test_symbolic_shapes(as_on_a_gpu):
    def f(xs):
        return layer(R, xs) + layer(R.T, xs, reverse=True)

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("time, batch, 8"), jnp.float32)
    assert len(kernels_of(jc.accelerate(f), spec)) == 1
    assert_close(
        jax.export.export(jax.jit(jc.accelerate(f)), platforms=["cpu"])(spec).call(XS), f(XS), 1e-4
    )


def test_a_differentiated_loop_stays_with_one_warning(as_on_a_gpu):
    gradient = jax.grad(lambda r, xs: jax.jit(_dependent)(r, xs).sum())
    with pytest.warns(RuntimeWarning, match=r"test_walking.py:\d+ .*move") as warned:
        ours = jc.accelerate(gradient)
        assert lowered(ours, R, XS) == lowered(gradient, R, XS)
        ours(R, XS)
    assert len(warned) == 1


@pytest.mark.parametrize("f", [no_cell, jc.accelerate(lambda r, xs: layer(r, xs))])
def test_there_is_no_warning_where_moving_would_not_help(f, as_on_a_gpu):
    gradient = jax.grad(lambda r, xs: f(r, xs).sum())
    assert lowered(jc.accelerate(gradient), R, XS) == lowered(gradient, R, XS)


def test_a_fault_of_ours_leaves_the_loop(as_on_a_gpu, monkeypatch):
    monkeypatch.setattr("jax_cudnn._scan.execute.run", None)
    with pytest.warns(RuntimeWarning, match="failed to rewrite the scan"):
        names = [e.primitive.name for e in equations_of(jc.accelerate(lambda: layer(R, XS)))]
    assert "scan" in names
