"""A loop's body as one flat list of equations, and its partition into cycles."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jax_cudnn._errors import UnsupportedError
from jax_cudnn._jax import jaxprs
from jax_cudnn._jax.sources import source_of


class NotACell(UnsupportedError):
    """A loop can't be fused. The message is the reason, in the user's terms."""


class Packing(NamedTuple):
    """For each carry of a scan, how many layers it holds; 0 if it stays whole."""

    counts: tuple[int, ...]

    def unpack(self, carries: Sequence[Any]) -> list[Any]:
        pairs = zip(carries, self.counts, strict=True)
        return [part for carry, n in pairs for part in (jnp.unstack(carry) if n else [carry])]

    def pack(self, parts: Sequence[Any]) -> list[Any]:
        rest = iter(parts)
        return [jnp.stack([next(rest) for _ in range(n)]) if n else next(rest) for n in self.counts]

    def unpack_flags(self, flags: Sequence[bool]) -> list[bool]:
        return [flag for flag, n in zip(flags, self.counts, strict=True) for _ in range(n or 1)]

    def pack_flags(self, flags: Sequence[bool]) -> list[bool]:
        rest = iter(flags)
        return [any([next(rest) for _ in range(n or 1)]) for n in self.counts]


class Source(NamedTuple):
    """A scan's body, as a closed jaxpr."""

    program: Any
    constant_count: int
    packing: Packing
    copies: int = 1  # An outer `vmap` makes this many of each sequence.
    join: Any = None  # the `Join` of an associative scan
    is_large: bool = False  # whether all steps' states would cost more to keep than to find again
    is_symbolic: bool = False  # whether its length or any size is
    names_tiling: bool = False  # Only a cell has tilings that can be named.
    is_generic: bool = False  # whether it is for the generic kernels, though it may be a cell
    rescheduled_for: str = ""  # If it is to stay XLA's loop, this says why.
    keeps_branches: bool = False
    policies: frozenset[Any] = frozenset()  # of the checkpoints that a pass has inlined

    @property
    def carry_count(self) -> int:
        return sum(count or 1 for count in self.packing.counts)

    @property
    def choices(self) -> dict[str, Any]:
        """What its compiling was asked for."""
        names = "copies", "join", "names_tiling", "is_generic", "rescheduled_for"
        return {name: getattr(self, name) for name in names}

    def __str__(self) -> str:
        return str(self.program)


@dataclasses.dataclass(eq=False)
class Value:
    aval: Any
    node: "Node | None" = dataclasses.field(default=None, repr=False)
    constant: Any = None  # if the program itself holds it
    per_step: bool = False  # whether it changes from step to step
    carries: int = 0  # a bit for each carry whose old value it depends on
    name: str = ""

    def __str__(self) -> str:
        return self.name or (str(self.constant) if self.aval.shape == () else "array")


