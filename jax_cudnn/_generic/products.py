"""Finds the products with a large constant matrix, which a whole block multiplies together."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from jax_cudnn._jax import jaxprs

MOST_PRODUCTS = 12
_LEAST_ELEMENTS = 512  # of a head's matrix


class Product(NamedTuple):
    side: int  # which operand the matrix is
    heads: tuple[int, ...]  # the matrix's axes
    depth: tuple[int, ...]
    columns: tuple[int, ...]

    @property
    def order(self) -> tuple[int, ...]:
        return *self.heads, *self.depth, *self.columns


def product_of(equation: JaxprEqn, side: int) -> Product | None:
    """Returns None unless it is a product whose matrix, on this side, is large."""
    if equation.primitive.name != "dot_general":
        return None
    shape = jaxprs.operand_types(equation)[side].shape
    depth, heads = (tuple(map(int, axes[side])) for axes in equation.params["dimension_numbers"])
    columns = tuple(axis for axis in range(len(shape)) if axis not in (*heads, *depth))
    is_large = math.prod(shape[axis] for axis in (*depth, *columns)) >= _LEAST_ELEMENTS
    return Product(side, heads, depth, columns) if is_large else None


def with_constant(equation: JaxprEqn, constants: Collection[int]) -> Product | None:
    """The same, for a matrix among the variables with these ids."""
    sides = [n for n, atom in enumerate(equation.invars) if id(atom) in constants]
    return product_of(equation, sides[0]) if len(sides) == 1 else None


def constants_of(scan: jaxprs.Scan) -> set[int]:
    return set(map(id, scan.body.jaxpr.invars[: scan.constant_count]))


def best_orders(scan: jaxprs.Scan) -> dict[int, Any]:
    """For each matrix, the order of its axes in which neighbouring threads read neighbours."""
    constants = constants_of(scan)
    found = ((e, with_constant(e, constants)) for e in reversed(scan.body.eqns))
    return {id(e.invars[product.side]): product.order for e, product in found if product}
