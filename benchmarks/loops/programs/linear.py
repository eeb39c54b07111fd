"""Linear recurrences, whose time is that of moving their operands, so every copy shows."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.loops.program import FITTING, REPORTING, Program, floats, inference, loop, training
from benchmarks.timing import with_gradients


def _diagonal(g: jax.Array, x: jax.Array) -> jax.Array:
    """`h = exp(g) h + x` on operands that are batch first, with a float32 state."""

    def step(h: jax.Array, inputs: Any) -> Any:
        g, x = inputs
        h = jnp.exp(g.astype(jnp.float32)) * h + x.astype(jnp.float32)
        return h, h.astype(x.dtype)

    first = jnp.zeros(x[:, 0].shape, jnp.float32)
    return lax.scan(step, first, (g.swapaxes(0, 1), x.swapaxes(0, 1)), unroll=8)[1].swapaxes(0, 1)


@loop(REPORTING, steps=4096)
def diagonal(steps: int) -> Program:
    """The step gives the output and both gradients."""
    operand = floats(8, steps, 2560, dtype=jnp.bfloat16)
    return training(_diagonal, operand, operand, operand, around=with_gradients)


@loop(FITTING, steps=2039)
def diagonal_inference(steps: int) -> Program:
    """A prompt of whatever length the user typed."""
    return inference(_diagonal, *[floats(16, steps, 2048, dtype=jnp.bfloat16)] * 2)


def _selective(a: jax.Array, dt: jax.Array, u: jax.Array, b: jax.Array, c: jax.Array) -> jax.Array:
    """Mamba's scan, whose `[batch, channels, states]` state is read out at each step."""

    def step(h: jax.Array, x: Any) -> Any:
        dt, u, b, c = x
        dt = jax.nn.softplus(dt)[..., None]
        h = jnp.exp(-dt * jnp.exp(a)) * h + dt * u[..., None] * b[:, None]
        return h, jnp.einsum("bdn,bn->bd", h, c)

    return lax.scan(step, jnp.zeros((u.shape[1], *a.shape)), (dt, u, b, c), unroll=8)[1]


def _selective_operands(steps: int, batch: int, channels: int) -> tuple[Any, ...]:
    wide, narrow = floats(steps, batch, channels), floats(steps, batch, 16)
    return floats(channels, 16), wide, wide, narrow, narrow


@loop(FITTING, steps=2048)
def mamba_inference(steps: int) -> Program:
    return inference(_selective, *_selective_operands(steps, 8, 1536))


@loop(REPORTING, steps=512)
def mamba_training(steps: int) -> Program:
    def loss(operands: Any) -> jax.Array:
        return (_selective(*operands) ** 2).mean()

    return training(loss, _selective_operands(steps, 4, 1024))


@loop(REPORTING, steps=1024)
def linear_attention(steps: int) -> Program:
    """RetNet or RWKV in recurrent form: `S = decay S + k v'`, `y = q S`."""
    batch, heads, width = 8, 8, 64

    def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        def step(s: jax.Array, x: Any) -> Any:
            s = 0.97 * s + x[1][..., None] * x[2][..., None, :]
            return s, jnp.einsum("bhk,bhkv->bhv", x[0], s)

        return lax.scan(step, jnp.zeros((batch, heads, width, width)), (q, k, v), unroll=8)[1]

    return inference(attend, *[floats(steps, batch, heads, width)] * 3)


@loop(FITTING, steps=1021)
def min_gru(steps: int) -> Program:
    """Its gates depend only on the input, and it is written for one sequence and mapped."""
    hidden = 512

    def one_sequence(w: jax.Array, xs: jax.Array) -> jax.Array:
        def step(h: jax.Array, x: jax.Array) -> Any:
            gate, candidate = jnp.split(x @ w, 2)
            h += jax.nn.sigmoid(gate) * (candidate - h)
            return h, h

        return lax.scan(step, jnp.zeros(hidden), xs)[1]

    def loss(w: jax.Array, xs: jax.Array) -> jax.Array:
        return (jax.vmap(one_sequence, (None, 0))(w, xs) ** 2).mean()

    return training(loss, floats(hidden, 2 * hidden), floats(32, steps, hidden))


@loop(FITTING, steps=4000)
def filter_bank(steps: int) -> Program:
    """Moving averages of a signal's power at many rates. Only the last of each is kept."""
    batch, rates = 256, 512

    def averages(logits: jax.Array, signal: jax.Array) -> jax.Array:
        rate = jax.nn.sigmoid(logits)

        def step(mean: jax.Array, x: jax.Array) -> Any:
            return mean + rate * (x[:, None] ** 2 - mean), None

        return lax.scan(step, jnp.zeros((batch, rates)), signal.T, unroll=4)[0]

    return inference(averages, floats(rates), floats(batch, steps))