@dataclasses.dataclass(eq=False)
class Node:
    """An equation of the inlined body. A function that is called twice makes two nodes of each."""

    calls: tuple[JaxprEqn, ...]  # those that lead to it, and then itself
    invars: list[Value]
    outvars: list[Value] = dataclasses.field(default_factory=list)
    is_narrow: bool = False  # whether it holds a matmul that is at "highest" only for its sizes
    effects = ()

    @property
    def equation(self) -> JaxprEqn:
        return self.calls[-1]

    @functools.cached_property
    def name(self) -> str:
        """Its primitive's name, which matches no other if it has a parameter that we don't know."""
        name, unknown = jaxprs.name_of(self.equation), jaxprs.unknown_parameter(self.equation)
        return f"{name} with {unknown}" if unknown else name

    def refusal(self, what: str) -> NotACell:
        return NotACell(f"the recurrence holds {what} ({self.name} at {source_of(self.calls)})")

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Adds this line to an `UnsupportedError` that says what is in the way."""
        try:
            yield
        except UnsupportedError as error:
            raise error if isinstance(error, NotACell) else self.refusal(str(error)) from None

    def __str__(self) -> str:
        remark = "  # exact" * self.is_narrow
        return f"{_typed(self.outvars)} = {self.name} {names(self.invars)}".rstrip() + remark


class Body(NamedTuple):
    source: Source
    nodes: list[Node]
    constants: list[Value]
    old: list[Value]
    inputs: list[Value]
    new: list[Value]
    outputs: list[Value]

    def __str__(self) -> str:
        operands = {"constants": self.constants, "carries": self.old, "inputs": self.inputs}
        lines = [f"{role} {_typed(values)}" for role, values in operands.items() if values]
        lines += [*(f"  {node}" for node in self.nodes), f"carries {names(self.new)}"]
        return "\n".join(lines + [f"outputs {names(self.outputs)}"] * bool(self.outputs))


class Cycle(NamedTuple):
    """Carries that depend on each other. One that depends on no carry of its own has no nodes."""

    carries: tuple[int, ...]
    old: list[Value]
    new: list[Value]
    nodes: list[Node]
    outputs: list[Value]  # its values, old carries too, that something else reads

    @property
    def values(self) -> list[Value]:
        return [*self.old, *(value for node in self.nodes for value in node.outvars)]

    @property
    def is_delay(self) -> bool:
        return not self.new[0].carries >> self.carries[0] & 1 and len(self.carries) == 1

    @property
    def needs_kernel(self) -> bool:
        return not self.is_delay and any(jaxprs.is_float(value.aval) for value in self.values)

    @property
    def increment(self) -> Value | None:
        """What it adds at each step, if it is a running sum."""
        if len(self.carries) > 1 or [node.name for node in self.nodes] != ["add"]:
            return None
        return next((value for value in self.nodes[0].invars if value is not self.old[0]), None)

    @property
    def terms(self) -> list[tuple[bool, Value]]:
        """What it adds and subtracts at each step, if it does nothing else. True is subtracted."""
        total, found = self.old[0], []
        for node in self.nodes:
            others = [value for value in node.invars if value not in self.values]
            adds = node.name == "add" and total in node.invars
            if len(others) != 1 or not (adds or (node.name == "sub" and node.invars[0] is total)):
                return []
            total = node.outvars[0]
            found.append((not adds, others[0]))
        return found if self.new == [total] and set(self.outputs) <= {*self.old, total} else []

    def __str__(self) -> str:
        read = f", giving {names(self.outputs)}" * bool(self.outputs)
        title = f"cycle {names(self.old)} -> {names(self.new)}{read}"
        return "\n".join([title, *(f"  {node}" for node in self.nodes)])


class Partition(NamedTuple):
    """A body's cycles. All else is hoisted: it runs on all steps at once."""

    body: Body
    cycles: list[Cycle]  # Each needs only those before it.
    stepwise: set[Node]  # the hoisted nodes that need a loop of their own
    # The hoisted nodes that hold a `custom_vjp` that isn't linear. `vmap` would hand it the sum of
    # the gradients of an operand that isn't mapped, so all their floats must be mapped.
    nonlinear: set[Node]
    may_be_mapped: bool  # whether `vmap` leaves the meaning of all hoisted nodes alone

    @property
    def in_kernels(self) -> set[Node]:
        return {node for cycle in self.cycles if cycle.needs_kernel for node in cycle.nodes}

    def __str__(self) -> str:
        in_cycles = {node for cycle in self.cycles for node in cycle.nodes}
        hoisted = [node for node in self.body.nodes if node not in in_cycles]
        groups = {
            "once": [n for n in hoisted if not n.outvars[0].per_step],
            "all steps at once": [
                n for n in hoisted if n.outvars[0].per_step and n not in self.stepwise
            ],
            "step by step": [n for n in hoisted if n in self.stepwise],
        }
        parts = [[title, *map(str, nodes)] for title, nodes in groups.items() if nodes]
        return "\n".join([*map("\n  ".join, parts), *map(str, self.cycles)])


def names(values: Iterable[object]) -> str:
    return " ".join(map(str, values))


def _typed(values: Iterable[Value]) -> str:
    return names(f"{value}:{value.aval.str_short(short_dtypes=True)}" for value in values)
