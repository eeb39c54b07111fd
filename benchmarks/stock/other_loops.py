"""Loops that are no plain cell: six with small states, two deep cells, and five large steps.

`PROGRAMS[name](**sizes)` gives a function of `unroll` and the arguments, and those arguments. The
first holds all that gets a gradient. Sizes default to the benchmark's.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.nn import sigmoid, silu
from jax.scipy.linalg import cho_solve, solve_triangular

Program = tuple[Callable[..., Array], tuple[Any, ...]]
Weights = dict[str, Array]


def kalman(steps: int = 500, batch: int = 64, states: int = 5, seen: int = 3) -> Program:
    def likelihood(unroll: int, w: Weights, ys: Array) -> Array:
        a, h, q, r = w["a"], w["h"], jnp.diag(jnp.exp(w["q"])), jnp.diag(jnp.exp(w["r"]))

        def step(state: Any, y: Array) -> Any:
            mean, covariance = a @ state[0], a @ state[1] @ a.T + q
            error, factor = y - h @ mean, jnp.linalg.cholesky(h @ covariance @ h.T + r)
            gain = cho_solve((factor, True), h @ covariance).T
            white = solve_triangular(factor, error, lower=True)
            total = state[2] - white @ white / 2 - jnp.log(jnp.diag(factor)).sum()
            return (mean + gain @ error, covariance - gain @ h @ covariance, total), None

        start = jnp.zeros(states), jnp.eye(states), 0.0
        return jax.vmap(lambda y: lax.scan(step, start, y, unroll=unroll)[0][2])(ys)

    draw = _Draws()
    a, h = 0.7 * jnp.eye(states) + 0.05 * draw(states, states), draw(seen, states)
    w = {"a": a, "h": h, "q": draw(states) / 4, "r": draw(seen) / 4}
    return likelihood, (w, draw(batch, steps, seen))


def crf(steps: int = 512, batch: int = 32, tags: int = 9) -> Program:
    def log_partition(unroll: int, potentials: Array) -> Array:
        def step(alpha: Array, matrix: Array) -> Any:
            return jax.nn.logsumexp(alpha[:, :, None] + matrix, 1), None

        alpha, _ = lax.scan(step, jnp.zeros((batch, tags)), potentials, unroll=unroll)
        return jax.nn.logsumexp(alpha, 1)

    return log_partition, (_Draws()(steps, batch, tags, tags) - math.log(tags) - 0.5,)


def viterbi(steps: int = 1000, batch: int = 128, tags: int = 16) -> Program:
    def decode(unroll: int, transitions: Array, emissions: Array) -> Array:
        def step(best: Array, emission: Array) -> Any:
            scores = best[:, None] + transitions
            return scores.max(0) + emission, scores.argmax(0)

        def path(emissions: Array) -> Array:
            best, pointers = lax.scan(step, jnp.zeros(tags), emissions, unroll=unroll)
            back = lambda tag, pointers: (pointers[tag], tag)  # noqa: E731
            return lax.scan(back, best.argmax(), pointers, reverse=True, unroll=unroll)[1]

        return jax.vmap(path)(emissions)

    draw = _Draws()
    return decode, (draw(tags, tags), draw(batch, steps, tags))


def long_filter(steps: int = 4000, batch: int = 1, order: int = 50) -> Program:
    def run(unroll: int, given: Any) -> Array:
        taps, signals = given

        def step(past: Array, x: Array) -> Any:
            y = x + taps @ past
            return jnp.concatenate([y[None], past[:-1]]), y

        return jax.vmap(lambda x: lax.scan(step, jnp.zeros(order), x, unroll=unroll)[1])(signals)

    draw = _Draws()
    return run, ((draw(order) / order, draw(batch, steps)),)


def buckets(steps: int = 2000, batch: int = 1024) -> Program:
    """Snow, soil and two stores of each catchment, with parameters of its own."""

    def runoff(unroll: int, parameters: Array, weather: Array) -> Array:
        def catchment(raw: Array, weather: Array) -> Array:
            melting, capacity, shape, quick, seepage, slow = sigmoid(raw)

            def step(stores: Array, today: Array) -> Any:
                (snow, soil, upper, lower), (rain, warmth, demand) = stores, today

                def thaw() -> Any:
                    melt = jnp.minimum(snow, 5 * melting * warmth)
                    return snow - melt, rain + melt

                snow, water = lax.cond(warmth > 0, thaw, lambda: (snow + rain, 0 * rain))
                wetness = jnp.clip(soil / (300 * capacity), 1e-3, 1)
                recharge = water * wetness ** (1 + 3 * shape)
                soil, upper = soil + water - recharge - demand * wetness, upper + recharge
                burst = lax.cond(upper > 10, lambda: quick * jnp.sqrt(upper - 10), lambda: 0.0)
                drained = seepage * upper / 4
                stores = jnp.stack([snow, soil, upper - burst - drained, lower + drained])
                return stores.at[3].multiply(1 - slow / 10), burst + slow * stores[3] / 10

            return lax.scan(step, jnp.array([0.0, 50, 5, 5]), weather, unroll=unroll)[1]

        return jax.vmap(catchment)(parameters, weather)

    draw = _Draws()
    rain, warmth, demand = draw(3, batch, steps)
    weather = jnp.stack([8 * jnp.maximum(rain, 0), 3 + 8 * warmth, jnp.abs(demand)], -1)
    return runoff, (draw(batch, 6) / 2, weather)


def orbit(steps: int = 1000, batch: int = 256) -> Program:
    """It needs `jax.enable_x64`."""

    def positions(unroll: int, given: Any) -> Array:
        mass, start = given

        def field(y: Array) -> Array:
            pull = -mass * y[:, :3] / jnp.linalg.norm(y[:, :3], axis=1, keepdims=True) ** 3
            return jnp.concatenate([y[:, 3:], pull], 1)

        def step(y: Array, _: None) -> Any:
            return (y := _runge_kutta(field, y, 0.01)), y[:, :3]

        return lax.scan(step, start, length=steps, unroll=unroll)[1]

    start = np.array([1.0, 0, 0, 0, 1, 0]) + 0.05 * np.random.default_rng(0).normal(size=(batch, 6))
    return positions, ((jnp.float64(1), jnp.asarray(start)),)


def ode(steps: int = 100, batch: int = 256, width: int = 128) -> Program:
    def run(unroll: int, given: Any, start: Array) -> Array:
        w, xs = given

        def field(y: Array) -> Array:
            return jnp.tanh(jnp.tanh(y @ w["a"]) @ w["b"]) @ w["c"]

        def step(y: Array, x: Array) -> Any:
            return (y := _runge_kutta(field, y, 0.1) + x / 50), y

        return lax.scan(step, start, xs, unroll=unroll)[1]

    draw = _Draws()
    w = draw.matrices(a=(32, width), b=(width, width), c=(width, 32))
    return run, ((w, draw(steps, batch, 32)), draw(batch, 32))


def latent_grus(steps: int = 200, batch: int = 64, width: int = 128, latent: int = 4) -> Program:
    """A sequential autoencoder: a controller samples the input of a generator, and reads it."""

    def run(unroll: int, w: Weights, xs: Array, key: Array) -> Array:
        def gru(name: str, h: Array, x: Array) -> Array:
            given, own = (jnp.split(a, 3, -1) for a in (x @ w[f"{name}x"], h @ w[f"{name}h"]))
            reset, update = sigmoid(given[0] + own[0]), sigmoid(given[1] + own[1])
            return update * h + (1 - update) * jnp.tanh(given[2] + reset * own[2])

        def step(state: Any, x: Array) -> Any:
            controller, generator, key = state
            key, noise_key = jax.random.split(key)
            controller = gru("c", controller, jnp.concatenate([x, generator @ w["factors"]], -1))
            mean, spread = jnp.split(controller @ w["posterior"], 2, -1)
            z = mean + jnp.exp(spread / 2) * jax.random.normal(noise_key, mean.shape, mean.dtype)
            generator = gru("g", generator, z)
            return (controller, generator, key), generator

        zeros = jnp.zeros((batch, width), xs.dtype)
        return lax.scan(step, (zeros, zeros, key), xs, unroll=unroll)[1]

    draw, gates = _Draws(), 3 * width
    w = draw.matrices(cx=(64 + 16, gates), ch=(width, gates), gx=(latent, gates), gh=(width, gates))
    w |= draw.matrices(factors=(width, 16), posterior=(width, 2 * latent))
    return run, (w, draw(steps, batch, 64), jax.random.key(0))


def world_model(
    steps: int = 64, batch: int = 16, width: int = 2048, hidden: int = 256, classes: int = 16
) -> Program:
    """A block GRU with a categorical latent, in bfloat16 with float32 weights."""

    def run(unroll: int, given: Any) -> Array:
        w, xs = given

        def dense(name: str, a: Array) -> Array:
            return a @ w[name].astype(a.dtype)

        def blocks(name: str, a: Array) -> Array:
            return jnp.einsum("bgi,gio->bgo", a, w[name].astype(a.dtype))

        def step(state: Any, x: Any) -> Any:
            (h, z), (seen, noise) = state, x
            a = jnp.concatenate([_norm(dense("h", h)), _norm(dense("z", z)), seen], -1)
            a = jnp.concatenate([h.reshape(batch, 8, -1), jnp.repeat(a[:, None], 8, 1)], -1)
            a = _norm(blocks("mix", a).reshape(batch, width)).reshape(batch, 8, -1)
            r, n, u = (part.reshape(batch, width) for part in jnp.split(blocks("gru", a), 3, -1))
            h = sigmoid(u - 1) * jnp.tanh(sigmoid(r) * n) + (1 - sigmoid(u - 1)) * h
            logits = dense("logits", _norm(dense("posterior", h) + seen))
            logits = logits.reshape(batch, 32, classes).astype(jnp.float32)
            p = jax.nn.softmax(logits)
            z = jax.nn.one_hot(jnp.argmax(logits + noise, -1), classes) + p - lax.stop_gradient(p)
            return (h, z.reshape(batch, -1).astype(h.dtype)), h

        start = tuple(jnp.zeros((batch, n), jnp.bfloat16) for n in (width, 32 * classes))
        return lax.scan(step, start, xs, unroll=unroll)[1]

    draw, block, codes = _Draws(), width // 8, 32 * classes
    w = draw.matrices(h=(width, hidden), z=(codes, hidden), mix=(8, block + 3 * hidden, block))
    w |= draw.matrices(gru=(8, block, 3 * block), posterior=(width, hidden), logits=(hidden, codes))
    xs = draw(steps, batch, hidden).astype(jnp.bfloat16), 50 * draw(steps, batch, 32, classes)
    return run, ((w, xs),)


def decoder(steps: int = 50, batch: int = 64, width: int = 512, source: int = 50) -> Program:
    """Two LSTMs with attention between them."""

    def run(unroll: int, given: Any, keys: Array, values: Array) -> Array:
        w, xs = given

        def step(state: Any, x: Array) -> Any:
            h1, c1, h2, c2, context = state
            h1, c1 = _lstm(x + jnp.concatenate([h1, context], -1) @ w["first"], c1)
            scores = jnp.tanh(keys + (h1 @ w["query"])[:, None]).sum(-1) / 11
            context = jnp.einsum("bs,bsd->bd", jax.nn.softmax(scores), values)
            h2, c2 = _lstm(jnp.concatenate([h1, h2, context], -1) @ w["second"], c2)
            return (h1, c1, h2, c2, context), h2

        start = *[jnp.zeros((batch, width), xs.dtype)] * 4, jnp.zeros_like(values[:, 0])
        return lax.scan(step, start, xs, unroll=unroll)[1]

    draw, gates = _Draws(), 4 * width
    w = draw.matrices(first=(width + 512, gates), second=(2 * width + 512, gates))
    w |= draw.matrices(query=(width, 128))
    return run, ((w, draw(steps, batch, gates)), draw(batch, source, 128), draw(batch, source, 512))


def conv_lstm(steps: int = 20, batch: int = 16, side: int = 16, channels: int = 64) -> Program:
    def run(unroll: int, given: Any) -> Array:
        kernel, xs = given

        def step(state: Any, x: Array) -> Any:
            layout = "NHWC", "HWIO", "NHWC"
            z = lax.conv_general_dilated(state[0], kernel, (1, 1), "SAME", dimension_numbers=layout)
            return (state := _lstm(x + z, state[1])), state[0]

        return lax.scan(step, (jnp.zeros_like(xs[0, ..., :channels]),) * 2, xs, unroll=unroll)[1]

    draw = _Draws()
    kernel = draw(3, 3, channels, 4 * channels) / (3 * channels**0.5)
    return run, ((kernel, draw(steps, batch, side, side, 4 * channels)),)


def _runge_kutta(field: Callable[[Array], Array], y: Array, dt: float) -> Array:
    k1 = field(y)
    k2 = field(y + dt / 2 * k1)
    k3 = field(y + dt / 2 * k2)
    return y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + field(y + dt * k3))


def _norm(a: Array) -> Array:
    wide = a.astype(jnp.float32)
    return silu(wide * lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-4)).astype(a.dtype)


def _lstm(z: Array, c: Array) -> tuple[Array, Array]:
    i, f, g, o = jnp.split(z, 4, -1)
    c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
    return sigmoid(o) * jnp.tanh(c), c


class _Draws:
    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)

    def __call__(self, *shape: int) -> Array:
        return jnp.asarray(self._rng.standard_normal(shape, np.float32))

    def matrices(self, **shapes: tuple[int, ...]) -> Weights:
        return {name: self(*shape) / shape[-2] ** 0.5 for name, shape in shapes.items()}


SMALL: dict[str, Callable[..., Program]] = {
    "kalman": kalman,
    "crf": crf,
    "viterbi": viterbi,
    "filter": long_filter,
    "buckets": buckets,
    "orbit": orbit,
}
DEEP: dict[str, Callable[..., Program]] = {"ode": ode, "latent-grus": latent_grus}
LARGE: dict[str, Callable[..., Program]] = {
    "world-small": world_model,
    "world-large": lambda: world_model(width=8192, hidden=1024, classes=64),
    "translator": decoder,
    "synthesiser": lambda: decoder(steps=300, batch=32, width=1024, source=150),
    "conv-lstm": conv_lstm,
}
PROGRAMS = SMALL | DEEP | LARGE
