"""One CTC call in normal form, as every implementation receives it."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

# Stands for the logarithm of 0, and keeps sums and gradients finite.
LOG_ZERO = -1e30


@dataclasses.dataclass(frozen=True)
class Problem:
    dtype: np.dtype  # of the sums: float32 or float64
    max_labels: int
    deterministic: bool
    implementation_is_named: bool


class Inputs(NamedTuple):
    """Sequences that each have at least one frame and one alignment.

    Only the classes that a sequence uses matter, so each has a table of its own: the blank, and
    then one column for each label.
    """

    scores: jax.Array  # [time, batch, 1 + max_labels]: logarithms of probabilities
    columns: jax.Array  # [batch, max_labels]: the column of the first label equal to each
    label_counts: jax.Array  # [batch]
    frame_counts: jax.Array  # [batch]
