"""Steps that make something far larger than their state, and reduce it at once."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.loops.parts import cell_weights, cross_entropy, gru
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


def _language_model(hidden: int, vocabulary: int) -> dict[str, Any]:
    return cell_weights(3, hidden, hidden) | {"out": floats(hidden, vocabulary)}


@loop(REPORTING, steps=4000)
def reservoir_gram(steps: int) -> Program:
    """An echo state network that adds up `h h'` for its ridge regression."""
    hidden = 512

    def gram(r: jax.Array, xs: jax.Array) -> jax.Array:
        def step(carry: Any, x: jax.Array) -> Any:
            h = jnp.tanh(x + r @ carry[0])
            return (h, carry[1] + jnp.outer(h, h)), None

        return lax.scan(step, (jnp.zeros(hidden), jnp.zeros((hidden, hidden))), xs)[0][1]

    return inference(gram, floats(hidden, hidden), floats(steps, hidden))


@loop(FITTING, steps=256)
def remat_readout(steps: int) -> Program:
    """A language model whose checkpointed step holds the loss, so that no logits are kept."""
    batch, hidden = 64, 256

    def loss(p: Any, xs: jax.Array) -> jax.Array:
        @jax.checkpoint
        def step(h: jax.Array, x: jax.Array) -> Any:
            h = gru(p, h, x)
            return h, -jax.nn.log_softmax(h @ p["out"])[:, 0].mean()

        return lax.scan(step, jnp.zeros((batch, hidden)), xs)[1].mean()

    return training(loss, _language_model(hidden, 32000), floats(steps, batch, hidden))


@loop(REPORTING, steps=127)
def kept_readout(steps: int) -> Program:
    """A language model with the loss in its step and no checkpoint, so XLA keeps the logits."""
    batch, hidden, vocabulary = 32, 512, 10000

    def loss(p: Any, text: jax.Array) -> jax.Array:
        def step(h: jax.Array, pair: Any) -> Any:
            h = gru(p, h, p["embedding"][pair[0]])
            return h, cross_entropy(h @ p["out"], pair[1])

        return lax.scan(step, jnp.zeros((batch, hidden)), (text[:-1], text[1:]))[1].mean()

    weights = _language_model(hidden, vocabulary) | {"embedding": floats(vocabulary, hidden)}
    return training(loss, weights, tokens(steps + 1, batch))


@loop(FITTING, steps=1009)
def perplexity(steps: int) -> Program:
    """The evaluation of a language model, which adds up its loss in the carry."""
    batch, hidden, vocabulary = 32, 256, 50257

    def evaluate(p: Any, text: jax.Array) -> jax.Array:
        def step(carry: Any, pair: Any) -> Any:
            h = gru(p, carry[0], p["embedding"][pair[0]])
            return (h, carry[1] + cross_entropy(h @ p["out"], pair[1])), None

        total = lax.scan(step, (jnp.zeros((batch, hidden)), 0.0), (text[:-1], text[1:]))[0][1]
        return jnp.exp(total / steps)

    weights = _language_model(hidden, vocabulary) | {"embedding": floats(vocabulary, hidden)}
    return inference(evaluate, weights, tokens(steps + 1, batch))


@loop(REPORTING, steps=2048)
def readout_in_cond(steps: int) -> Program:
    """Only the flagged steps are scored, and `lax.cond` spares the others their logits."""
    batch, hidden = 64, 256

    def score(p: Any, xs: jax.Array, labels: jax.Array, is_scored: jax.Array) -> jax.Array:
        def step(h: jax.Array, inputs: Any) -> Any:
            x, label, flag = inputs
            h = gru(p, h, x)
            return h, lax.cond(flag, lambda: cross_entropy(h @ p["out"], label), lambda: 0.0)

        return lax.scan(step, jnp.zeros((batch, hidden)), (xs, labels, is_scored))[1].sum()

    inputs = floats(steps, batch, hidden), tokens(steps, batch), flags(steps)
    return inference(score, _language_model(hidden, 32000), *inputs)


@loop(FITTING, steps=512)
def readout_in_scan(steps: int) -> Program:
    """Each step finds its softmax's normaliser in an inner scan over blocks of the vocabulary."""
    batch, hidden = 64, 256

    def normaliser(p: Any, xs: jax.Array) -> jax.Array:
        def step(h: jax.Array, x: jax.Array) -> Any:
            h = gru(p, h, x)

            def add_block(total: jax.Array, block: jax.Array) -> Any:
                return jnp.logaddexp(total, jax.nn.logsumexp(h @ block, -1)), None

            return h, lax.scan(add_block, jnp.full(batch, -jnp.inf), p["out"])[0].mean()

        return lax.scan(step, jnp.zeros((batch, hidden)), xs)[1].mean()

    weights = cell_weights(3, hidden, hidden) | {"out": floats(8, hidden, 16384)}
    return inference(normaliser, weights, floats(steps, batch, hidden))


@loop(REPORTING, steps=200)
def greedy_decoder(steps: int) -> Program:
    """The likeliest token is the next step's input, so the readout can't leave the loop."""
    batch, hidden, vocabulary = 16, 512, 32000

    def decode(p: Any, h: jax.Array, first: jax.Array) -> jax.Array:
        def step(carry: Any, _: None) -> Any:
            h = gru(p, carry[0], p["embedding"][carry[1]])
            token = jnp.argmax(h @ p["out"], -1).astype(first.dtype)
            return (h, token), token

        return lax.scan(step, (h, first), None, steps)[1]

    weights = _language_model(hidden, vocabulary) | {"embedding": floats(vocabulary, hidden)}
    return inference(decode, weights, floats(batch, hidden), tokens(batch))
