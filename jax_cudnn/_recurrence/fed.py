"""A forward pass that takes the matmul of a narrow input in its own kernel."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np

from jax_cudnn._recurrence import device
from jax_cudnn._recurrence.arrays import Sizes
from jax_cudnn._recurrence.bridge import Bridge, Feed
from jax_cudnn._recurrence.codegen.emit import emit_cell
from jax_cudnn._recurrence.parts import Link, with_first
from jax_cudnn._recurrence.passes import Forward
from jax_cudnn._recurrence.problem import Problem
from jax_cudnn._shapes import Size, resize_units
from jax_cudnn._transforms.kernel import Arrays

_PIECE_BYTES = 16  # The kernel reads this many at once.
_MOST_EXACT_INPUTS = 12  # It multiplies up to this many with all of float32's digits.
_MOST_INPUTS = 256


def may_be_fed(problem: Problem, inputs: int) -> bool:
    """Whether the input's matmul can run beside the cell's first, and be added when that is."""
    cell = problem.cell
    return (
        0 < inputs <= _MOST_INPUTS
        and bool(cell.matmuls)
        and cell.stages[0] == cell.matmuls[0]
        and len(cell.stages[0].sums) == cell.input_gates
        and emit_cell(cell).starts_without_sums
        and not problem.layer.has_exact_matmuls
    )


@dataclasses.dataclass(frozen=True)
class Fed(Link):
    """Its operands and results are those of a chain of the two."""

    parts: tuple[Bridge, Forward]

    @classmethod
    def if_faster(cls, first: Link, second: Link, sizes: Sizes) -> Self | None:
        if not (isinstance(first, Bridge) and isinstance(second, Forward)):
            return None
        has_digits = first.fits_kernel or first.inputs <= _MOST_EXACT_INPUTS
        if not (has_digits and may_be_fed(second.problem, first.inputs)):
            return None
        fed = cls(second.problem, (first, second))
        return fed if device.feed_microseconds(fed.attributes(sizes.batch), sizes) < 0 else None

    @property
    def _width(self) -> int:
        inputs = self.parts[0].inputs
        return inputs + -inputs % (_PIECE_BYTES // self.problem.dtype.itemsize)

    def kinds(self) -> tuple[Any, Any]:
        (feed, _), (operands, results) = (part.kinds() for part in self.parts)
        return [feed, with_first(operands, None)], [None, results]

    def result_types(self, sizes: Sizes) -> Sequence[Any]:
        return self.parts[1].result_types(sizes)

    def attributes(self, batch: Size) -> dict[str, Any]:
        return self.parts[1].attributes(batch) | {"feed_inputs": np.int64(self._width)}

    def microseconds(self, sizes: Sizes, copies: int) -> float:
        return sum(part.microseconds(sizes, copies) for part in self.parts)

    def sources(self, sizes: Sizes, limits: Any) -> list[str]:
        return [device.source(self.attributes(sizes.batch), limits, sizes)]

    def launch(self, *operands: jax.Array) -> Arrays:
        (feed, own), (bridge, forward) = self.named(operands), self.parts
        if feed.constant is not None:  # The kernel rounds nothing before it adds the biases.
            moved = resize_units(feed.constant, bridge.gates, own.biases.shape[-1])
            own = own._replace(biases=own.biases + moved)
        rows, matrix = (
            resize_units(array, bridge.inputs, self._width)
            for array in (bridge.dropped(feed.rows, feed.mask), feed.matrix)
        )
        plain = Fed(self.problem, (Bridge(bridge.problem, bridge.gates, self._width), forward))
        operands, sizes = tuple(jax.tree.leaves([Feed(rows, matrix), own])), self.sizes(operands)
        attributes = self.attributes(sizes.batch)
        mail = device.mail_type(self.problem, attributes, sizes)
        return plain.call("fused_forward", operands, mail, **attributes)

    def reference(self, *operands: jax.Array) -> Arrays:
        (feed, own), (bridge, forward) = self.named(operands), self.parts
        gates = bridge.reference(*jax.tree.leaves(feed))
        return forward.reference(*gates, *jax.tree.leaves(own))
