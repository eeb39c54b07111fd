"""A loop as independent units that each hold numbers and rows, for the tiled kernels."""

from collections.abc import Sequence
from typing import NamedTuple

from jax_cudnn._scan.ir.body import Cycle, Node, Partition, Value, names
from jax_cudnn._tiled.step import Step

Labels = tuple[int | None, ...]  # For each of a value's axes, which of the state's it is.


class Aligned(NamedTuple):
    """All that depends on the state and runs in the kernel, lined up with the largest state.

    Attributes:
        cycle: The cycles that it holds as one, with the work that reads them.
        sizes: Of the state's axes.
        row: The axis that is summed over, if any.
        too_long: The size of an axis that is summed over outside, since no row is that long.
    """

    partition: Partition
    cycle: Cycle
    sizes: tuple[int, ...]
    row: int | None
    labels: dict[Value, Labels]
    operand_labels: dict[Node, tuple[Labels, ...]]
    too_long: int = 0

    def __str__(self) -> str:
        lines = (f"{value} along {labels}" for value, labels in self.labels.items())
        return "\n".join([f"axes {self.sizes}, row {self.row}", str(self.cycle), *lines])


class Operand(NamedTuple):
    value: Value
    labels: Labels

    def __str__(self) -> str:
        return f"{self.value}{list(self.labels)}"


class TiledRecurrence(NamedTuple):
    aligned: Aligned
    row: int | None  # With no sum, it may be an axis that the largest input lacks.
    constants: Sequence[Operand]
    inputs: Sequence[Operand]
    step: Step
    # For each carry, the step's state that gives its final value. A carry that only copies another
    # has none of its own.
    owners: Sequence[int]

    @property
    def carries(self) -> list[Operand]:
        return [Operand(value, self.aligned.labels[value]) for value in self.aligned.cycle.old]

    @property
    def outputs(self) -> list[Operand]:
        return [Operand(value, self.aligned.labels[value]) for value in self.aligned.cycle.outputs]

    def is_state_sized(self, operand: Operand) -> bool:
        return len(set(operand.labels) - {None}) == len(self.aligned.sizes)

    @property
    def has_matrix_state(self) -> bool:
        """Whether broadcasts build the state and a sum reads it, so that it needn't be stored."""
        shares_row = self.aligned.row is not None or any(self.row in x.labels for x in self.inputs)
        is_larger = not any(map(self.is_state_sized, (*self.inputs, *self.outputs)))
        return self.row is not None and bool(self.inputs) and shares_row and is_larger

    def __str__(self) -> str:
        roles = "constants", "carries", "inputs", "outputs"
        lines = (f"{role} {names(getattr(self, role))}" for role in roles)
        return "\n".join([f"row {self.row}", *lines, str(self.step.program)])
