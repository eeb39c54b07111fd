"""A `dot_general`, as rows of elements that each meet one head's block of a constant matrix."""

import math

import numpy as np

from jax_cudnn._errors import UnsupportedError
from jax_cudnn._jax import jaxprs
from jax_cudnn._precision import precision_refusal, resolve_precision
from jax_cudnn._scan import axes
from jax_cudnn._scan.body import Node
from jax_cudnn._scan.known import Ids, Known, Matrix, Product


class Multiplication:
    """With `joins_heads`, a row spans all heads."""

    def __init__(self, node: Node, joins_heads: bool = False) -> None:
        self.side = int(not node.invars[0].per_step)
        self.operand, weights = node.invars[self.side], node.invars[1 - self.side]
        if not jaxprs.is_float(node.outvars[0].aval):
            raise UnsupportedError("a product of values that are no floats")
        self._dot = dot = axes.dot_of(node, self.side)
        self._dtypes = self.operand.aval.dtype, node.outvars[0].aval.dtype
        sizes = self.operand.aval.shape
        heads, size = (math.prod(sizes[n] for n in each) for each in (dot.heads, dot.contracted))
        results = weights.aval.size // (heads * size)
        self.matrix = Matrix(weights, dot.matrix_order, (heads, results, size), joins_heads)
        self.width = results * heads if joins_heads else results  # of a row's result

    def rows_of(self, operand: Ids) -> Ids:
        dot, (heads, _, size) = self._dot, self.matrix.shape
        if self.matrix.joins_heads:
            return operand.transpose(*dot.rest, *dot.heads, *dot.contracted).reshape(
                -1, heads * size
            )
        return operand.transpose(*dot.heads, *dot.rest, *dot.contracted).reshape(-1, size)

    def heads_of(self, rows: Ids) -> list[int]:
        heads = 1 if self.matrix.joins_heads else self.matrix.shape[0]
        return [n * heads // len(rows) for n in range(len(rows))]

    def result_of(self, rows: Ids) -> Ids:
        """In the order of the equation's result."""
        heads, results, _ = self.matrix.shape
        if self.matrix.joins_heads:
            rows = rows.reshape(-1, heads, results).swapaxes(0, 1)
        by_head = rows.reshape(heads, -1, results)
        return by_head.swapaxes(1, 2) if self.side else by_head

    def known_share(self, known: Known, rows: Ids) -> Ids:
        """Of the columns that are known in every row."""
        columns = np.flatnonzero((rows < 0).all(axis=0))
        recipes = (
            Product(row, self.matrix, head, columns, self._dtypes, self._dot.precision)
            for head, row in zip(self.heads_of(rows), rows[:, columns], strict=True)
        )
        return np.stack([known.add_from(each, [self.width], each.operand) for each in recipes])

    def check_precision(self) -> None:
        """For one that the kernels are to do."""
        dtype = np.promote_types(self.operand.aval.dtype, self.matrix.value.aval.dtype)
        resolved = resolve_precision(self._dot.precision, dtype)
        if precision_refusal(resolved, dtype):
            raise UnsupportedError(f"a product with precision={self._dot.precision}")
