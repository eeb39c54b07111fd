"""A loop's cycles as one step, for the generic kernels or for a rescheduled loop."""

from collections.abc import Sequence
from typing import NamedTuple

from jax_cudnn._scan.ir.body import Body, Cycle, Node, Partition, Value, names


class Deferrable(NamedTuple):
    """A node that is linear in a constant, whose gradient can be one product after the loop."""

    node: Node
    side: int  # which operand the constant is

    @property
    def weights(self) -> Value:
        return self.node.invars[self.side]

    @property
    def operand(self) -> Value:
        return self.node.invars[1 - self.side]


class WholeStep(NamedTuple):
    partition: Partition
    cycle: Cycle
    constants: list[Value]
    inputs: list[Value]
    products: Sequence[Deferrable]

    @property
    def body(self) -> Body:
        source, cycle = self.partition.body.source, self.cycle
        operands = self.constants, cycle.old, self.inputs
        return Body(source, cycle.nodes, *operands, cycle.new, cycle.outputs)

    def __str__(self) -> str:
        weights = names(dict.fromkeys(product.weights for product in self.products))
        return f"{self.body}" + f"\nafter the loop, the gradients of {weights}" * bool(weights)
