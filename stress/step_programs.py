"""Random steps: small states, deep cells, and cells that only a rescheduled loop can take.

A step is a chain of links. Each maps vectors to vectors, along the last axis, and keeps their
values near 1, so that rounding errors don't grow with the steps.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stress.dice import Dice

Arrays = dict[str, Any]
# It takes the vectors, and all parameters, inputs and states by name. It may replace a state.
Link = Callable[[Any, Arrays], Any]
BATCHINGS = "none", "by hand", "by hand", "vmap of the step", "vmap inside", "vmap outside"
BATCHES, LENGTHS = (1, 2, 3, 5, 11, 37), (4, 5, 7, 8, 12, 13, 17, 33)
WIDTHS = 3, 8, 17, 24, 31, 32, 33, 40, 50, 64, 65, 90, 130


@dataclasses.dataclass(frozen=True)
class Operand:
    role: str  # "parameter", "input" or "state"
    shape: tuple[int, ...]  # for one step of one sequence
    scale: float = 1.0
    is_shared: bool = False  # by all sequences


class Draft:
    """A program's choices and operands, which grow as its links are drawn."""

    def __init__(self, dice: Dice, *dtypes: str) -> None:
        self.dice, self.choices = dice, dict[str, Any]()
        self.operands: dict[str, Operand] = {}
        self.links: list[Link] = []
        self.names: list[str] = []
        self.whole_states: set[str] = set()  # those that aren't floats
        self.dtype = self.choose("dtype", *dtypes)
        self.is_coarse = "16" in self.dtype and self.choose("float32 inside", False, True) is False
        self.batching = self.choose("batching", *BATCHINGS)
        self.batch = self.choose("batch", *BATCHES) if self.batching != "none" else 1
        self.axis = self.choose("batch axis", 0, 0, 1, -1)
        self.steps = self.choose("steps", *LENGTHS)
        self.reverse = self.choose("reverse", False, False, True)
        self.used = self.choose("results", "both", "both", "last", "outputs")
        self.fixed = self.choose("no gradient for", *[None] * 3, "parameter", "input", "state")
        self.skips = self.choose("skips", *[None] * 4, "all", "each")
        self.checkpoints = self.choose("checkpoint", False, False, False, True)
        by_step = self.batching in ("by hand", "vmap of the step")
        self.has_total = by_step and self.choose("total", False, False, True)
        self.width, self.is_named = 0, False

    def choose(self, name: str, *options: Any) -> Any:
        self.choices[name] = self.dice.pick(*options)
        return self.choices[name]

    def new(self, role: str, *shape: int, scale: float = 1.0, shared: bool | None = None) -> str:
        if shared is None:
            shared = role != "state" and self.dice.pick(True, role == "parameter", False)
        name = f"{role} {len(self.operands)}"
        self.operands[name] = Operand(role, shape, scale, shared)
        return name

    def weights(self, *shape: int, terms: int) -> str:
        return self.new("parameter", *shape, scale=1.5 / math.sqrt(terms), shared=True)

    def add(self, *makers: Callable[["Draft"], Link]) -> None:
        """Adds a link from one of these, which may leave its details in `names`."""
        maker = self.dice.pick(*makers)
        self.names.append(maker.__name__)
        self.links.append(maker(self))

    def variant(self, options: dict[str, Any]) -> Any:
        name = self.dice.pick(*options)
        self.names[-1] += f" [{name}]"
        return options[name]

    def start(self, width: int) -> None:
        self.width = self.choices["width"] = width
        self.operands["h"] = Operand("state", (width,))
        self.operands["x"] = Operand("input", (width,))
        if self.skips:
            self.operands["skip"] = Operand("input", (), is_shared=self.skips == "all")

    def step(self, given: Arrays) -> tuple[Arrays, Any]:
        """The new states and the output, of one sequence or of a batch along the first axis."""
        states = [name for name in given if self.is_state(name)]

        def cell(given: Arrays) -> tuple[Arrays, Any]:
            env = dict(given)
            v = 0.5 * env["h"] + env["x"]
            for link in self.links:
                v = link(v, env)
            env["h"] = jnp.tanh(v) if v.shape == env["h"].shape else env["h"]
            return {name: env[name] for name in states}, v

        def skipped(given: Arrays) -> tuple[Arrays, Any]:
            return {name: given[name] for name in states}, jnp.zeros_like(given["h"])

        def either(given: Arrays) -> tuple[Arrays, Any]:
            return lax.cond(given["skip"] > 0.4, skipped, cell, given)

        if self.skips == "each" and given["h"].ndim > 1:
            return jax.vmap(either, (self.axes(given, 0),))(given)
        return (either if self.skips else cell)(given)

    def is_state(self, name: str) -> bool:
        return name in self.whole_states or self.operands[name].role == "state"

    def axes(self, arrays: Arrays, axis: int) -> dict[str, int | None]:
        """Where the batch axis is, in one step of each array."""
        return {name: self.axis_of(name, axis) for name in arrays}

    def axis_of(self, name: str, axis: int) -> int | None:
        if name in self.whole_states:
            return 0
        operand = self.operands[name]
        rank = len(operand.shape)
        return None if operand.is_shared else rank if axis < 0 else min(axis, rank)

    def each(self, function: Callable[..., Any], *names: str) -> Link:
        """A link from a function of one sequence's vector and operands."""

        def link(v: Any, env: Arrays) -> Any:
            axes = 0, *(self.axis_of(name, 0) for name in names)
            mapped = jax.vmap(function, axes) if v.ndim > 1 else function
            return mapped(v, *(env[name] for name in names))

        return link


