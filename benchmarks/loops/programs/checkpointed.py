"""Loops whose authors asked, with `jax.checkpoint`, for less to be kept."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from benchmarks.loops.parts import cell_weights, gru, lstm
from benchmarks.loops.program import (
    FITTING,
    REPORTING,
    Program,
    floats,
    inference,
    loop,
    stacked,
    training,
)


@loop(FITTING, steps=32)
def blockwise_attention(steps: int) -> Program:
    """Memory-efficient attention: an online softmax, with a block of keys in each step."""
    heads, queries, width, block = 4, 16384, 64, 512

    def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        @jax.checkpoint
        def step(carry: Any, kv: Any) -> Any:
            largest, total, out = carry
            s = jnp.einsum("hqd,hkd->hqk", q, kv[0])
            new = jnp.maximum(largest, s.max(-1, keepdims=True))
            p, keep = jnp.exp(s - new), jnp.exp(largest - new)
            return (new, total * keep + p.sum(-1, keepdims=True), out * keep + p @ kv[1]), None

        column = heads, queries, 1
        first = jnp.full(column, -jnp.inf), jnp.zeros(column), jnp.zeros(q.shape)
        _, total, out = lax.scan(step, first, (k, v))[0]
        return out / total

    blocks = floats(steps, heads, block, width)
    return inference(attend, floats(heads, queries, width), blocks, blocks)


@loop(FITTING, steps=1024)
def remat_lstm(steps: int) -> Program:
    """With no policy, only the states are kept, and the gates are found again."""
    batch, hidden = 128, 512

    def loss(p: Any, xs: jax.Array) -> jax.Array:
        step = jax.checkpoint(functools.partial(lstm, p), prevent_cse=False)
        (h, _), _ = lax.scan(step, (jnp.zeros((batch, hidden)),) * 2, xs)
        return (h**2).mean()

    return training(loss, cell_weights(4, 64, hidden), floats(steps, batch, 64))


@loop(REPORTING, steps=509)
def remat_saving_dots(steps: int) -> Program:
    """The policy keeps the products' results, and nothing pointwise."""
    batch, hidden = 256, 256

    def loss(p: Any, xs: jax.Array) -> jax.Array:
        @functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable)
        def step(h: jax.Array, x: jax.Array) -> Any:
            h = gru(p, h, x)
            return h, (h**2).mean()

        return lax.scan(step, jnp.zeros((batch, hidden)), xs)[1].mean()

    return training(loss, cell_weights(3, hidden, hidden), floats(steps, batch, hidden))


@loop(FITTING, steps=512)
def remat_saving_names(steps: int) -> Program:
    """The policy keeps an encoder's narrow result, and not its wide hidden layer."""
    batch, hidden, wide = 128, 128, 4096
    policy = jax.checkpoint_policies.save_only_these_names("encoded")

    def loss(p: Any, xs: jax.Array) -> jax.Array:
        @functools.partial(jax.checkpoint, policy=policy)
        def step(h: jax.Array, x: jax.Array) -> Any:
            h = gru(p, h, checkpoint_name(jax.nn.gelu(x @ p["up"]) @ p["down"], "encoded"))
            return h, h

        return (lax.scan(step, jnp.zeros((batch, hidden)), xs)[1] ** 2).mean()

    encoder = {"up": floats(64, wide), "down": floats(wide, hidden)}
    return training(loss, cell_weights(3, hidden, hidden) | encoder, floats(steps, batch, 64))


@loop(REPORTING, steps=4096)
def remat_chunks(steps: int) -> Program:
    """A scan over checkpointed scans, which keeps only each chunk's first state."""
    batch, hidden, chunk = 128, 256, math.gcd(steps, 64)

    def loss(p: Any, xs: jax.Array) -> jax.Array:
        @jax.checkpoint
        def run_chunk(state: Any, xs: jax.Array) -> Any:
            state, hs = lax.scan(functools.partial(lstm, p), state, xs)
            return state, (hs**2).mean()

        chunks = xs.reshape(-1, chunk, *xs.shape[1:])
        return lax.scan(run_chunk, (jnp.zeros((batch, hidden)),) * 2, chunks)[1].mean()

    return training(loss, cell_weights(4, 32, hidden), floats(steps, batch, 32))


@loop(REPORTING, steps=400)
def remat_wave(steps: int) -> Program:
    """Waveform inversion: the gradient of a wave equation's trace in the medium's speed."""

    def loss(speed: jax.Array, first: jax.Array, observed: jax.Array) -> jax.Array:
        @jax.checkpoint
        def step(carry: Any, _: None) -> Any:
            u, before = carry
            around = sum(jnp.roll(u, shift, axis) for shift in (-1, 1) for axis in (0, 1))
            after = 2 * u - before + 0.25 * jax.nn.sigmoid(speed) * (around - 4 * u)
            return (after, u), after[0]

        return ((lax.scan(step, (first, first), None, steps)[1] - observed) ** 2).mean()

    return training(loss, floats(512, 512), floats(512, 512), floats(steps, 512))


@loop(REPORTING, steps=12)
def remat_layers(steps: int) -> Program:
    """A scan over a model's layers, whose weights change from step to step."""
    width = 512
    policy = jax.checkpoint_policies.nothing_saveable

    def loss(layers: Any, x: jax.Array) -> jax.Array:
        @functools.partial(jax.checkpoint, policy=policy, prevent_cse=False)
        def block(x: jax.Array, p: Any) -> Any:
            normed = x * lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-6)
            return x + jax.nn.gelu(normed @ p["up"]) @ p["down"], None

        return (lax.scan(block, x, layers)[0] ** 2).mean()

    layer = {"up": floats(width, 4 * width), "down": floats(4 * width, width)}
    return training(loss, stacked(steps, layer), floats(8192, width))
