"""Huge batches of states of a few numbers, where one step already fills the GPU."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.loops.program import FITTING, REPORTING, Program, floats, inference, loop, training


@loop(FITTING, steps=32)
def returns_vmapped(steps: int) -> Program:
    """A scalar scan, with the `vmap` outside `accelerate`."""

    def returns(reward: jax.Array, discount: jax.Array) -> jax.Array:
        def step(later: Any, x: Any) -> Any:
            later = x[0] + x[1] * later
            return later, later

        return lax.scan(step, 0.0, (reward, discount), reverse=True, unroll=8)[1]

    return inference(returns, *[floats(262144, steps)] * 2, around=jax.vmap)


@loop(REPORTING, steps=50)
def particles_xyz(steps: int) -> Program:
    """A million particles, each with three coordinates and a norm."""

    def simulate(x: jax.Array, v: jax.Array) -> Any:
        def step(carry: Any, _: None) -> Any:
            x, v = carry
            v = v - 0.01 * x * (0.1 + (x * x).sum(-1, keepdims=True)) ** -1.5
            return (x + 0.01 * v, v), None

        return lax.scan(step, (x, v), None, steps, unroll=5)[0]

    return inference(simulate, *[floats(1 << 20, 3)] * 2)


@loop(FITTING, steps=2000)
def monte_carlo(steps: int) -> Program:
    """An option's price. Noise is drawn in the loop, and only the last state is kept."""

    def price(offset: jax.Array) -> jax.Array:
        def step(s: jax.Array, key: jax.Array) -> Any:
            return s * (1 + 0.0001 + 0.01 * jax.random.normal(key, s.shape)), None

        last = lax.scan(step, 1 + offset, jax.random.split(jax.random.key(0), steps))[0]
        return jnp.maximum(last - 1, 0).mean()

    return inference(price, floats(65536, 4))


@loop(REPORTING, steps=997)
def lorenz_ensemble(steps: int) -> Program:
    """The midpoint rule on Lorenz's system, written for one trajectory and mapped."""

    def slope(u: jax.Array) -> jax.Array:
        x, y, z = u
        return jnp.array([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])

    def integrate(u: jax.Array) -> jax.Array:
        def step(u: jax.Array, _: None) -> Any:
            return u + 0.005 * slope(u + 0.0025 * slope(u)), None

        return lax.scan(step, u, None, steps)[0]

    return inference(jax.vmap(integrate), floats(131072, 3))


@loop(FITTING, steps=53)
def holt_smoothing(steps: int) -> Program:
    """A level and a trend for each of many weekly series, which are stored series first."""

    def loss(logits: Any, series: jax.Array) -> jax.Array:
        alpha, beta = map(jax.nn.sigmoid, logits)

        def step(carry: Any, y: jax.Array) -> Any:
            level, trend = carry
            error = y - level - trend
            return (level + trend + alpha * error, trend + alpha * beta * error), error

        first = series[:, 0], jnp.zeros(len(series))
        return (lax.scan(step, first, series.T, unroll=4)[1] ** 2).mean()

    return training(loss, (floats(500_000),) * 2, floats(500_000, steps))


@loop(REPORTING, steps=251)
def garch_likelihood(steps: int) -> Program:
    """GARCH(1, 1) with three parameters that all the series share."""

    def one_series(p: jax.Array, returns: jax.Array) -> Any:
        omega, alpha, beta = jax.nn.sigmoid(p)

        def step(carry: Any, r: jax.Array) -> Any:
            variance, total = carry
            total += jnp.log(variance) + r**2 / variance
            return (omega + alpha * r**2 + beta * variance, total), None

        return lax.scan(step, (1.0, 0.0), returns)[0][1]

    def loss(p: jax.Array, returns: jax.Array) -> jax.Array:
        return jax.vmap(one_series, (None, 0))(p, returns).mean()

    return training(loss, floats(3), floats(65536, steps))
