"""One recurrence in normal form, as the kernels and the scans both take it."""

import dataclasses
import enum
from typing import Any, NamedTuple, Self

import numpy as np

from jax_cudnn._arguments import accumulator_dtype
from jax_cudnn._precision import ResolvedPrecision
from jax_cudnn._recurrence.arrays import Array
from jax_cudnn._recurrence.cell import Cell, ReductionShape

SKIP, RESET = 1, 2  # a step's flag, if it isn't 0


class Runner(enum.Enum):
    KERNELS = enum.auto()
    FASTER = enum.auto()  # for each pass, once its sizes are known


class MatmulShape(NamedTuple):
    """A matmul narrower than the layer takes and gives its first units. The rest it gives as 0."""

    gates: int
    operand_units: int
    result_units: int


class Layer(NamedTuple):
    """All that decides whether a GPU holds a recurrence."""

    hidden: int
    shapes: tuple[MatmulShape, ...]
    reductions: ReductionShape
    has_exact_matmuls: bool

    @classmethod
    def of(cls, cell: Cell, dtype: np.dtype, hidden: int, shapes: tuple[MatmulShape, ...]) -> Self:
        is_exact = cell.is_exact and bool(shapes) and dtype == np.float32
        return cls(hidden, shapes, cell.reduction_shape, is_exact)


@dataclasses.dataclass(frozen=True)
class Problem:
    """The static part of a recurrence."""

    cell: Cell
    dtype: np.dtype  # of the matmuls' operands, and of the residuals
    precision: ResolvedPrecision
    hidden: int
    shapes: tuple[MatmulShape, ...]
    is_reversed: tuple[bool, ...]  # for each direction; of two, the second is
    has_skips: bool
    has_resets: bool
    runner: Runner
    tiling: str | None
    implementation_is_named: bool
    output_dtypes: tuple[np.dtype, ...] = ()  # if any is narrower than `dtype`
    # How many sequences lie after time in memory: 1 is batch first. With 0 all do, whatever `vmap`
    # adds to them. It only spares copies, and never changes a result.
    inner_batch: int = 0

    @property
    def outputs(self) -> tuple[Array, ...]:
        return tuple(map(Array, self.output_dtypes or (self.dtype,) * self.cell.output_count))

    @property
    def layer(self) -> Layer:
        return Layer.of(self.cell, self.dtype, self.hidden, self.shapes)

    @property
    def has_flags(self) -> bool:
        return self.has_skips or self.has_resets

    @property
    def input_dtype(self) -> np.dtype:
        """The dtype of the input's matmul.

        A lone sum takes all the gradient, so it is rounded only once.
        """
        is_lone = self.cell.sum_count == 1 and self.cell.matmuls
        return accumulator_dtype(self.dtype) if is_lone else self.dtype


class Residuals(NamedTuple):
    """What each step started from; zeros at a skipped one.

    These are sums, not their activations: one near 1 would lose its derivative in 16 bits.
    """

    sums: Any  # the inputs that its slopes read, if the cell has no stage
    totals: Any  # in float32 at least, or None
    states: tuple[Any, ...]


class StepGradients(NamedTuple):
    inputs: Any
    matmuls: tuple[Any, ...]  # of its last gates, or None if the input's serve for all
    scalars: Any  # each unit's share, or None
