"""Loops of a few unrolled steps, which XLA fuses into a few kernels with no loop left."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.loops.parts import advantages, cell_weights, lstm
from benchmarks.loops.program import (
    FITTING,
    REPORTING,
    Program,
    floats,
    inference,
    loop,
    training,
)


@loop(FITTING, steps=16)
def gae_unrolled(steps: int) -> Program:
    """The advantage estimate of PPO."""
    return inference(advantages, *[floats(steps, 16384)] * 3)


@loop(REPORTING, steps=15)
def lambda_returns(steps: int) -> Program:
    """Dreamer's actor loss, which is differentiated through the returns of a short horizon."""

    def loss(imagined: Any) -> jax.Array:
        def step(later: jax.Array, x: Any) -> Any:
            reward, value, logit = x
            later = reward + 0.997 * jax.nn.sigmoid(logit) * (0.05 * value + 0.95 * later)
            return later, later

        return -lax.scan(step, imagined[1][-1], imagined, reverse=True, unroll=True)[1].mean()

    return training(loss, (floats(steps, 1024),) * 3)


@loop(FITTING, steps=8)
def spiking_short(steps: int) -> Program:
    """Leaky neurons on a feature map, with a constant input."""

    def loss(x: jax.Array) -> jax.Array:
        def step(v: jax.Array, _: None) -> Any:
            v = 0.9 * v + x
            s = jax.nn.sigmoid(4 * (v - 1))
            return v * (1 - s), s

        spikes = lax.scan(step, jnp.zeros(x.shape), None, steps, unroll=True)[1]
        return (spikes.mean(0) ** 2).sum()

    return training(loss, floats(64, 32, 32, 64))


@loop(REPORTING, steps=5)
def newton_unrolled(steps: int) -> Program:
    """Kepler's equation for four million orbits, by Newton's method."""

    def solve(mean_anomaly: jax.Array, eccentricity: jax.Array) -> jax.Array:
        def step(e: jax.Array, _: None) -> Any:
            error = e - eccentricity * jnp.sin(e) - mean_anomaly
            return e - error / (1 - eccentricity * jnp.cos(e)), None

        return lax.scan(step, mean_anomaly, None, steps, unroll=True)[0]

    return inference(solve, *[floats(2048, 2048)] * 2)


@loop(REPORTING, steps=7)
def sparse_coding(steps: int) -> Program:
    """LISTA: a few steps of shrinkage with learned matrices, on a large batch."""

    def loss(p: Any, x: jax.Array) -> jax.Array:
        drive = x @ p["encoder"]

        def step(z: jax.Array, _: None) -> Any:
            z = drive + z @ p["lateral"]
            return jnp.sign(z) * jax.nn.relu(jnp.abs(z) - 0.01), None

        z = lax.scan(step, jnp.zeros_like(drive), None, steps, unroll=True)[0]
        return ((z @ p["encoder"].T - x) ** 2).mean()

    weights = {"encoder": floats(64, 256), "lateral": floats(256, 256)}
    return training(loss, weights, floats(16384, 64))


@loop(FITTING, steps=2)
def lstm_streaming(steps: int) -> Program:
    """A streaming model, which takes its state and the few frames that have just arrived."""

    def advance(p: Any, state: Any, frames: jax.Array) -> Any:
        return lax.scan(functools.partial(lstm, p), state, frames, unroll=True)

    return inference(advance, cell_weights(4, 80, 512), (floats(1, 512),) * 2, floats(steps, 1, 80))
