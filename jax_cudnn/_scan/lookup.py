"""Numbers the elements of what a recurrence reads, and looks through how they were made.

That finds what is only a literal or a broadcast, and which products and sums can be joined.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_cudnn._errors import UnsupportedError
from jax_cudnn._recurrence.codegen import primitives
from jax_cudnn._scan import axes
from jax_cudnn._scan.axes import Batch
from jax_cudnn._scan.body import Node, NotACell, Value
from jax_cudnn._scan.known import Derived, Given, Ids, Known
from jax_cudnn._scan.products import Multiplication
from jax_cudnn._scan.program import Term, Terms
from jax_cudnn._shapes import is_symbolic

MOST_ELEMENTS = 1 << 21
# Known values are looked into only so far.
_MOST_DEPTH, _MOST_KNOWN_ELEMENTS, _MOST_KNOWN_ROWS = 16, 1 << 17, 64


def check_size(elements: int) -> None:
    if elements > MOST_ELEMENTS:
        raise NotACell(f"a sequence's step works on more than {MOST_ELEMENTS:,} values")


def checked_shape(value: Value, batch: Batch) -> tuple[int, ...]:
    """For one sequence."""
    shape = axes.example_shape(value, batch)
    if is_symbolic(*shape):
        raise NotACell("the number of the recurrence's units is symbolic")
    check_size(math.prod(shape))
    return shape


class Lookup:
    def __init__(self, terms: Terms, known: Known, in_cycles: set[Node]) -> None:
        self._terms, self._known, self._in_cycles = terms, known, in_cycles
        self._ids: dict[tuple[Value, Batch], Ids] = {}
        self._whole: dict[tuple[Value, Batch], Ids] = {}  # not looked into
        self._literals: dict[Value, Term | None] = {}

    def operand(self, node: Node, n: int, batch: Batch, depth: int = 0) -> Ids:
        """`batch` is that of the node's results."""
        key = node.invars[n], axes.operand_batch(node, n, batch)
        if key not in self._ids:
            self._ids[key] = self._find_ids(*key, depth)
        return self._ids[key]

    def derived(self, operation: Any, node: Node, operands: Sequence[Ids]) -> Ids:
        dtypes = (primitives.working_dtype(each.aval.dtype) for each in node.invars)
        recipe = Derived(operation, list(zip(operands, dtypes, strict=True)))
        return self._known.add_from(recipe, operands[0].shape, *operands)

    def literal(self, value: Value, depth: int = 0) -> Term | None:
        """Its term, if all its elements are one number that the program itself holds."""
        if value not in self._literals:
            try:
                self._literals[value] = self._find_literal(value, depth)
            except UnsupportedError:
                self._literals[value] = None
        return self._literals[value]

    def _find_literal(self, value: Value, depth: int) -> Term | None:
        node = value.node
        if node is None:
            is_literal = value.constant is not None and value.aval.shape == ()
            return self._terms.literal(value.constant, value.aval.dtype) if is_literal else None
        if value.per_step or depth > _MOST_DEPTH:
            return None
        operands: Any = [self.literal(each, depth + 1) for each in node.invars]
        if None in operands or not operands:
            return None
        if axes.is_movement(node) and len(operands) == 1:
            return operands[0]
        return self._terms.apply(primitives.operation_of(node.equation), *operands)

    def _given(self, value: Value, batch: Batch) -> Ids:
        if (key := (value, batch)) not in self._whole:
            shape, per_sequence = checked_shape(value, batch), any(n is not None for n in batch)
            self._whole[key] = self._known.add(Given(key), shape, value.per_step, per_sequence)
        return self._whole[key]

    def _find_ids(self, value: Value, batch: Batch, depth: int) -> Ids:
        node, shape = value.node, checked_shape(value, batch)
        if not (node and depth < _MOST_DEPTH and self._can_look_into(node, batch)):
            return self._given(value, batch)
        if node.name == "dot_general":
            product = Multiplication(node)
            # Looking into its operand too would repeat the work of every layer before it.
            key = product.operand, axes.operand_batch(node, product.side, batch)
            rows = product.rows_of(self._given(*key))
            return product.result_of(product.known_share(self._known, rows)).reshape(shape)
        operands = [self.operand(node, n, batch, depth + 1) for n in range(len(node.invars))]
        if node.name == "add":
            spread = [np.broadcast_to(each, shape).ravel() for each in operands]
            return self.derived(primitives.operation("add"), node, spread).reshape(shape)
        return axes.move(node, operands, batch)[node.outvars.index(value)]

    def _can_look_into(self, node: Node, batch: Batch) -> bool:
        read = list(range(len(node.invars)))
        if node in self._in_cycles or not (
            axes.is_movement(node) or _adds_or_multiplies_floats(node)
        ):
            return False
        if node.name == "dot_general":
            read = [n for n in read if node.invars[n].per_step]
            if len(read) != 1:
                return False
        for n in read:
            own = axes.operand_batch(node, n, batch)
            shape = axes.example_shape(node.invars[n], own)
            may_spread = node.name in ("add", "broadcast_in_dim")
            if own.count(None) != batch.count(None) and not may_spread:
                return False
            if is_symbolic(*shape) or not 0 < math.prod(shape) <= _MOST_KNOWN_ELEMENTS:
                return False
            if node.name == "dot_general":
                contracted = math.prod(shape[axis] for axis in axes.dot_of(node, n).contracted)
                return math.prod(shape) <= _MOST_KNOWN_ROWS * contracted
        return True


def _adds_or_multiplies_floats(node: Node) -> bool:
    """Of 32 bits at most."""
    dtypes = [each.aval.dtype for each in (*node.invars, *node.outvars)]
    return node.name in ("add", "dot_general") and all(
        dtype.name in ("float32", "bfloat16", "float16") for dtype in dtypes
    )
