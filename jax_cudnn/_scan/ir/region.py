"""A cycle on its way to a kernel, with what the passes have found out about it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jax_cudnn._scan.ir.axes import Batch
from jax_cudnn._scan.ir.body import Cycle, Node, Partition, Value, names
from jax_cudnn._scan.ir.external import Externals, Ids
from jax_cudnn._scan.ir.terms import Term, Terms


class Flow(NamedTuple):
    """How a derivative meets a cycle, as far as that changes its cell."""

    # For each call with a rule of its own, which operands have tangents. If any has, JAX takes the
    # rule's value in the place of the function's.
    rules: tuple[tuple[Node, tuple[bool, ...]], ...] = ()
    unreached: frozenset[Value] = frozenset()  # its new carries and outputs that get no gradient


class Inputs(NamedTuple):
    """What a cycle reads but doesn't compute."""

    externals: Externals
    ids: Mapping[tuple[Node, int], Ids]  # for such an operand of a node, unless it is a matrix
    terms: Terms
    literals: Mapping[Value, Term]  # for those that are one number, which the program holds


class Region(NamedTuple):
    partition: Partition
    cycle: Cycle
    flow: Flow = Flow()
    joins_heads: bool = False  # whether a matrix's heads run as one block-diagonal matrix
    batches: Mapping[Value, Batch] = {}
    # The places in a `Batch` of the axes along which the matrices differ too, as in an ensemble.
    # They come last, so that a device's part of the sequences has all members.
    members: tuple[int, ...] = ()
    inputs: Inputs = Inputs(Externals(), {}, Terms(), {})
    customs: Mapping[Node, list[Any]] = {}  # for a call with a rule, an operation for each result

    def __str__(self) -> str:
        lines = [str(self.cycle)]
        for n in range(len(self.batches.get(self.cycle.old[0], ()))):
            axes = names(f"{value}.{batch[n]}" for value, batch in self.batches.items())
            lines.append(f"{'member' if n in self.members else 'batch'} axis {axes}")
        externals, ids, _, literals = self.inputs
        if ids:
            lines += ["external", *(f"  {line}" for line in str(externals).splitlines())]
        for value, found in {node.invars[n]: found for (node, n), found in ids.items()}.items():
            if value.name:
                lines.append(f"{value} is {'a literal' if value in literals else externals(found)}")
        lines += (f"{names(node.outvars)} is {names(c)}" for node, c in self.customs.items())
        return "\n".join(lines)
