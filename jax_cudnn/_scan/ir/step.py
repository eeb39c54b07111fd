"""One unit's step as terms that still say where their operands come from, and then as a cell."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jax.lax import Precision

from jax_cudnn._recurrence import Cell, Kind, Layer, MatmulShape
from jax_cudnn._scan.ir.body import Value, names
from jax_cudnn._scan.ir.elements import Column, ElementGraph, Row
from jax_cudnn._scan.ir.external import Externals, Ids, span
from jax_cudnn._scan.ir.region import Region
from jax_cudnn._scan.ir.terms import Op, Term, Terms


class Plane:
    """External elements, as `[heads, units]`; or `[heads, 1]` if a head's units share them."""

    def __init__(self, externals: Externals, ids: Ids, is_shared: bool = False) -> None:
        is_uniform = ids.shape[1] > 1 and bool(np.all(ids == ids[:, :1]))
        self.ids = ids[:, :1] if is_uniform else ids
        self.width = 0 if is_shared or is_uniform else ids.shape[1]
        self._externals, self._key = externals, (self.width, self.ids.tobytes())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plane) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __str__(self) -> str:
        return self._externals(self.ids)


@dataclasses.dataclass(frozen=True)
class External(Op):
    """An input that has yet to become part of a sum, a scalar or a constant."""

    plane: Plane

    def __str__(self) -> str:
        return str(self.plane)


@dataclasses.dataclass(frozen=True)
class Scalar(Op):
    """An input of each step that a sequence's units share."""

    plane: Plane

    def __str__(self) -> str:
        return f"scalar {self.plane}"


@dataclasses.dataclass(frozen=True)
class Constant(Op):
    plane: Plane | None  # None for each unit's own number

    def __str__(self) -> str:
        return f"constant {self.plane or 'unit number'}"


@dataclasses.dataclass(frozen=True, eq=False)
class Gate(Op):
    """The part of a matmul that leads from one column to another."""

    rows: list[Row]  # for each head
    result: Column
    operand: Column
    is_stage = True

    def __str__(self) -> str:
        return f"matmul {self.rows[0].matrix}[{span(self.result.places[0])}]"


@dataclasses.dataclass(frozen=True)
class Reduce(Op):
    """One total of several operands, each of its own width."""

    kind: Kind
    widths: tuple[int, ...]
    is_stage = True

    def __str__(self) -> str:
        return f"reduce {self.kind.name.lower()}"


@dataclasses.dataclass(frozen=True)
class Total(Op):
    """The total of one operand over all of the kernel's units."""

    kind: Kind
    is_stage = True

    def __str__(self) -> str:
        return f"total {self.kind.name.lower()}"


@dataclasses.dataclass(frozen=True)
class Keep(Op):
    """Makes its operand a residual, in a sum of its own or in the one that it is added to."""

    joins_sum: bool
    is_stage = True

    def __str__(self) -> str:
        return "keep"


@dataclasses.dataclass(frozen=True)
class Sum(Op):
    """A sum of gates, which are its operands, and of inputs and biases."""

    inputs: tuple[Plane, ...] = ()
    biases: tuple[Plane, ...] = ()

    def __str__(self) -> str:
        return names(["sum", *self.inputs, *(f"bias {plane}" for plane in self.biases)])


class Sink(NamedTuple):
    column: Column
    term: Term


class UnitStep(NamedTuple):
    graph: ElementGraph
    terms: Terms
    states: list[Sink]  # each state's column, and its new value
    outputs: list[Sink]
    hidden: int  # the kernel's units, idle ones too
    reached: frozenset[Plane | Gate] = frozenset()  # what a gradient reaches, once sums are folded

    @property
    def needed(self) -> list[Term]:
        return self.terms.needed_by(sink.term for sink in (*self.states, *self.outputs))

    def __str__(self) -> str:
        numbers = {term: f"t{n}" for n, term in enumerate(self.needed)}
        lines = [
            f"{n} = {names([t.op, *map(numbers.get, t.operands)])}" for t, n in numbers.items()
        ]
        for title, sinks in (("states", self.states), ("outputs", self.outputs)):
            lines.append(f"{title} {names(numbers[sink.term] for sink in sinks)}")
        return "\n".join(lines)


class Result(NamedTuple):
    """The key of one of the cell's final states or outputs, among the arrays at hand."""

    is_output: bool
    number: int

    def __str__(self) -> str:
        return f"{'output' if self.is_output else 'final state'} {self.number}"


class Input(NamedTuple):
    """An array that holds the inputs of the next few sums."""

    planes: int
    dtype: np.dtype | None = None  # if it has its own 16 bits


@dataclasses.dataclass(frozen=True, eq=False)
class Recurrence:
    """A cell, and where each of its operands comes from."""

    region: Region
    cell: Cell
    dtype: np.dtype
    precision: Precision
    heads: int
    hidden: int
    shapes: tuple[MatmulShape, ...]
    state: list[Plane]
    sums: list[Sum]
    gates: list[list[Gate]]  # for each matmul
    scalars: list[Plane]
    constants: list[Plane | None]
    reached: frozenset[Plane | Gate]
    results: list[Ids]  # the new carries after the last step, and then the cycle's outputs
    inputs: tuple[Input, ...] = ()
    outputs: tuple[np.dtype, ...] = ()
    # The 16-bit values that the kernels read or write in the place of their casts to or from these.
    narrow: Mapping[Value, Value] = dataclasses.field(default_factory=dict)

    @property
    def planes(self) -> list[Plane]:
        """All that it reads, but for its matrices."""
        of_sums = (plane for total in self.sums for plane in (*total.inputs, *total.biases))
        return [*self.state, *of_sums, *self.scalars, *filter(None, self.constants)]

    @property
    def result_types(self) -> list[Any]:
        """The types of one step of each of `results`."""
        cycle = self.region.cycle
        return [v.aval for v in (*cycle.old, *(self.narrow.get(v, v) for v in cycle.outputs))]

    @property
    def layer(self) -> Layer:
        return Layer.of(self.cell, self.dtype, self.hidden, self.shapes)

    def __str__(self) -> str:
        digits = "exact" if self.cell.is_exact else "quick"
        lines = [f"cell of {self.heads} x {self.hidden} units, {self.dtype}, {digits}"]
        for field in ("sums", "scalars", "constants"):
            parts = getattr(self, field)
            lines += (f"{field}[{n}] = {part or 'unit number'}" for n, part in enumerate(parts))
        arrays = [f"reads {n} x {dtype or self.dtype}" for n, dtype in self.inputs]
        lines += [*arrays, *(f"writes {dtype}" for dtype in self.outputs)]
        lines += (f"{narrow} stands for {wide}" for wide, narrow in self.narrow.items())
        for n, stage in enumerate(self.cell.stages):
            lines.append(f"stage {n}: {stage.kind.name.lower()} into sums {names(stage.sums)}")
        return "\n".join([*lines, str(self.cell.step)])