def _whole(x: Any, low: int, high: int) -> Any:
    """Integers in this range, from values in ±1. Every dtype rounds them alike."""
    return low + jnp.floor(64 * x).astype(jnp.int32) % (high - low)


def move(d: Draft) -> Link:
    n, shift = d.width, d.dice.pick(1, 1, 2, -1)
    order, half = d.dice.rng.integers(n, size=n, dtype=np.int32), n // 2
    moved = d.variant(
        {
            "roll": lambda v: jnp.roll(v, shift, -1),
            "flip": lambda v: v[..., ::-1],
            "delay line": lambda v: jnp.concatenate([v.mean(-1, keepdims=True), v[..., :-1]], -1),
            "pad": lambda v: jnp.pad(v[..., 1:], [(0, 0)] * (v.ndim - 1) + [(0, 1)]),
            "constant indices": lambda v: v[..., order],
            "strides": lambda v: jnp.concatenate([v[..., 1::2], v[..., ::2]], -1),
            "set a slice": lambda v: v.at[..., :half].set(v[..., n - half :] ** 2 / 4),
            "set one": lambda v: v.at[..., half].add(v[..., 0]),
            "cumsum": lambda v: lax.cumsum(v, v.ndim - 1, shift < 0) / n,
            "diff": lambda v: jnp.diff(v, prepend=0) / 2,
            "triangle": lambda v: jnp.tril(v[..., None] * jnp.cos(v[..., None, :])).mean(-2),
        }
    )
    return lambda v, _: 0.3 * v + 0.7 * moved(v)


def pointwise(d: Draft) -> Link:
    a = d.new(d.dice.pick("parameter", "parameter", "input"), d.dice.pick(d.width, d.width, 1))
    functions = {
        "gate": lambda v, a: jax.nn.sigmoid(a + v) * v,
        "sine": lambda v, a: jnp.sin(v + a),
        "softplus": lambda v, a: jax.nn.softplus(v * a) - 0.5,
        "gelu": lambda v, a: jax.nn.gelu(v + a, approximate=False),
        "quotient": lambda v, a: (v + a) / (1.5 + v**2),
        "power": lambda v, a: (1 + v**2) ** (0.4 * a) - 1,
        "angle": lambda v, a: jnp.arctan2(v, 2 + a),
        "logaddexp": lambda v, a: jnp.logaddexp(v, a) - 1,
        "root": lambda v, a: v * lax.rsqrt(1 + (v - a) ** 2),
        "logs": lambda v, a: jnp.log1p(v**2) / 2 + jnp.expm1(a) / 2,
    }
    # A slope that jumps would jump elsewhere after a 16-bit rounding.
    kinks = {
        "bucket": lambda v, a: jnp.where(v > a, 0.5 * (v + a), v),
        "clip": lambda v, a: jnp.clip(v, a - 1, 0.7),
        "abs": lambda v, a: jnp.abs(v - a) - 0.5,
        "relu": lambda v, a: jax.nn.relu(v + a) - 0.1 * v,
    }
    function = d.variant(functions if d.is_coarse else functions | kinks)
    return lambda v, env: function(v, env[a])


