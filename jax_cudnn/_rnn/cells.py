"""What each cell does with its two products. Both of the scans step through these."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_cudnn._rnn.problem import Problem, State

SUM_COUNTS = {"lstm": 4, "gru": 4, "rnn": 1}


def sums(problem: Problem, from_input: jax.Array, from_state: jax.Array) -> list[jax.Array]:
    """What enters each gate. A GRU keeps the two products' shares of its last one apart."""
    if problem.mode != "gru":
        return jnp.split(from_input + from_state, SUM_COUNTS[problem.architecture.cell], axis=-1)
    input_r, input_z, input_n = jnp.split(from_input, 3, axis=-1)
    state_r, state_z, state_n = jnp.split(from_state, 3, axis=-1)
    return [input_r + state_r, input_z + state_z, input_n, state_n]


def step(problem: Problem, sums: Sequence[jax.Array], last: jax.Array) -> State:
    """The new state, before any projection. `last` is the old state's last part: c, or else h."""
    if problem.mode == "lstm":
        i, f, g, o = sums
        c = problem.clip(jax.nn.sigmoid(f) * last + jax.nn.sigmoid(i) * jnp.tanh(g))
        return jax.nn.sigmoid(o) * jnp.tanh(c), c
    if problem.mode == "gru":
        r, z = map(jax.nn.sigmoid, sums[:2])
        return ((1 - z) * jnp.tanh(sums[2] + r * sums[3]) + z * last,)
    return ((jnp.tanh if problem.mode == "tanh" else jax.nn.relu)(sums[0]),)
