"""Loop bodies, each `(p, state, x) -> (state, y)`, and their check against `jax.lax.scan`."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import sigmoid

import jax_cudnn as jc
from benchmarks import cells
from tests.checks import assert_close, normal, reference, with_gradients

STEPS, B, H = 9, 3, 8


class Loop(NamedTuple):
    """Each of the last three is a tree of shapes, which are lists."""

    body: Any
    state: Any
    x: Any
    p: Any = None

    def operands(self, dtype="float32", steps=STEPS):
        seeds = iter(range(1000))

        def draw(tree, scale, lead=()):
            return jax.tree.map(
                lambda shape: normal(next(seeds), (*lead, *shape), dtype, scale(shape)),
                tree,
                is_leaf=lambda node: isinstance(node, list),
            )

        weights = draw(self.p, lambda shape: max(*shape, 4, 4) ** -0.5 if len(shape) > 1 else 0.3)
        return weights, draw(self.state, lambda _: 0.5), draw(self.x, lambda _: 1, (steps,))

    def run(self, scan, p, state, xs, **options):
        length = STEPS if self.x is None else None
        return scan(functools.partial(self.body, p), state, xs, length, **options)

    def check(self, tolerance, dtype="float32", steps=STEPS, **options):
        operands = self.operands(dtype, steps)
        ours = functools.partial(self.run, fused, **options)
        plain = functools.partial(self.run, jax.lax.scan, **options)
        assert jax.eval_shape(ours, *operands) == jax.eval_shape(plain, *operands)
        expected = reference(plain, *operands)
        assert_close(with_gradients(ours)(*operands), expected, tolerance)
        return jax.jit(ours), operands, expected[0]


fused = functools.partial(jc.lax.scan, implementation="fused")
CELLS, NOT_CELLS = {}, {}


def both(h):
    return h, h


def cell(state=(B, H), x=(B, H), into=CELLS, **p):
    """A tuple of sizes is one shape."""

    def as_lists(tree):
        is_shape = lambda node: isinstance(node, tuple) and all(type(n) is int for n in node)  # noqa: E731
        return jax.tree.map(list, tree, is_leaf=is_shape)

    def register(body):
        into[body.__name__] = Loop(body, *map(as_lists, (state, x, p)))

    return register


def of_benchmark(name, batch=B, hidden=H):
    each = cells.CELLS[name]._replace(hidden=hidden)
    shapes = {name: list(shape) for name, shape in each.shapes().items()}

    def body(p, state, x):
        # An sLSTM's normaliser is positive.
        state = (*state[:2], abs(state[2]), state[3]) if name == "slstm" else state
        return each.step(p, state, x @ p["w"])

    return Loop(body, ([batch, hidden],) * each.states, [batch, hidden], shapes)


CELLS |= {name: of_benchmark(name) for name in cells.CELLS}
# Normalising a few units would magnify every rounding.
CELLS["layer-norm"] = of_benchmark("layer-norm", hidden=40)
CELLS["layer-norm, of an odd width"] = of_benchmark("layer-norm", hidden=37)
CELLS["slstm, of odd heads"] = of_benchmark("slstm", hidden=12)
PAIR = (B, H), (B, H)


def lstm_update(c, i, f, g, o):
    c = sigmoid(f + 1) * c + sigmoid(i) * jnp.tanh(g)
    h = sigmoid(o) * jnp.tanh(c)
    return (h, c), h


@cell(
    PAIR,
    (B, 5),
    **{f"{m}{n}": s for n in range(4) for m, s in (("w", (5, H)), ("r", (H, H)), ("b", (H,)))},
)
def a_product_for_each_gate(p, state, x):
    gates = (x @ p[f"w{n}"] + (state[0] @ p[f"r{n}"] + p[f"b{n}"]) for n in range(4))
    return lstm_update(state[1], *gates)


@cell(PAIR, (B, 5), w=(5 + H, 4 * H), b=(4 * H,))
def one_product_over_a_concatenation(p, state, x):
    gates = jnp.concatenate([x, state[0]], -1) @ p["w"] + p["b"]
    return lstm_update(state[1], *jnp.split(gates, 4, -1))


@cell(((H,), (H,)), (5,), w=(4 * H, 5), r=(4 * H, H), b=(4 * H,))
def no_batch_and_the_matrix_first(p, state, x):
    return lstm_update(state[1], *jnp.split(p["w"] @ x + p["r"] @ state[0] + p["b"], 4))


@cell(((H, B), (H, B)), (4, H, B), r=(4, H, H))
def the_batch_last(p, state, x):
    return lstm_update(state[1], *(x + jnp.einsum("gij,jb->gib", p["r"], state[0])))


@cell((B, 2 * H), (B, H, 4), r=(H, 4 * H))
def packed_states_and_interleaved_gates(p, state, x):
    gates = x + (state[:, :H] @ p["r"]).reshape(B, H, 4)
    state, h = lstm_update(state[:, H:], *(gates[..., n] for n in range(4)))
    return jnp.concatenate(state, -1), h


@cell(((B, 3), (B, H)), (B, 4 * H), r=(3, 4 * H), out=(H, 3), peep=(H,))
def a_projection_and_a_peephole(p, state, x):
    i, f, g, o = jnp.split(x + state[0] @ p["r"], 4, -1)
    (h, c), _ = lstm_update(state[1], i, f + p["peep"] * state[1], g, o)
    return (h @ p["out"], c), c


@cell((2, B, H), (2, B, 3 * H), r=(H, 3 * H), b=(3 * H,))
def a_gru_with_two_batch_axes(p, h, x):
    (xr, xz, xn), (hr, hz, hn) = (jnp.split(each, 3, -1) for each in (x, h @ p["r"] + p["b"]))
    z = sigmoid(xz + hz)
    return both((1 - z) * jnp.tanh(xn + sigmoid(xr + hr) * hn) + z * h)


@cell((B, 2, H), (B, 2, H), r=(2, H, H), gain=(2, H))
def heads_with_their_own_norm(p, h, x):
    u = jnp.einsum("bki,kij->bkj", h, p["r"]) + x
    return both(u * jax.lax.rsqrt((u * u).mean(-1, keepdims=True) + 0.1) * p["gain"])


@cell((B, 40), (B, 40), blocks=(8, 10, 10), dense=(40, 40))
def heads_that_a_norm_and_a_product_join(p, h, x):
    parts = (each.reshape(B, 8, 5) for each in (h, jax.nn.silu(x + h @ p["dense"])))
    gates = jnp.einsum("bki,kij->bkj", jnp.concatenate(list(parts), -1), p["blocks"])
    z, n = (each.reshape(B, 40) for each in jnp.split(gates, 2, -1))
    return both(h + sigmoid(z) * (jnp.tanh(jax.nn.standardize(n)) - h))


@cell((B, 2 * H), (B, 2 * H), a=(H, H), b=(H, H))
def heads_written_out(p, h, x):
    return both(jnp.tanh(x + jnp.concatenate([h[:, :H] @ p["a"], h[:, H:] @ p["b"]], -1)))


@cell(x=((B, H), (B,), (B,)), r=(H, H), start=(H,))
def resets_and_masks(p, h, inputs):
    x, done, valid = inputs
    h = jnp.where(done[:, None] > 0.5, p["start"], h)
    new, valid = jnp.tanh(x + h @ p["r"]), valid[:, None] > -0.5
    return jnp.where(valid, new, h), jnp.where(valid, new, 0)


@cell(x=((B, H), (B, 1), (), (H,)), r=(H, H), tau=(), drop=(B, H), each=(B, 1))
def every_kind_of_constant_and_input(p, h, inputs):
    x, of_sequence, of_step, of_unit = inputs
    u = (h * p["drop"] * of_sequence * x) @ p["r"] * of_unit + of_step
    return both(h * p["tau"] + p["each"] * jnp.tanh(u))


@cell(x=(B, 5), w=(5 + H, H), scale=(5 + H,))
def work_on_a_concatenation(p, h, x):
    return both(jnp.tanh((jnp.sin(jnp.concatenate([h, x], -1)) * p["scale"]) @ p["w"]))


@cell(PAIR, a=(H, H), b=(H, H))
def two_states_that_share_a_sum(p, state, x):
    h = jnp.tanh(x + jnp.concatenate(state, -1) @ jnp.concatenate([p["a"], p["b"]]))
    return (h, 0.5 * state[1] + h), state[1]


@cell(r=(H, H))
def a_norm_before_the_product(p, h, x):
    return both(0.5 * h + jax.nn.gelu(jax.nn.standardize(h) @ p["r"] + x))


@cell((B, 7), (B, 7), r=(7, 7))
def a_softmax_and_a_minimum(p, h, x):
    u = h @ p["r"] + x
    return jax.nn.softmax(u) + 0.3 * (u - u.min(-1, keepdims=True)), u.max(-1)


@cell()
def a_maximum_with_ties_and_no_product(p, h, x):
    u = jnp.where(x > 0, h[:, :] * 0 + 1, 0.5 * jnp.tanh(h)) + (h - jax.lax.stop_gradient(h))
    return both(0.5 * u.max(-1, keepdims=True) * x + 0.1 * h)


@cell((B, 2, 5), (B, 2, 5), u=(5,))
def no_product(p, h, x):
    return both(jax.nn.relu(x + p["u"] * h))


@cell((), (), a=())
def a_scalar(p, h, x):
    return both(jnp.tanh(p["a"] * h + x))


@cell(x=None, r=(H, H))
def no_inputs_and_no_outputs(p, h, _):
    return jnp.tanh(h @ p["r"]) + 0.9 * h, None


@jax.custom_vjp
def surrogate(v, threshold):
    return (v > threshold).astype(v.dtype)


def _surrogate_pullback(kept, ds):
    dv = ds / (1 + abs(kept[0] - kept[1])) ** 2
    return dv, -dv.sum(0)


surrogate.defvjp(lambda *given: (surrogate(*given), given), _surrogate_pullback)


@cell(r=(H, H), threshold=(H,))
def a_surrogate_before_the_product(p, v, x):
    s = surrogate(v, p["threshold"])
    return 0.8 * v + x + s @ p["r"] - jax.lax.stop_gradient(s), s


clip_gradient = jax.custom_vjp(lambda x: x)
clip_gradient.defvjp(lambda x: (x, None), lambda _, dx: (jnp.clip(dx, -0.3, 0.3),))


masked_gradient = jax.custom_vjp(lambda w: w)
masked_gradient.defvjp(lambda w: (w, w), lambda w, dw: (jnp.where(w > 0, 2 * dw, 0),))


@cell(r=(H, H))
def a_constant_s_linear_rule(p, h, x):
    return both(jnp.tanh(x + h @ masked_gradient(p["r"])))


@cell(r=(H, H), q=(H, H))
def a_rule_that_is_not_linear(p, h, x):
    h = clip_gradient(h)
    u = clip_gradient(jnp.tanh(x + h @ p["r"]))
    return h * 0.5 + u + jnp.tanh(u @ p["q"]), (u, clip_gradient(u))


@cell(x=(B, 4), w=(8 + H, H), context=(B, 4))
def a_rule_that_is_not_linear_over_a_concatenation(p, h, x):
    u = clip_gradient(jnp.concatenate([p["context"], x, h], -1))
    return both(jnp.tanh(u @ p["w"]) + jnp.tanh(u @ p["w"][::-1]))


@cell(r=(H, H), w=(H, H))
def clipped_constants_in_control_flow_around_the_cell(p, h, x):
    def product(v):
        return v @ clip_gradient(p["w"])

    h = jnp.tanh(jax.lax.cond(p["r"][0, 0] < 9, product, jnp.sin, x) + h @ p["r"])
    return h, jax.lax.map(product, h)


decayed_scaling = jax.custom_vjp(lambda x, w: x * w)
decayed_scaling.defvjp(lambda x, w: (x * w, w), lambda w, dy: (dy * w, 0.1 * w))


@cell(r=(H, H), w=(H,))
def a_rule_that_adds_to_a_constant_s_gradient_at_each_step(p, h, x):
    return both(jnp.tanh(decayed_scaling(x, p["w"]) + h @ p["r"]))


@cell(r=(H, H))
def stages_that_no_gradient_reaches(p, h, x):
    steep = jnp.sqrt(jnp.square(jnp.where(x > 0, h, 0)))
    gain = jnp.where(steep.sum(-1, keepdims=True) > 99, 0.5, 1)
    return both(gain * jnp.tanh(h + x + jax.lax.stop_gradient(steep @ p["r"])))


@cell(x=((B, H), (B,)), r=(H, H), peep=(H,), gate=(H, 1))
def products_that_need_no_matrix(p, h, inputs):
    u = jnp.einsum("bh,h->bh", h, p["peep"]) + jnp.einsum("bh,b->bh", h @ p["r"], inputs[1])
    length = jnp.sqrt(1 + jnp.einsum("bh,bh->b", h, h))[:, None]
    return both(sigmoid(h @ p["gate"]) * h / length + jnp.tanh(u + inputs[0]))


@cell(r=(H, 2 * H))
def a_mapped_cond_flags_and_a_dynamic_slice(p, h, x):
    h = jax.vmap(lambda h, x: jax.lax.cond(x[0] > 0, jnp.zeros_like, lambda h: h, h))(h, x)
    is_far = abs(h) + x > 1.7
    gain = jnp.where(is_far.any(-1, keepdims=True), 0.5, 1) + (~is_far).all(-1, keepdims=True)
    return both(gain * jnp.tanh(x + jax.lax.dynamic_slice_in_dim(h @ p["r"], 99, H, 1)))


@cell(r=(H, H))
def the_highest_precision(p, h, x):
    return both(jnp.tanh(x + jnp.dot(h, p["r"], precision="highest")))


@cell(r=(H, H))
def nested_jit_and_checkpoint(p, h, x):
    inner = jax.jit(lambda h: jax.checkpoint(lambda h: jnp.tanh(h @ p["r"]))(h))
    return both(inner(inner(h) + x))


@cell((*PAIR, (B, H), ()), a=(H, H), b=(H, H), c=(H, H), out=(H, 3))
def a_stack_a_delay_and_a_running_loss(p, state, x):
    lower = jnp.tanh(x - state[2] + state[0] @ p["a"])
    upper = jnp.tanh(lower @ p["b"] + state[1] @ p["c"])
    logits = jax.nn.log_softmax(upper @ p["out"])
    return (lower, upper, x, state[3] + logits[:, 0].sum()), (jnp.sort(logits), state[0], p["a"][0])


wave = jax.custom_jvp(lambda x: (jnp.sin(x), jnp.cos(x)))
wave.defjvp(lambda x, dx: (wave(*x), (dx[0] * 0.5, dx[0] * wave(*x)[0])))


@cell(r=(H, H))
def a_rule_with_two_results_and_jax_s_own(p, h, x):
    a, b = wave(h @ p["r"] + x)
    return both(jax.nn.gelu(a, approximate=False) + jax.nn.squareplus(b) * jax.nn.soft_sign(h) / 2)


@cell((2, B, H), r=(2, H, H))
def a_stack_in_one_array(p, state, x):
    lower = jnp.tanh(x + state[0] @ p["r"][0])
    upper = jnp.tanh(lower + state[1] @ p["r"][1])
    return jnp.stack([lower, upper]), upper


@cell(((3, B, H), (3, B, H), (B, H)), w=(3, H, 4 * H), r=(3, H, 4 * H))
def three_layers_in_arrays(p, state, x):
    hs, cs, total = state
    outputs = []
    for n, h in enumerate(hs):
        (x, c), _ = lstm_update(cs[n], *jnp.split(x @ p["w"][n] + h @ p["r"][n], 4, -1))
        cs = cs.at[n].set(c)
        outputs.append(x)
    return (jnp.array(outputs), cs, 0.5 * total + x), (x, hs, cs)


def not_a_cell(reason, **p):
    """With no reason, it is fused all the same. Equal sizes keep its axes from telling."""

    def register(body):
        cell((H, H), (H, H), NOT_CELLS, r=(H, H), **p)(body)
        NOT_CELLS[body.__name__] = NOT_CELLS[body.__name__], reason

    return register


def simply(name, reason, function):
    def body(p, h, x):
        return both(jnp.tanh(x + function(h, p["r"], x)))

    body.__name__ = name
    not_a_cell(reason)(body)


simply("a roll of the units", None, lambda h, r, x: h + jnp.roll(h @ r, 1, 1))
simply("a roll into the product", None, lambda h, r, x: jnp.roll(h, 1, 1) @ r)
simply("a roll with no product", None, lambda h, r, x: jnp.roll(h, 1, 1))
simply("a roll of the batch", None, lambda h, r, x: jnp.roll(h, 1, 0) @ r + h)
simply("a reversal", None, lambda h, r, x: h[:, ::-1] @ r)
simply("a gather", None, lambda h, r, x: h[:, np.arange(H) * 3 % H] @ r)
simply("a transpose", None, lambda h, r, x: h.T @ r)
simply("a channel shuffle", None, lambda h, r, x: h.reshape(H, 2, -1).mT.reshape(H, H))
simply("a batch norm", None, lambda h, r, x: (h - h.mean(0)) @ r)
simply("products on both sides", None, lambda h, r, x: r @ h @ r)
simply("attention", None, lambda h, r, x: h @ h.T @ r / H)
simply("a matrix from the input", None, lambda h, r, x: h @ x / H)
simply("a sort", None, lambda h, r, x: jnp.sort(h) @ r)
simply("a running sum", None, lambda h, r, x: jnp.cumsum(h, 1) @ r / H)
simply("a cond", None, lambda h, r, x: jax.lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, h))
simply("an argmax", None, lambda h, r, x: jax.nn.one_hot(h.argmax(1), H) @ r)
simply("a dot algorithm", "precision", lambda h, r, x: jnp.dot(h, r, precision="BF16_BF16_F32"))
simply("a cast to six bits", "float6", lambda h, r, x: h.astype(jnp.float6_e2m3fn).astype(h.dtype))
simply("five products", None, lambda h, r, x: h @ r @ r @ r @ r @ r)
simply("a print", "effect", lambda h, r, x: jax.debug.print("") or h @ r)
simply("a clipped constant", "not linear", lambda h, r, x: h @ clip_gradient(r))
simply(
    "a clipped constant in a cond",
    "not linear",
    lambda h, r, x: h @ jax.lax.cond(r[0, 0] > 9, jnp.sin, clip_gradient, r),
)
simply("a clipped mean", None, lambda h, r, x: clip_gradient(h.mean(1))[:, None])

normalise_gradient = jax.custom_vjp(lambda x: x)
normalise_gradient.defvjp(lambda x: (x, None), lambda _, dx: (dx / jnp.linalg.norm(dx),))
simply("a rule over all units", None, lambda h, r, x: normalise_gradient(h) @ r)

squeeze = jax.custom_jvp(lambda x: x[0])
squeeze.defjvps(lambda dx, _, x: dx[0])
simply("a rule that drops an axis", None, lambda h, r, x: squeeze(h[None]) @ r)

decay = jax.custom_vjp(lambda w: w)
decay.defvjp(lambda w: (w, w), lambda w, dw: (dw + 0.01 * w,))
simply("a rule that adds to a constant's", "not linear", lambda h, r, x: h @ decay(r))