def across(d: Draft) -> Link:
    functions = {
        "softmax": lambda v: jax.nn.softmax(v) + 0.5 * v,
        "log softmax": lambda v: 0.5 * (jax.nn.log_softmax(v) + math.log(v.shape[-1])),
        "layer norm": lambda v: jax.nn.standardize(v, epsilon=0.5),
        "rms norm": lambda v: v * lax.rsqrt(jnp.mean(v**2, -1, keepdims=True) + 0.5),
        "product": lambda v: v * jnp.prod(jnp.cos(v[..., :3]), -1, keepdims=True),
    }
    kinks = {"maximum": lambda v: v - 0.5 * v.max(-1, keepdims=True)}
    function = d.variant(functions if d.is_coarse else functions | kinks)
    return lambda v, _: function(v)


def index(d: Draft) -> Link:
    n, part = d.width, (d.width + 1) // 2
    at, table = d.new("input", 3), d.new("parameter", 5, n)
    mode = d.dice.pick(None, "clip", "fill")
    options = {"mode": mode} | ({"fill_value": 0.25} if mode == "fill" else {})
    function = d.variant(
        {
            f"one, {mode}": lambda v, i, _: v + v.at[i[0]].get(**options),
            f"several, {mode}": lambda v, i, _: v + v.at[i].get(**options).mean(),
            f"a table's row, {mode}": lambda v, i, t: v + t.at[i[0]].get(**options),
            f"a table's entry, {mode}": lambda v, i, t: v + t.at[i[0], i[1]].get(**options),
            "slice": lambda v, i, _: v + lax.dynamic_slice(v, i[:1], (part,)).mean(),
            "update": lambda v, i, _: lax.dynamic_update_slice(v, jnp.sin(v[:part]), i[:1]),
            "roll": lambda v, i, _: v + jnp.roll(v, i[0]),
            f"set, {mode}": lambda v, i, _: v.at[i[0]].set(v.mean(), mode=mode),
            f"add, {mode}": lambda v, i, _: v.at[i].add(jnp.sin(v[0]), mode=mode),
            "one hot": lambda v, i, _: v + jax.nn.one_hot(i[0], n, dtype=v.dtype),
        }
    )
    return d.each(lambda v, i, t: 0.6 * function(v, _whole(i, -n - 2, n + 3), t), at, table)


def changing_product(d: Draft) -> Link:
    n = d.width
    m = d.new(d.dice.pick("input", "input", "parameter"), n, n, scale=n**-0.5)
    functions = {
        "vector": lambda v, m: (m @ v[..., None])[..., 0],
        "matrices": lambda v, m: (m @ jnp.sin(v[..., None] * v[..., None, :] + m)).mean(-1),
        "crf": lambda v, m: jax.nn.logsumexp(v[..., None] + m, -2) - math.log(n),
    }

    def viterbi(v: Any, m: Any) -> Any:
        # On a CPU, XLA's gradient of a computed maximum can be NaN, so this one goes by its index.
        scores = jnp.sin(v)[..., None] + m
        chosen = jnp.take_along_axis(scores, scores.argmax(-2, keepdims=True), -2)[..., 0, :]
        return chosen - m.max(-2)

    kinks = {"viterbi": viterbi}
    function = d.variant(functions if d.is_coarse else functions | kinks)
    return lambda v, env: 0.3 * v + 0.7 * function(v, env[m])


