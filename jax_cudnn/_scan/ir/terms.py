"""One unit's work: as a graph of terms while it is compiled, and as a list that can be run."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from jax_cudnn import _recurrence
from jax_cudnn._errors import UnsupportedError
from jax_cudnn._recurrence.cell import Arrays, Point
from jax_cudnn._recurrence.codegen.primitives import working_dtype


class Op:
    """What a term does with its operands. `step.py` has the ops that no `Program` holds."""

    is_stage: ClassVar[bool] = False  # whether it needs other units too


@dataclasses.dataclass(frozen=True)
class Literal(Op):
    dtype: np.dtype
    bits: bytes

    @property
    def value(self) -> Any:
        return np.frombuffer(self.bits, self.dtype)[0]

    def __str__(self) -> str:
        return str(self.value)


@dataclasses.dataclass(frozen=True)
class Apply(Op):
    operation: Any

    def __str__(self) -> str:
        return name_of(self.operation)


@dataclasses.dataclass(frozen=True)
class Read(Op):
    field: str  # of a `Point`
    index: int

    def __str__(self) -> str:
        return f"{self.field}[{self.index}]"


@dataclasses.dataclass(frozen=True)
class Exchange(Op):
    """Hands its operands to the next stage."""

    def __str__(self) -> str:
        return "exchange"


def name_of(operation: Any) -> str:
    name = getattr(operation, "name", None) or getattr(operation, "__name__", None)
    return (name or str(operation)).lstrip("_")


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    op: Any
    operands: "tuple[Term, ...]" = dataclasses.field(default=(), repr=False)
    width: int = 0  # its units; 0 if all units share it
    level: int = 0  # how many stages in a row lead to it


class Terms:
    """Makes terms, and equal ones only once."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Term] = {}

    def make(self, op: Op, *operands: Term, width: int = 0) -> Term:
        is_distinct = False
        if isinstance(op, Apply):
            width = max([width, *(operand.width for operand in operands)])
            # A rule need not be linear in its gradient, so two calls of it are not one.
            is_distinct = getattr(op.operation, "is_reverse_only", False)
        level = max((operand.level for operand in operands), default=0) + op.is_stage
        term = Term(op, operands, width, level)
        return self._made.setdefault(term if is_distinct else (op, operands, width), term)

    def apply(self, operation: Any, *operands: Term) -> Term:
        return self.make(Apply(operation), *operands)

    def literal(self, value: Any, dtype: Any = np.float32) -> Term:
        if dtype == np.int64 and np.int32(np.int64(value)) != value:
            raise UnsupportedError("an integer of more than 32 bits")
        dtype = np.dtype(np.int32) if dtype == np.int64 else working_dtype(np.dtype(dtype))
        with np.errstate(over="ignore"):
            return self.make(Literal(dtype, np.asarray(value).astype(dtype).tobytes()))

    def needed_by(self, results: Iterable[Term]) -> list[Term]:
        """The terms that the results need, each after its operands."""
        needed = set(results)
        for term in reversed(self._made.values()):
            if term in needed:
                needed.update(term.operands)
        return [term for term in self._made.values() if term in needed]


class Instruction(NamedTuple):
    op: Op
    operands: tuple[int, ...] = ()  # earlier instructions


@dataclasses.dataclass(frozen=True)
class Program:
    """A cell's step. Equal programs are one cell, so they compile once."""

    instructions: tuple[Instruction, ...] = dataclasses.field(repr=False)
    state: tuple[int, ...]
    outputs: tuple[int, ...] = ()

    @classmethod
    def of(
        cls,
        terms: Sequence[Term],
        state: Sequence[Term],
        outputs: Sequence[Term] = (),
        place: Callable[[Term], Op] = lambda term: term.op,
    ) -> "Program":
        """Numbers the terms. `place` says where in a point to find one that is no operation."""
        numbers = {term: n for n, term in enumerate(terms)}

        def numbered(terms: Sequence[Term]) -> tuple[int, ...]:
            return tuple(numbers[term] for term in terms)

        instructions = (
            Instruction(term.op, numbered(term.operands))
            if isinstance(term.op, Apply | Exchange)
            else Instruction(place(term))
            for term in terms
        )
        return cls(tuple(instructions), numbered(state), numbered(outputs))

    def __call__(self, at: Point, exchange: _recurrence.Exchange) -> tuple[Arrays, Arrays]:
        values: list[Any] = []
        for op, numbers in self.instructions:
            operands = [values[n] for n in numbers]
            match op:
                case Literal():
                    values.append(jax.lax.full_like(at.old[0], op.value, op.dtype))
                case Apply(operation):
                    values.append(operation(*operands))
                case Read(field, index):
                    values.append(getattr(at, field)[index])
                case Exchange():
                    at = at._replace(sums=exchange(*operands))
                    values.append(None)
        return tuple(values[n] for n in self.state), tuple(values[n] for n in self.outputs)

    def on(self, *operands: jax.Array) -> Arrays:
        """Runs a program that has no stage, with these operands as its old states."""
        return self(Point((), operands), lambda: ())[0]

    def __str__(self) -> str:
        def line(start: object, numbers: Sequence[int]) -> str:
            return " ".join([str(start), *(f"t{n}" for n in numbers)])

        lines = [
            line(op if isinstance(op, Exchange) else f"t{n} = {op}", operands)
            for n, (op, operands) in enumerate(self.instructions)
        ]
        return "\n".join([*lines, line("states", self.state), line("outputs", self.outputs)])
