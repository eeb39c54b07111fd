"""CTC as a `lax.scan`: the definition of the operation, and the path for every platform."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from jax_cudnn._ctc.problem import LOG_ZERO, Inputs, Problem
from jax_cudnn._dispatch import scan_unroll


def refusals(problem: Problem) -> Iterator[str]:
    return iter(())


def run(problem: Problem, inputs: Inputs) -> jax.Array:
    return jax.vmap(_sequence_loss, in_axes=(1, 0, 0, 0))(*inputs)


def _sequence_loss(
    scores: jax.Array, columns: jax.Array, label_count: jax.Array, frame_count: jax.Array
) -> jax.Array:
    # The states are the labels with a blank before, between and after them.
    classes = jax.lax.pad(columns, jnp.zeros((), columns.dtype), [(1, 1, 1)])
    may_jump = classes != _shifted(classes, 2, 0)
    states = jnp.arange(classes.shape[0], dtype=label_count.dtype)
    is_used = states <= 2 * label_count

    def step(paths: jax.Array, frame: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        emissions, is_valid = frame
        jumped = jnp.where(may_jump, _shifted(paths, 2, LOG_ZERO), LOG_ZERO)
        extended = _log_sum(paths, _shifted(paths, 1, LOG_ZERO), jumped)
        extended = jnp.where(is_used, jnp.maximum(extended + emissions, LOG_ZERO), LOG_ZERO)
        # Keeping the best path at 0 keeps float32's digits, however long the sequence.
        best = jax.lax.stop_gradient(extended.max())
        return jnp.where(is_valid, extended - best, paths), jnp.where(is_valid, best, 0)

    emissions = scores[:, classes]
    start = jnp.where(states == 0, jnp.zeros_like(emissions[0]), LOG_ZERO)
    is_valid = jnp.arange(scores.shape[0], dtype=frame_count.dtype) < frame_count
    unroll = scan_unroll(scores.shape[0])
    paths, offsets = jax.lax.scan(step, start, (emissions, is_valid), unroll=unroll)
    return (
        -jax.nn.logsumexp(jnp.where(states >= 2 * label_count - 1, paths, LOG_ZERO)) - offsets.sum()
    )


def _log_sum(*terms: jax.Array) -> jax.Array:
    top = jax.lax.stop_gradient(functools.reduce(jnp.maximum, terms))
    return top + jnp.log(sum(jnp.exp(term - top) for term in terms))


def _shifted(values: jax.Array, places: int, filler: float) -> jax.Array:
    return jnp.pad(values, (places, 0), constant_values=filler)[:-places]