def factorization(d: Draft) -> Link:
    k = min(d.width, d.dice.pick(1, 2, 2, 3, 3, 4, 5, 8))
    m, order = d.new(d.dice.pick("input", "parameter"), k, k), np.int32(d.dice.rng.permutation(k))
    linalg, scipy = jnp.linalg, jax.scipy.linalg

    def general(a: Any) -> Any:
        """Its largest entries are off the diagonal, so it needs pivots."""
        return (a / k + 2 * jnp.eye(k, dtype=a.dtype))[order]

    def definite(a: Any) -> Any:
        return a @ a.T / k + jnp.eye(k, dtype=a.dtype)

    function = d.variant(
        {
            f"cholesky {k}": lambda a, b: linalg.cholesky(definite(a)) @ b / 2,
            f"cho_solve {k}": lambda a, b: scipy.cho_solve(scipy.cho_factor(definite(a)), b),
            f"triangular {k}": lambda a, b: scipy.solve_triangular(definite(a), b, 1, k % 2 > 0),
            f"solve {k}": lambda a, b: linalg.solve(general(a), b),
            f"inv {k}": lambda a, b: b @ linalg.inv(general(a)),
            f"slogdet {k}": lambda a, b: b + math.prod(linalg.slogdet(general(a))) / k,
            f"det {k}": lambda a, b: b * linalg.det(general(a) / 2) / 2,
        }
    )

    def factorize(v: Any, m: Any) -> Any:
        # JAX factorizes nothing in 16 bits.
        b = v[:k].astype(jnp.promote_types(v.dtype, "float32"))
        return jnp.concatenate([function(jnp.sin(m + b), b).astype(v.dtype), v[k:]])

    return d.each(factorize, m)


def best(d: Draft) -> Link:
    scores, find = d.new("input", d.width), d.variant({"max": jnp.argmax, "min": jnp.argmin})

    def link(v: Any, env: Arrays) -> Any:
        # Coarse scores have ties, of which the first must win.
        key = jnp.floor(2 * env[scores]) + jnp.zeros_like(v) if d.is_coarse else v + env[scores]
        at = find(key, -1, keepdims=True)
        return 0.5 * (v + jnp.take_along_axis(v, at, -1)) + at.astype(v.dtype) / v.shape[-1]

    return link


def counter(d: Draft) -> Link:
    d.whole_states.add("count")
    x = d.new("input")
    advance = d.variant(
        {
            "by one": lambda n, _: n + 1,
            "with resets": lambda n, i: jnp.where(i > 4, 0, n + 1),
            "remainder": lambda n, i: (n * 5 - i) % 13 - n // 3,
            "bits": lambda n, i: ((n << 3) ^ (n >> 1) ^ i) & 1023,
            "overflow": lambda n, i: n * 1103515245 + i,
        }
    )

    def link(v: Any, env: Arrays) -> Any:
        env["count"] = advance(env["count"], _whole(env[x], -7, 8))
        return v * (1 - (env["count"] % 7).astype(v.dtype) / 8)[..., None]

    return link


def noise(d: Draft) -> Link:
    d.whole_states.add("key")
    random, shape = jax.random, (d.width,)
    # The reference must draw the same bits, so each draw names its dtype. A normal's last bit
    # differs between libraries, so it needs all the digits that are judged.
    judged = "float64" if d.dtype == "float64" else "float32"
    sample = d.variant(
        {
            "normal": lambda key: random.normal(key, shape, judged),
            "uniform": lambda key: random.uniform(key, shape, "float32"),
            "dropout": lambda key: random.bernoulli(key, np.float32(0.7), shape),
            "integers": lambda key: random.randint(key, shape, -1, 2, "int32"),
            "categorical": lambda key: random.categorical(key, jnp.zeros(3, "float32"))[None],
        }
    )
    advance = d.dice.pick(random.split, lambda key: (random.fold_in(key, 7), key))

    def draw(_: Any, key: Any) -> Any:
        key, own = advance(key)
        return key, sample(own)

    def link(v: Any, env: Arrays) -> Any:
        env["key"], drawn = d.each(draw, "key")(v, env)
        return 0.7 * v + 0.3 * jax.nn.sigmoid(v) * drawn.astype(v.dtype)

    return link


def memory(d: Draft) -> Link:
    """A further state, which the link reads a step late."""
    kept = d.new("state", d.width)
    update = d.variant({"delay": lambda _, v: v, "average": lambda old, v: 0.8 * old + 0.2 * v})

    def link(v: Any, env: Arrays) -> Any:
        old = env[kept]
        env[kept] = update(old, v)
        return 0.6 * v + 0.4 * old

    return link


