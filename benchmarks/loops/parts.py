"""The layers that several of the programs share, in stock JAX."""

from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.loops.program import floats


def cell_weights(gates: int, width: int, hidden: int, dtype: Any = jnp.float32) -> dict[str, Any]:
    return {
        "w": floats(width, gates * hidden, dtype=dtype),
        "r": floats(hidden, gates * hidden, dtype=dtype),
    }


def gru(p: Any, h: jax.Array, x: jax.Array) -> jax.Array:
    (xz, xr, xn), (hz, hr, hn) = jnp.split(x @ p["w"], 3, -1), jnp.split(h @ p["r"], 3, -1)
    z = jax.nn.sigmoid(xz + hz)
    return z * h + (1 - z) * jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn)


def lstm(p: Any, state: Any, x: jax.Array) -> Any:
    h, c = state
    i, f, g, o = jnp.split(x @ p["w"] + h @ p["r"], 4, -1)
    c = jax.nn.sigmoid(f + 1) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    h = jax.nn.sigmoid(o) * jnp.tanh(c)
    return (h, c), h


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1).mean()


def advantages(reward: jax.Array, value: jax.Array, done: jax.Array) -> jax.Array:
    """PPO's generalised advantage estimate, unrolled as RL code does."""

    def step(carry: Any, x: Any) -> Any:
        (gae, next_value), (r, v, d) = carry, x
        gae = r + 0.99 * next_value * (1 - d) - v + 0.99 * 0.95 * (1 - d) * gae
        return (gae, v), gae

    last = jnp.zeros(value.shape[1:]), value[-1]
    return jax.lax.scan(step, last, (reward, value, done), reverse=True, unroll=16)[1]
