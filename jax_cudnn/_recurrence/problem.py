"""One recurrence in normal form, as the kernels and the scans both take it."""

import dataclasses
import enum
from typing import Any, NamedTuple

import numpy as np

from jax_cudnn._arguments import accumulator_dtype
from jax_cudnn._precision import ResolvedPrecision
from jax_cudnn._recurrence.cell import Cell

SKIP, RESET = 1, 2  # a step's flag, if it isn't 0


class Runner(enum.Enum):
    KERNELS = enum.auto()
    SCANS = enum.auto()
    FASTER = enum.auto()  # for each pass, once its sizes are known


class ProductShape(NamedTuple):
    """A product narrower than the layer takes and gives its first units. The rest it gives as 0."""

    gates: int
    operand_units: int
    result_units: int


@dataclasses.dataclass(frozen=True)
class Problem:
    """The static part of a recurrence."""

    cell: Cell
    dtype: np.dtype  # of the products' operands, and of all that has a row for each step
    precision: ResolvedPrecision
    hidden: int
    shapes: tuple[ProductShape, ...]
    is_reversed: tuple[bool, ...]  # for each direction; of two, the second is
    has_skips: bool
    has_resets: bool
    runner: Runner
    tiling: str | None
    implementation_is_named: bool

    @property
    def has_flags(self) -> bool:
        return self.has_skips or self.has_resets

    @property
    def input_dtype(self) -> np.dtype:
        """Of the input's product. A lone sum takes all the gradient, so it is rounded only once."""
        return accumulator_dtype(self.dtype) if self.cell.sum_count == 1 else self.dtype


class Kept(NamedTuple):
    """What each step started from; zeros at a skipped one.

    The sums are kept, and not their activations: one near 1 would lose its derivative in 16 bits.
    """

    sums: Any
    states: tuple[Any, ...]

    def read_by(self, cell: Cell) -> "Kept":
        """With None for the states that the backward pass doesn't need."""
        pairs = zip(self.states, cell.reads_state, strict=True)
        return Kept(self.sums, tuple(each if is_read else None for each, is_read in pairs))


class StepGradients(NamedTuple):
    from_input: Any
    from_products: tuple[Any, ...]  # None for one that has the same as the input's
