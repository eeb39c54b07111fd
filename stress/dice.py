"""Seeded choices, and the scales that a dtype has room for."""

from typing import Any

import jax
import numpy as np

from stress.judge import Trial


class Dice:
    def __init__(self, seed: int, stream: int = 1) -> None:
        self.rng = np.random.default_rng([seed, stream])  # apart from the tests' draws

    def pick(self, *choices: Any) -> Any:
        return choices[self.rng.integers(len(choices))]

    def pick_many(self, count: int, *choices: Any) -> list[Any]:
        return [self.pick(*choices) for _ in range(count)]


def huge_scale(arithmetic: str) -> float:
    """A power of two, so that scaling rounds nothing. Its square is still in range."""
    return 2.0**4 if arithmetic == "float16" else 2.0**40


def scaled(tree: Any, factor: float) -> Any:
    return jax.tree.map(lambda array: array * array.dtype.type(factor), tree)


def with_extreme_cotangents(operands: tuple[Any, ...], arithmetic: str) -> list[Trial]:
    huge = huge_scale(arithmetic)
    return [Trial("huge cotangents", operands, huge), Trial("tiny cotangents", operands, 1 / huge)]
