"""A recurrence's step as a graph over the single elements of one sequence, and its units."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jax_cudnn._scan.ir.body import Node, NotACell, Value, names
from jax_cudnn._scan.ir.external import Ids, Matrix, span
from jax_cudnn._scan.ir.region import Region
from jax_cudnn._scan.ir.terms import Term, name_of


class ElementKind:
    """All that elements must share to run as the same code."""


@dataclasses.dataclass(frozen=True)
class OldState(ElementKind):
    """An element of an old carry. Its place is its index in the carry."""

    carry: int

    def __str__(self) -> str:
        return f"carry {self.carry}"


@dataclasses.dataclass(frozen=True)
class NewState(ElementKind):
    """An update of a carry's element. Its operands are the old state and the new."""

    def __str__(self) -> str:
        return "update"


@dataclasses.dataclass(frozen=True)
class Input(ElementKind):
    """An element from outside the cycle. Its place is its id among the externals."""

    dtype: np.dtype

    def __str__(self) -> str:
        return "input"


@dataclasses.dataclass(frozen=True)
class Output(ElementKind):
    """An element of one of the cycle's outputs. Its place is its index in that output."""

    number: int

    def __str__(self) -> str:
        return f"output {self.number}"


@dataclasses.dataclass(frozen=True)
class Pointwise(ElementKind):
    operation: Any
    literals: tuple[Term | None, ...]  # for each operand, unless it is an element

    def __str__(self) -> str:
        return name_of(self.operation)


@dataclasses.dataclass(frozen=True)
class RowOperand(ElementKind):
    """An element that enters a matmul or a reduction. Its place is its index in the row."""

    primitive: str

    def __str__(self) -> str:
        return f"into {self.primitive}"


@dataclasses.dataclass(frozen=True)
class RowResult(ElementKind):
    """An element that leaves a matmul or a reduction. Its place is its index in the result."""

    primitive: str

    def __str__(self) -> str:
        return f"from {self.primitive}"


class Row(NamedTuple):
    """One vector that is multiplied or reduced."""

    node: Node
    matrix: Matrix | None = None
    head: int = 0


class Block(NamedTuple):
    """Elements of one kind, with consecutive ids."""

    kind: ElementKind
    ids: Ids
    operands: tuple[Ids, ...]
    places: np.ndarray
    rows: np.ndarray | int  # -1 for none


class ElementGraph(NamedTuple):
    region: Region
    blocks: list[Block]
    rows: list[Row]
    ids: dict[Value, Ids]  # Externals that only pass through have negative ones.
    # For each element, whether it follows from a reduction, and is not yet spread over the units.
    is_shared: np.ndarray

    def refusal(self, otherwise: str) -> NotACell:
        """The error for elements that don't sort into units. It blames the finest cut, if any."""

        def finest(node: Node) -> float:
            size = min(self.ids[v].size for v in (*node.invars, *node.outvars) if v in self.ids)
            return int(size**0.5) if node.name == "transpose" else size

        nodes = self.region.cycle.nodes
        if cuts := [node for node in nodes if node.name in _CUTS]:
            return min(cuts, key=finest).refusal(f"a shuffle of the units, or {otherwise}")
        stages = sorted((row.node for row in self.rows), key=lambda n: n.name == "dot_general")
        blamed = stages[0] if stages else nodes[-1]
        return blamed.refusal(f"work that mixes the batch, or {otherwise}")

    def __str__(self) -> str:
        def line(block: Block) -> str:
            operands = [f"e[{span(ids)}]" for ids in block.operands]
            if isinstance(block.kind, Input):
                operands = [self.region.inputs.externals(block.places)]
            return f"e[{span(block.ids)}] = {names([block.kind, *operands])}"

        return "\n".join(map(line, self.blocks))


_CUTS = "slice", "split", "concatenate", "transpose", "stack", "unstack", "tile"


@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    """The same element of every unit of one kind. Its arrays are `[heads, units]`."""

    kind: Any  # an `ElementKind`
    operands: "tuple[Column, ...]" = dataclasses.field(repr=False)
    places: np.ndarray
    rows: np.ndarray
    is_shared: bool

    @property
    def width(self) -> int:
        return self.places.shape[1]


class Units(NamedTuple):
    graph: ElementGraph
    columns: list[Column]  # Each comes after its operands, and a row's results after its operands.

    def __str__(self) -> str:
        numbers = {column: f"u{n}" for n, column in enumerate(self.columns)}
        return "\n".join(
            f"{name}[{len(column.places)},{column.width}] = "
            + names([column.kind, *map(numbers.get, column.operands)])
            for column, name in numbers.items()
        )
