"""Ordinary RNNs, which should gain. They show a choice that has become too wary."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.loops.parts import cell_weights, cross_entropy, gru, lstm
from benchmarks.loops.program import (
    FITTING,
    REPORTING,
    Program,
    flags,
    floats,
    inference,
    loop,
    tokens,
    training,
)


@loop(FITTING, steps=256)
def gru_training(steps: int) -> Program:
    batch, hidden = 64, 256

    def loss(p: Any, xs: jax.Array, targets: jax.Array) -> jax.Array:
        def step(h: jax.Array, x: jax.Array) -> Any:
            h = gru(p, h, x)
            return h, h

        return ((lax.scan(step, jnp.zeros((batch, hidden)), xs)[1] - targets) ** 2).mean()

    return training(loss, cell_weights(3, hidden, hidden), *[floats(steps, batch, hidden)] * 2)


@loop(REPORTING, steps=211)
def lstm_bfloat16(steps: int) -> Program:
    """Batch first, and unrolled as a careful user would have it."""
    batch, hidden, dtype = 32, 512, jnp.bfloat16

    def loss(p: Any, xs: jax.Array) -> jax.Array:
        first = (jnp.zeros((batch, hidden), dtype),) * 2
        hs = lax.scan(functools.partial(lstm, p), first, xs.swapaxes(0, 1), unroll=8)[1]
        return (hs.astype(jnp.float32) ** 2).mean()

    weights = cell_weights(4, hidden, hidden, dtype)
    return training(loss, weights, floats(batch, steps, hidden, dtype=dtype))


@loop(REPORTING, steps=128)
def lstm_wide(steps: int) -> Program:
    """The widest that an H100 holds, whose kernels take the longest to compile."""
    batch, hidden = 32, 2048

    def loss(p: Any, xs: jax.Array) -> jax.Array:
        first = (jnp.zeros((batch, hidden)),) * 2
        return (lax.scan(functools.partial(lstm, p), first, xs)[1] ** 2).mean()

    return training(loss, cell_weights(4, 256, hidden), floats(steps, batch, 256))


@loop(FITTING, steps=2000)
def lstm_encoder(steps: int) -> Program:
    """Only the last state is kept, and the input is much narrower than the gates."""
    batch, hidden = 256, 256

    def encode(p: Any, xs: jax.Array) -> jax.Array:
        return lax.scan(functools.partial(lstm, p), (jnp.zeros((batch, hidden)),) * 2, xs)[0][0]

    return inference(encode, cell_weights(4, 16, hidden), floats(steps, batch, 16))


@loop(REPORTING, steps=10007)
def gru_audio(steps: int) -> Program:
    """A model of an amplifier: one long signal, and a sample out for each sample in."""
    hidden = 32

    def play(p: Any, signal: jax.Array) -> jax.Array:
        def step(h: jax.Array, x: jax.Array) -> Any:
            h = gru(p, h, x[None])
            return h, x + h @ p["out"]

        return lax.scan(step, jnp.zeros(hidden), signal)[1]

    return inference(play, cell_weights(3, 1, hidden) | {"out": floats(hidden)}, floats(steps))


@loop(REPORTING, steps=500)
def masked_classifier(steps: int) -> Program:
    """A GRU that keeps its state through missing frames, and classifies the last one."""
    batch, hidden = 512, 128

    def classify(p: Any, xs: jax.Array, is_missing: jax.Array) -> jax.Array:
        def step(h: jax.Array, x: Any) -> Any:
            return jnp.where(x[1][:, None], h, gru(p, h, x[0])), None

        return lax.scan(step, jnp.zeros((batch, hidden)), (xs, is_missing))[0] @ p["out"]

    weights = cell_weights(3, 40, hidden) | {"out": floats(hidden, 10)}
    return inference(classify, weights, floats(steps, batch, 40), flags(steps, batch))


@loop(FITTING, steps=784)
def elman_pixels(steps: int) -> Program:
    """Sequential MNIST, a pixel at a time."""
    batch, hidden = 128, 128

    def loss(p: Any, images: jax.Array, labels: jax.Array) -> jax.Array:
        def step(h: jax.Array, pixel: jax.Array) -> Any:
            return jnp.tanh(pixel[:, None] @ p["w"] + h @ p["r"]), None

        last = lax.scan(step, jnp.zeros((batch, hidden)), images.T)[0]
        return cross_entropy(last @ p["out"], labels % 10)

    weights = cell_weights(1, 1, hidden) | {"out": floats(hidden, 10)}
    return training(loss, weights, floats(batch, steps), tokens(batch))
