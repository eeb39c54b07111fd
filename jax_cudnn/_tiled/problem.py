"""The static part of a tiled scan.

All its arrays have the same axes: the groups with time among them, the units, and the row. An input
has a size of 1 along an axis that it lacks. Constants and states lack no group and no unit, and
have an entry along time for each chunk.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jax_cudnn._tiled.step import Step
from jax_cudnn._transforms.kernel import Arrays

MOST_ROW_SIZE = 256
MOST_GROUP_AXES = 5
MOST_VALUES = 20  # A step's operands and outputs. With their gradients, a launch takes up to 60.


class Join(NamedTuple):
    """Says that a scan's states start with an operator's total, and a flag that it has started.

    Attributes:
        combine: The operator, on lists of arrays that broadcast against each other.
        size: The number of arrays in a total.
        accumulates: Whether a total may grow without decay, and so lose digits at each step.
        has_free_slopes: Whether any order gives the same gradients. Ties in a maximum don't.
    """

    combine: Callable[[Arrays, Arrays], Arrays]
    size: int
    accumulates: bool
    has_free_slopes: bool


class Tiling(NamedTuple):
    lanes: int  # the threads that share a unit's row
    threads: int  # of a block, that step units
    run: int  # the steps of a tile
    segment_runs: int  # the runs between two states that training keeps
    chunk_steps: int  # Each chunk of time starts from a state of its own.
    copiers: int = 0  # a block's further threads, which only help to move its tiles

    @property
    def segment_steps(self) -> int:
        return self.run * self.segment_runs

    def __str__(self) -> str:
        return f"tiled_{self.lanes}x{self.threads}x{self.run}x{self.segment_runs}"


@dataclasses.dataclass(frozen=True)
class Problem:
    step: Step
    output_dtypes: tuple[np.dtype, ...]
    steps: int
    units: int
    time_axis: int
    is_reversed: bool
    tiling: Tiling
    implementation_is_named: bool

    @property
    def batch_axis(self) -> int:
        """The first group, which `vmap` joins and which a mesh may split."""
        return 0 if self.time_axis else 1

    @property
    def chunks(self) -> int:
        return -(-self.steps // self.tiling.chunk_steps)

    @property
    def block_units(self) -> int:
        return min(self.tiling.threads // self.tiling.lanes, self.units)

    @property
    def unit_blocks(self) -> int:
        return -(-self.units // self.block_units)
