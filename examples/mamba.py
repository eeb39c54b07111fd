"""Trains a small Mamba, written in stock JAX, as a character-level language model."""

import argparse
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from char_lm import Model, bigram_bits, default_text, positive, split_text, train
from optax import softmax_cross_entropy_with_integer_labels

import jax_cudnn as jc

STATES, TAPS, RANK = 16, 4, 8


def compose(first: Any, second: Any) -> Any:
    return second[0] * first[0], second[0] * first[1] + second[1]


def normalise(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x**2, axis=-1, keepdims=True) + 1e-6)


def block(p: Model, x: jax.Array) -> jax.Array:
    """From `[batch, time, width]` to the same."""
    u, gate = jnp.split(normalise(x) @ p["in"], 2, axis=-1)
    u = jnp.pad(u, ((0, 0), (TAPS - 1, 0), (0, 0)))
    u = jax.nn.silu(sum(tap * u[:, n : n + x.shape[1]] for n, tap in enumerate(p["taps"])))
    delta, b, c = jnp.split(u @ p["select"], [RANK, RANK + STATES], axis=-1)
    delta = jax.nn.softplus(delta @ p["delta"] + p["delta_bias"])
    decays = jnp.exp(jnp.einsum("btd,dn->btdn", delta, -jnp.exp(p["log_a"])))
    drives = jnp.einsum("btd,btn->btdn", delta * u, b)
    _, h = jax.lax.associative_scan(compose, (decays, drives), axis=1)
    y = jnp.einsum("btdn,btn->btd", h, c) + p["skip"] * u
    return x + (y * jax.nn.silu(gate)) @ p["out"]


@jc.accelerate
def bits_per_character(model: Model, windows: jax.Array) -> jax.Array:
    x = model["embedding"][windows[:, :-1]]
    for p in model["blocks"]:
        x = block(p, x)
    logits = normalise(x) @ model["readout"]
    return softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean() / math.log(2)


def init_model(rng: np.random.Generator, symbols: int, width: int, layers: int) -> Model:
    channels = 2 * width

    def matrix(rows: int, columns: int) -> np.ndarray:
        return rng.normal(0, rows**-0.5, (rows, columns))

    def init_block() -> Model:
        return {
            "in": matrix(width, 2 * channels),
            "taps": matrix(TAPS, channels),
            "select": matrix(channels, RANK + 2 * STATES),
            "delta": matrix(RANK, channels),
            "delta_bias": np.log(np.geomspace(1e-3, 1e-1, channels)),
            "log_a": np.log(np.tile(np.arange(1, STATES + 1), (channels, 1))),
            "skip": np.ones(channels),
            "out": matrix(channels, width),
        }

    model = {
        "embedding": rng.standard_normal((symbols, width)),
        "blocks": [init_block() for _ in range(layers)],
        "readout": np.zeros((width, symbols)),
    }
    return jax.tree.map(lambda each: each.astype(np.float32), model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=positive, default=64)
    parser.add_argument("--layers", type=positive, default=2)
    parser.add_argument("--steps", type=positive, default=1000)
    parser.add_argument("--batch", type=positive, default=32)
    parser.add_argument("--context", type=positive, default=256)
    parser.set_defaults(learning_rate=0.01, seed=0)
    options = parser.parse_args()
    alphabet, training, held_out = split_text(default_text())
    rng = np.random.default_rng(options.seed)
    model = init_model(rng, len(alphabet), options.width, options.layers)
    windows = jax.ShapeDtypeStruct((options.batch, options.context + 1), jnp.int32)
    print(jc.explain(bits_per_character, model, windows))
    model = train(bits_per_character, model, training, options)
    # One block of text at a time, since on a CPU every step's state is stored.
    evaluate = jax.jit(bits_per_character)
    bits = np.mean([evaluate(model, each[None]) for each in held_out])
    print(
        f"held-out bits per character: Mamba {bits:.2f}, "
        f"bigram baseline {bigram_bits(training, held_out, len(alphabet)):.2f}"
    )


if __name__ == "__main__":
    main()
