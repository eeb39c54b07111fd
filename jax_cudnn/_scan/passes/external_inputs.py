"""Numbers the elements of what a cycle reads, and looks through how they were made.

That finds what is only a literal or a broadcast, and which matmuls and sums can be joined.
"""

import math

import numpy as np

from jax_cudnn._errors import UnsupportedError
from jax_cudnn._recurrence.codegen import primitives
from jax_cudnn._scan.ir import axes
from jax_cudnn._scan.ir.axes import Batch, Batched
from jax_cudnn._scan.ir.body import Node, Value
from jax_cudnn._scan.ir.external import Externals, Given, Ids
from jax_cudnn._scan.ir.matmul import Matmul
from jax_cudnn._scan.ir.region import Inputs, Region
from jax_cudnn._scan.ir.terms import Term, Terms
from jax_cudnn._shapes import is_symbolic

# External values are looked into only so far.
_MOST_DEPTH, _MOST_ELEMENTS, _MOST_ROWS = 16, 1 << 17, 64


def external_inputs(region: Region) -> Region:
    finder, ids, literals = _Finder(region), {}, {}
    for node in region.cycle.nodes:
        batch = region.batches[node.outvars[0]]
        for n, value in enumerate(node.invars):
            is_matrix = node.name == "dot_general" and not value.per_step
            if value not in region.batches and not is_matrix:
                with node.blamed():
                    ids[node, n] = finder.ids(Batched.of_operand(node, n, batch))
                if literal := finder.literal(value):
                    literals[value] = literal
    return region._replace(inputs=Inputs(finder.externals, ids, finder.terms, literals))


class _Finder:
    def __init__(self, region: Region) -> None:
        self.externals, self.terms = Externals(), Terms()
        self._members, self._in_kernels = region.members, region.partition.in_kernels
        self._ids: dict[Batched, Ids] = {}
        self._whole: dict[Batched, Ids] = {}  # not looked into
        self._literals: dict[Value, Term | None] = {}

    def ids(self, key: Batched, depth: int = 0) -> Ids:
        if key not in self._ids:
            self._ids[key] = self._find_ids(key, depth)
        return self._ids[key]

    def literal(self, value: Value, depth: int = 0) -> Term | None:
        """A value's term, if all its elements are one number that the program itself holds."""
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
            return self.terms.literal(value.constant, value.aval.dtype) if is_literal else None
        if value.per_step or depth > _MOST_DEPTH:
            return None
        operands = list(filter(None, (self.literal(v, depth + 1) for v in node.invars)))
        if not operands or len(operands) < len(node.invars):
            return None
        if axes.is_movement(node) and len(operands) == 1:
            return operands[0]
        return self.terms.apply(primitives.operation_of(node.equation), *operands)

    def _given(self, key: Batched) -> Ids:
        if key not in self._whole:
            changes = key.value.per_step, key.has_sequences(self._members)
            self._whole[key] = self.externals.add(Given(key), key.checked_shape(), *changes)
        return self._whole[key]

    def _find_ids(self, key: Batched, depth: int) -> Ids:
        (value, batch), shape = key, key.checked_shape()
        node = value.node
        if not (node and depth < _MOST_DEPTH and self._can_look_into(node, batch)):
            return self._given(key)
        if node.name == "dot_general":
            matmul = Matmul(node, batch)
            # Looking into its operand too would repeat the work of every layer before it.
            rows = matmul.rows_of(self._given(matmul.operand))
            return matmul.result_of(matmul.external_share(self.externals, rows)).reshape(shape)
        keys = (Batched.of_operand(node, n, batch) for n in range(len(node.invars)))
        operands = [self.ids(operand, depth + 1) for operand in keys]
        if node.name == "add":
            spread = [np.broadcast_to(ids, shape).ravel() for ids in operands]
            return self.externals.derive(primitives.operation("add"), node, spread).reshape(shape)
        return axes.move(node, operands, batch)[node.outvars.index(value)]

    def _can_look_into(self, node: Node, batch: Batch) -> bool:
        if node in self._in_kernels or not (axes.is_movement(node) or _is_float_arithmetic(node)):
            return False
        operands = [Batched.of_operand(node, n, batch) for n in range(len(node.invars))]
        if node.name != "dot_general":
            may_spread = node.name in ("add", "broadcast_in_dim")
            return all(_is_plain(operand, batch, may_spread) for operand in operands)
        side = int(not node.invars[0].per_step)
        operand, matrix = operands[side], operands[1 - side]
        if matrix.value.per_step or matrix.has_sequences(self._members):
            return False
        contracted = math.prod(operand.shape[n] for n in axes.dot_of(node, side).contracted)
        return (
            operand.value.per_step
            and _is_plain(operand, batch, may_spread=False)
            and math.prod(operand.shape) <= _MOST_ROWS * contracted
        )


def _is_plain(operand: Batched, batch: Batch, may_spread: bool) -> bool:
    """Whether it is small, and has all the batch axes of the result, if it must."""
    has_batch = may_spread or operand.batch.count(None) == batch.count(None)
    size = math.prod(operand.shape)
    return has_batch and not is_symbolic(size) and 0 < size <= _MOST_ELEMENTS


def _is_float_arithmetic(node: Node) -> bool:
    """Whether it is a sum or a matmul, of 32 bits at most."""
    dtypes = {value.aval.dtype.name for value in (*node.invars, *node.outvars)}
    return node.name in ("add", "dot_general") and dtypes <= {"float32", "bfloat16", "float16"}
