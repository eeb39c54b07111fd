"""One unit's work: as a graph of terms while it is read, and as a list that can be run."""

import dataclasses
import enum
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_cudnn._errors import UnsupportedError
from jax_cudnn._recurrence import Exchange, Point
from jax_cudnn._recurrence.cell import Arrays
from jax_cudnn._recurrence.codegen.primitives import working_dtype


class Role(enum.Enum):
    LITERAL = "literal"
    APPLY = "apply"  # an operation
    EXCHANGE = "exchange"
    # The fields of a `Point`.
    SUM = "sums"
    STATE = "old"
    SCALAR = "scalars"
    CONSTANT = "constants"
    # What is yet to become one of those.
    KNOWN = "known"
    GATE = "gate"
    TOTAL = "total"
    KEEP = "keep"


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    role: Role
    detail: Any
    operands: "tuple[Term, ...]" = dataclasses.field(default=(), repr=False)
    width: int = 0  # its units; 0 if all units share it
    level: int = 0  # how many stages in a row lead to it


class Terms:
    """Makes terms, and equal ones only once."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Term] = {}

    def make(self, role: Role, detail: Any, *operands: Term, width: int = 0) -> Term:
        width = max([width, *(each.width for each in operands)]) if role == Role.APPLY else width
        is_staged = role in (Role.GATE, Role.TOTAL, Role.KEEP)
        level = max((each.level for each in operands), default=0) + is_staged
        term = Term(role, detail, operands, width, level)
        # A rule need not be linear in its gradient, so two calls of it are not one.
        is_distinct = getattr(detail, "is_reverse_only", False)
        return self._made.setdefault(term if is_distinct else (role, detail, operands, width), term)

    def apply(self, operation: Any, *operands: Term) -> Term:
        return self.make(Role.APPLY, operation, *operands)

    def literal(self, value: Any, dtype: Any = np.float32) -> Term:
        if dtype == np.int64 and np.int32(np.int64(value)) != value:
            raise UnsupportedError("an integer of more than 32 bits")
        dtype = np.dtype(np.int32) if dtype == np.int64 else working_dtype(np.dtype(dtype))
        with np.errstate(over="ignore"):
            return self.make(Role.LITERAL, (dtype, np.asarray(value).astype(dtype).tobytes()))

    def needed_by(self, results: Iterable[Term]) -> list[Term]:
        """Each comes after its operands."""
        needed = set(results)
        for term in reversed(self._made.values()):
            if term in needed:
                needed.update(term.operands)
        return [term for term in self._made.values() if term in needed]


class Instruction(NamedTuple):
    role: Role
    detail: Hashable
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
        place: Callable[[Term], tuple[Role, Hashable]] = lambda term: (term.role, term.detail),
    ) -> "Program":
        """`place` says where in a point to find a term that is no operation."""
        numbers: dict[Term, int] = {}

        def instruction(term: Term) -> Instruction:
            numbers[term] = len(numbers)
            if term.role not in (Role.APPLY, Role.EXCHANGE):
                return Instruction(*place(term))
            return Instruction(term.role, term.detail, tuple(numbers[t] for t in term.operands))

        instructions = tuple(map(instruction, terms))
        return cls(instructions, *(tuple(numbers[t] for t in each) for each in (state, outputs)))

    def __call__(self, at: Point, exchange: Exchange) -> tuple[Arrays, Arrays]:
        values: list[Any] = []
        for role, detail, numbers in self.instructions:
            operands = [values[n] for n in numbers]
            if role == Role.LITERAL:
                value = np.frombuffer(detail[1], detail[0])[0]  # type: ignore[index]
                values.append(jax.lax.full_like(at.old[0], value, value.dtype))
            elif role == Role.APPLY:
                values.append(detail(*operands))  # type: ignore[operator]
            elif role == Role.EXCHANGE:
                at = at._replace(sums=exchange(*operands))
                values.append(None)
            else:
                values.append(getattr(at, role.value)[detail])
        return tuple(values[n] for n in self.state), tuple(values[n] for n in self.outputs)

    def on(self, *operands: jax.Array) -> Arrays:
        """For one with no stage, whose operands stand as its old states."""
        return self(Point((), operands), lambda: ())[0]