def branch(d: Draft) -> Link:
    which, count = d.new("input"), d.variant({"cond": 2, "switch": 3})
    for _ in range(count):
        d.add(*((move, pointwise, across) if d.width < 17 else (pointwise, square)))
    links = [d.links.pop() for _ in range(count)]
    names = list(d.operands)

    def choose(v: Any, *arrays: Any) -> Any:
        env = dict(zip(names, arrays, strict=True))
        if count == 2:
            return lax.cond(env[which] > 0, links[0], links[1], v, env)
        return lax.switch(_whole(env[which], -1, 4), links, v, env)

    if d.operands[which].is_shared:
        return lambda v, env: choose(v, *(env[name] for name in names))
    return d.each(choose, *names)


def inner_loop(d: Draft) -> Link:
    turns = d.variant({"2": 2, "3": 3, "5": 5})
    d.add(move, pointwise)
    inner = d.links.pop()
    return lambda v, env: lax.fori_loop(
        0, turns, lambda i, u: 0.6 * u + 0.3 * inner(u, env) + jnp.asarray(i, u.dtype) / 16, v
    )


@jax.custom_vjp
def _halves_gradient(v: Any) -> Any:
    return jnp.sin(v)


_halves_gradient.defvjp(lambda v: (jnp.sin(v), v), lambda v, g: (0.5 * g * jnp.cos(v),))


@jax.custom_jvp
def _has_another_slope(v: Any) -> Any:
    return jnp.tanh(v)


_has_another_slope.defjvps(lambda t, _, v: t / (1 + v**2))


def custom_rule(d: Draft) -> Link:
    function = d.variant(
        {
            "vjp": _halves_gradient,
            "jvp": _has_another_slope,
            "stop_gradient": lambda v: 0.5 * v + 0.5 * lax.stop_gradient(jnp.sin(v)),
            "checkpoint": jax.checkpoint(jnp.sin),
        }
    )
    return lambda v, _: function(v)


def dense(d: Draft, width: int = 0) -> Link:
    n, m = d.width, width or d.dice.pick(*WIDTHS)
    d.width, is_transposed = m, d.variant({f"to {m}": False, f"to {m}, transposed": True})
    w, b = d.weights(*(m, n) if is_transposed else (n, m), terms=n), d.new("parameter", m)
    spelling = "oi,...i->...o" if is_transposed else "io,...i->...o"
    if d.dice.pick(False, True):
        return lambda v, env: jnp.tanh(jnp.einsum(spelling, env[w], v) + env[b])
    return lambda v, env: jnp.tanh(v @ (env[w].T if is_transposed else env[w]) + env[b])


def square(d: Draft) -> Link:
    return dense(d, d.width)


def twice(d: Draft) -> Link:
    n = d.width
    m = d.variant({"tied": d.dice.pick(*WIDTHS), "midpoint": 0})
    w = d.weights(n, m or n, terms=max(n, m))
    if m:
        return lambda v, env: jnp.tanh(v @ env[w]) @ env[w].T
    return lambda v, env: 0.6 * v + 0.5 * jnp.tanh((v + 0.5 * jnp.tanh(v @ env[w])) @ env[w])


def heads(d: Draft) -> Link:
    count = next((k for k in (4, 3, 2, 5) if d.width % k == 0), 1)
    size = d.width // count
    w = d.weights(count, size, size, terms=size)

    def link(v: Any, env: Arrays) -> Any:
        parts = jnp.einsum("...hi,hio->...ho", v.reshape(*v.shape[:-1], count, size), env[w])
        return (parts * jax.nn.softmax(parts) + jnp.tanh(parts)).reshape(v.shape) / 2

    return link


def gru(d: Draft) -> Link:
    n, m = d.width, d.dice.pick(*WIDTHS[:-2])
    d.width, h = d.variant({f"of {m}": m}), d.new("state", m)
    w, r = d.weights(n, 3 * m, terms=n), d.weights(m, 3 * m, terms=m)

    def link(v: Any, env: Arrays) -> Any:
        (a, b, c), (e, f, g) = jnp.split(v @ env[w], 3, -1), jnp.split(env[h] @ env[r], 3, -1)
        env[h] += jax.nn.sigmoid(a + e) * (jnp.tanh(c + jax.nn.sigmoid(b + f) * g) - env[h])
        return env[h]

    return link


def latent(d: Draft) -> Link:
    n, m = d.width, d.dice.pick(2, 3, 5, 8)
    d.width, w, drawn = m, d.weights(n, 2 * m, terms=n), d.new("input", m)

    def link(v: Any, env: Arrays) -> Any:
        mean, spread = jnp.split(v @ env[w], 2, -1)
        return mean + jax.nn.softplus(spread) * env[drawn]

    return link


