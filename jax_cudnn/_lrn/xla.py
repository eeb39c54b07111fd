"""Local response normalisation in `jax.lax`: the definition, and the path for every platform."""

import dataclasses
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from jax_cudnn._arguments import accumulator_dtype

_MOST_TERMS = 32  # that one sum spells out


@dataclasses.dataclass(frozen=True)
class Problem:
    size: int
    alpha: float
    beta: float
    k: float
    implementation_is_named: bool


def refusals(problem: Problem) -> Iterator[str]:
    return iter(())


def run(problem: Problem, x: jax.Array) -> jax.Array:
    wide, channels = x.astype(accumulator_dtype(x.dtype)), x.shape[-1]
    behind, ahead = (min(n, channels) for n in ((problem.size - 1) // 2, problem.size // 2))
    squares = jnp.pad(wide * wide, [(0, 0)] * (x.ndim - 1) + [(behind, ahead)])
    total = _window_sums(squares, behind + 1 + ahead)
    scale = (problem.k + problem.alpha / problem.size * total) ** -problem.beta
    return (wide * scale).astype(x.dtype)


def _window_sums(values: jax.Array, size: int) -> jax.Array:
    """Sums each window of the last axis apart, so that a large value spoils no other."""
    count = values.shape[-1] - size + 1
    if size <= _MOST_TERMS:
        return functools.reduce(jnp.add, (values[..., n : n + count] for n in range(size)))
    half = size // 2
    halves = _window_sums(values, half)
    total = halves[..., :count] + halves[..., half : half + count]
    return total + values[..., size - 1 :] if size % 2 else total
