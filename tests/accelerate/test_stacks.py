"""Cells that feed each other run as one stack, whether they share a scan or each has its own."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import jax_cudnn as jc
from jax_cudnn._recurrence import device
from jax_cudnn._recurrence.stack import Stack
from tests.accelerate.support import check, drawn_like, kernels_of
from tests.checks import assert_close, normal, with_gradients
from tests.rnn.test_feeds import feeds_in, gradient_planes

pytestmark = pytest.mark.skipif(not device.all_are_hopper(), reason="only Hopper runs stacks")

STEPS, BATCH, UNITS = 70, 18, 32
XS, H = normal(0, (STEPS, BATCH, UNITS)), normal(1, (BATCH, UNITS), scale=0.5)
DONE, MASK = (
    np.random.default_rng(2).random(s) < p for s, p in ((XS.shape[:2], 0.1), (XS.shape, 0.7))
)


def weights(layers=2, dtype=jnp.float32, widths=(UNITS,) * 4):
    def one(n):
        shapes = (
            (widths[n], 3 * widths[n + 1]),
            (widths[n + 1], 3 * widths[n + 1]),
            (3 * widths[n + 1],),
        )
        return [normal(3 * n + k, shape, dtype, 0.15) for k, shape in enumerate(shapes)]

    return list(map(one, range(layers)))


def gru(r, h, from_input):
    (xz, xr, xn), (hz, hr, hn) = (jnp.split(each, 3, -1) for each in (from_input, h @ r))
    n = jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn)
    return n + jax.nn.sigmoid(xz + hz) * (h - n)


def layer(p, xs, reverse=False, is_hoisted=False, done=None):
    w, r, b = p

    def step(h, given):
        x, done = given
        h = h if done is None else jnp.where(done[:, None], 0, h)
        return (gru(r, h, x if is_hoisted else x @ w + b),) * 2

    h = jnp.resize(H, (*xs.shape[1:-1], len(r))).astype(xs.dtype)
    return lax.scan(step, h, (xs @ w + b if is_hoisted else xs, done), reverse=reverse)


def in_turn(ps, xs, between=lambda ys: ys, **options):
    finals = []
    for n, p in enumerate(ps):
        h, xs = layer(p, between(xs) if n else xs, **options)
        finals.append(h)
    return finals, xs


def in_one_body(ps, xs, between=lambda y, mask: y):
    def step(hs, given):
        (x, mask), new = given, []
        for (w, r, b), h in zip(ps, hs, strict=True):
            new.append(gru(r, h, (between(new[-1], mask) if new else x) @ w + b))
        return new, new[-1]

    return lax.scan(step, [H] * len(ps), (xs, MASK))


def dropout(y, mask=MASK):
    return jnp.where(mask, y / 0.7, 0)


def batch_first_dropout(ys):
    return dropout(ys.swapaxes(0, 1), MASK.swapaxes(0, 1)).swapaxes(0, 1)


def stacked_layers(f, *args):
    kernels = (each.params["kernel"] for each in kernels_of(jc.accelerate(f), *args))
    return [(len(each.parts) + 1) // 2 if isinstance(each, Stack) else 1 for each in kernels]


STACKS = {
    "in turn": in_turn,
    "reversed": functools.partial(in_turn, reverse=True),
    "hoisted by hand": functools.partial(in_turn, is_hoisted=True),
    "resets": functools.partial(in_turn, done=DONE),
    "dropout": functools.partial(in_turn, between=dropout),
    "dropout, batch first": functools.partial(in_turn, between=batch_first_dropout),
    "dropout, hoisted": functools.partial(in_turn, between=dropout, is_hoisted=True),
    "only final states": lambda ps, xs: in_turn(ps, xs)[0],
    "one body, no outputs": lambda ps, xs: in_one_body(ps, xs)[0],
    "one body": in_one_body,
    "one body, dropout": functools.partial(in_one_body, between=dropout),
}


@pytest.mark.parametrize("name", STACKS)
def test_values_and_gradients(name, tolerance):
    layers = 2 + len(name) % 2
    assert stacked_layers(STACKS[name], weights(layers), XS) == [layers]
    check(STACKS[name], weights(layers), XS, tolerance=tolerance)


def test_layers_of_different_widths(tolerance):
    ps = weights(3, widths=(UNITS, 96, 48, 24))
    assert stacked_layers(in_turn, ps, XS) == [3]
    check(in_turn, ps, XS, tolerance=tolerance)


@pytest.mark.parametrize("name", ["in turn", "dropout, hoisted"])
def test_16_bits(name, tolerance):
    f, ps, xs = STACKS[name], weights(2, jnp.bfloat16), XS.astype(jnp.bfloat16)
    assert stacked_layers(f, ps, xs) == [2]
    wide = jax.tree.map(lambda a: a.astype(jnp.float32), (ps, xs))
    assert_close(with_gradients(jc.accelerate(f))(ps, xs), with_gradients(f)(*wide), 5e-2)


def with_skip(ps, xs):
    ys = layer(ps[0], xs)[1]
    return layer(ps[1], ys)[1] + ys


def turning_round(ps, xs):
    return layer(ps[1], layer(ps[0], xs)[1], reverse=True)


def from_the_final_state(ps, xs):
    h, ys = layer(ps[0], xs)
    return layer(ps[1], ys + h)


def with_both_outputs(ps, xs):
    def step(hs, x):
        lower = gru(ps[0][1], hs[0], x @ ps[0][0])
        return ([lower, gru(ps[1][1], hs[1], lower @ ps[1][0])],) * 2

    return lax.scan(step, [H, H], xs)


def with_a_highway(ps, xs):
    def step(hs, x):
        lower = gru(ps[0][1], hs[0], x @ ps[0][0])
        upper = gru(ps[1][1], hs[1], lower @ ps[1][0]) * jax.nn.sigmoid(lower)
        return [lower, upper], upper

    return lax.scan(step, [H, H], xs)


NO_STACKS = {
    "skip": with_skip,
    "turning round": turning_round,
    "final state": from_the_final_state,
    "both outputs": with_both_outputs,
    "highway": with_a_highway,
    "flipped": functools.partial(in_turn, between=lambda ys: ys[::-1]),
    "squashed": functools.partial(in_turn, between=jnp.tanh),
    "filled with 1": functools.partial(in_turn, between=lambda ys: jnp.where(MASK, ys / 0.7, 1)),
    "mask turned round": functools.partial(
        in_turn, between=lambda ys: jnp.where(MASK, 0, ys / 0.7)
    ),
    "mask of the units": functools.partial(in_turn, between=lambda ys: dropout(ys, MASK[0, 0])),
    "masked by its values": functools.partial(in_one_body, between=lambda y, _: dropout(y, y > -9)),
    "units flipped": functools.partial(in_one_body, between=lambda y, _: y[:, ::-1]),
    "no gradient": functools.partial(in_one_body, between=lambda y, _: lax.stop_gradient(y)),
}


@pytest.mark.parametrize("name", NO_STACKS)
def test_what_is_no_stack_keeps_its_meaning(name, tolerance):
    assert stacked_layers(NO_STACKS[name], weights(), XS) == [1, 1]
    check(NO_STACKS[name], weights(), XS, tolerance=tolerance, launches=2)


def test_time_and_batch_swapped_between_two_layers(tolerance):
    f = functools.partial(in_turn, between=lambda ys: ys.swapaxes(0, 1))
    check(f, weights(), normal(0, (50, 50, UNITS)), tolerance=tolerance, launches=2)


@pytest.mark.parametrize("moving", [0, 1], ids=["lower", "upper"])
@pytest.mark.parametrize("result", [0, 1], ids=["lower", "upper"])
def test_one_layer_s_gradient_of_one_final_state(moving, result, tolerance):
    def loss(p):
        ps = weights()
        return in_turn([p, ps[1]] if moving == 0 else [ps[0], p], XS)[0][result].sum()

    def both(p):
        return in_turn([p, weights()[1]] if moving == 0 else [weights()[0], p], XS)

    p, expected = weights()[moving], jax.grad(loss)(weights()[moving])
    assert_close(
        jax.grad(lambda p: jc.accelerate(both)(p)[0][result].sum())(p), expected, tolerance
    )


@pytest.mark.parametrize("axes", [(None, 0), (0, None)], ids=["inputs", "weights"])
def test_under_vmap(axes, tolerance):
    pairs = zip((weights(), XS), axes, strict=True)
    args = [a if n is None else jax.tree.map(lambda a: jnp.stack([a, -a]), a) for a, n in pairs]
    ours, stock = (with_gradients(jax.vmap(f, axes)) for f in (jc.accelerate(in_turn), in_turn))
    assert_close(ours(*args), stock(*args), tolerance)


def test_a_large_batch_stays_apart(as_on_a_gpu, always_ours):
    xs = jax.ShapeDtypeStruct((STEPS, 2048, UNITS), jnp.float32)
    assert stacked_layers(in_turn, weights(), xs) == [1, 1]


def test_explain_lists_each_scan(as_on_a_gpu):
    for f in (in_turn, jc.accelerate(in_turn)):
        assert [each.implementation for each in jc.explain(f, weights(3), XS)] == ["fused"] * 3


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dropout(0.25, deterministic=False)(nn.RNN(nn.OptimizedLSTMCell(UNITS))(x))
        return nn.RNN(nn.GRUCell(UNITS))(x, seq_lengths=np.arange(BATCH) + 40)


def test_linen(tolerance):
    x, key = XS.swapaxes(0, 1), jax.random.key(0)
    f = functools.partial(Linen().apply, rngs={"dropout": key})
    parameters = drawn_like(jax.eval_shape(Linen().init, key, x))
    assert stacked_layers(f, parameters, x) == [2]
    check(f, parameters, x, tolerance=tolerance)


def test_nnx(tolerance):
    layers = (nnx.RNN(nnx.LSTMCell(UNITS, UNITS, rngs=nnx.Rngs(n))) for n in range(2))
    graph, parameters, rest = nnx.split(nnx.Sequential(*layers), nnx.Param, ...)

    def f(parameters, x):
        return nnx.merge(graph, parameters, rest, copy=True)(x)

    assert stacked_layers(f, parameters, XS.swapaxes(0, 1)) == [2]
    check(f, parameters, XS.swapaxes(0, 1), tolerance=tolerance)


def with_cell(cell):
    def run(p, xs):
        def step(h, x):
            return (cell(h, jnp.split(x @ p[0] + p[2], 3, -1), jnp.split(h @ p[1], 3, -1)),) * 2

        return lax.scan(step, H.astype(xs.dtype), xs)

    return run


def normalised(h, from_input, from_state):
    a, b, c = map(jnp.add, from_input, from_state)
    return jnp.tanh(a - a.mean(-1, keepdims=True)) * jax.nn.sigmoid(b) + h * jax.nn.sigmoid(c) / 2


def crossed(h, from_input, from_state):
    (xa, xb, xc), (ha, hb, hc) = from_input, from_state
    return jnp.tanh(xa * jnp.tanh(hb)) * jax.nn.sigmoid(xb + hc) + jnp.tanh(xc + ha) / 2


# Each has the number of gradients that its backward pass writes for a unit.
LONE_CELLS = {
    "plain": (layer, 4),
    "resets": (functools.partial(layer, done=DONE), 4),
    "reversed": (functools.partial(layer, reverse=True), 4),
    "a reduction": (with_cell(normalised), 3),
    "gates in another order": (with_cell(crossed), 6),
}


@pytest.mark.parametrize(("run", "planes"), LONE_CELLS.values(), ids=LONE_CELLS)
def test_a_large_cell_takes_its_input_s_matmul_along(run, planes, as_if_large, monkeypatch):
    monkeypatch.setattr("jax_cudnn._dispatch._can_use_gpu", lambda: True)
    step, operands = with_gradients(jc.accelerate(run)), (*weights(1), XS)
    assert feeds_in(step, *operands) == 1
    assert gradient_planes(step, *operands) == planes


@pytest.mark.parametrize("name", LONE_CELLS)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_large_cell_keeps_its_values(name, dtype, as_if_large, tolerance):
    operands = *weights(1, dtype, widths=(20, UNITS)), XS[..., :20].astype(dtype)
    tolerance = tolerance if dtype == jnp.float32 else 6e-2
    check(LONE_CELLS[name][0], *operands, tolerance=tolerance)