def convolution(d: Draft) -> Link:
    channels, size = d.dice.pick(2, 4, 6), d.dice.pick(3, 4, 5)
    rank, window = d.dice.pick(1, 2), d.dice.pick(1, 2, 3)
    groups, dilation = d.dice.pick(1, 1, 2, channels), d.dice.pick(1, 1, 2)
    stride = d.variant({"stride 1": 1, "stride 2": 2})
    image = *[size] * rank, channels
    enter, shape = dense(d, math.prod(image)), (*[window] * rank, channels // groups, channels)
    w, d.width = (
        d.weights(*shape, terms=math.prod(shape[:-1])),
        channels * (-(-size // stride)) ** rank,
    )
    layout = ("NWC", "WIO", "NWC") if rank == 1 else ("NHWC", "HWIO", "NHWC")

    def link(v: Any, env: Arrays) -> Any:
        images = enter(v, env).reshape(-1, *image)
        found = lax.conv_general_dilated(
            images, env[w], [stride] * rank, "SAME", None, [dilation] * rank, layout, groups
        )
        return jnp.tanh(found).reshape(*v.shape[:-1], -1)

    return link


def embedding(d: Draft) -> Link:
    table, token = d.weights(23, d.width, terms=2), d.new("input")
    if d.variant({"of an input": False, "of the best unit": not d.is_coarse}):
        return lambda v, env: 0.7 * v + env[table][v.argmax(-1)]
    return lambda v, env: 0.7 * v + env[table][_whole(env[token], -25, 26)]


def attention(d: Draft) -> Link:
    n = d.width
    source, w = d.new("parameter", d.dice.pick(3, 9, 20), n), d.weights(n, n, terms=n)

    def link(v: Any, env: Arrays) -> Any:
        scores = jnp.einsum("...i,...si->...s", v, env[source] @ env[w]) / math.sqrt(n)
        return 0.5 * v + jnp.einsum("...s,...si->...i", jax.nn.softmax(scores), env[source])

    return link


def wide(d: Draft) -> Link:
    return dense(d, d.dice.pick(257, 600, 1100))


def small_state(dice: Dice) -> Draft:
    d = Draft(dice, *["float32"] * 4, "float64", "float64", "bfloat16", "float16")
    d.start(dice.pick(2, 3, 4, 5, 5, 6, 7, 8, 9, 13))
    d.add(move, index, changing_product, factorization, best)
    for _ in range(dice.pick(1, 2, 3)):
        d.add(
            *(move, pointwise, across, index, index, changing_product, factorization, best),
            *(counter, noise, memory, branch, inner_loop, custom_rule),
        )
    return d


def deep_cell(dice: Dice) -> Draft:
    d = Draft(dice, *["float32"] * 5, "bfloat16", "float16")
    d.start(width := dice.pick(*WIDTHS))
    products = {dense: 1, heads: 1, latent: 1, twice: 2, gru: 2, branch: 3}
    left = dice.pick(2, 3, 4, 5, 7, 11)
    while left:
        maker = dice.pick(dense, *(each for each, count in products.items() if count <= left))
        left -= products[maker]
        d.add(maker)
        if dice.pick(False, False, True):
            d.add(pointwise, across, across, noise, custom_rule, memory)
    d.add(functools.wraps(dense)(lambda d: dense(d, width)))
    return d


def rescheduled(dice: Dice) -> Draft:
    d = Draft(dice, *["float32"] * 4, "float64", "bfloat16", "float16")
    d.batch = d.choices["batch"] = min(d.batch, 5)
    # `accelerate` finds no weights to defer inside a `cond`.
    d.is_named = d.choose("named", bool(d.skips), True)
    d.start(width := dice.pick(*WIDTHS))
    d.add(convolution, convolution, embedding, attention, wide)
    for _ in range(dice.pick(1, 2, 3)):
        d.add(convolution, embedding, attention, gru, twice, heads, noise, branch, custom_rule)
    d.add(functools.wraps(dense)(lambda d: dense(d, width)))
    return d


FAMILIES = small_state, deep_cell, small_state, rescheduled
