"""Local response normalisation in `jax.lax`: the definition, and the path for every platform."""

import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from jax_cudnn._arguments import accumulator_dtype


@dataclasses.dataclass(frozen=True)
class Problem:
    size: int
    alpha: float
    beta: float
    k: float
    strict: bool  # whether the user named the implementation


def refusals(problem: Problem) -> Iterator[str]:
    return iter(())


def run(problem: Problem, x: jax.Array) -> jax.Array:
    wide, channels = x.astype(accumulator_dtype(x.dtype)), x.shape[-1]
    behind, ahead = (min(n, channels) for n in ((problem.size - 1) // 2, problem.size // 2))
    squares = jnp.pad(wide * wide, [(0, 0)] * (x.ndim - 1) + [(behind, ahead)])
    total = sum(squares[..., n : n + channels] for n in range(behind + 1 + ahead))
    scale = (problem.k + problem.alpha / problem.size * total) ** -problem.beta
    return (wide * scale).astype(x.dtype)
