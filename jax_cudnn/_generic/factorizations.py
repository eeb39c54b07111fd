"""Operations that need all of a small matrix or row at once, written out element by element."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from jax_cudnn._generic.scalars import Scalar, all_of, apply, as_index, constant, equal, where

Matrix = np.ndarray  # of scalars


def expand(
    equation: JaxprEqn, operands: Sequence[np.ndarray], shapes: Sequence[Sequence[int]]
) -> list[np.ndarray]:
    """Gives the elements of results of these shapes, from each operand's."""
    results = [np.full(shape, None) for shape in shapes]
    name = equation.primitive.name
    function, rank = _FUNCTIONS[name]
    axis = equation.params["dimension"] if name == "sort" else -1
    given = [np.moveaxis(array, axis, -1) for array in operands]
    targets = [np.moveaxis(array, axis, -1) for array in results]
    for item in np.ndindex(given[0].shape[:-rank]):
        found = function(equation.params, *(array[item].copy() for array in given))
        for target, part in zip(targets, found, strict=True):
            target[item] = part
    return results


def _cholesky(_: Any, a: Matrix) -> list[Matrix]:
    """All is NaN unless the matrix is positive definite."""
    kind, flags = a[0, 0].kind, []
    for k in range(len(a)):
        flags.append(a[k, k] > 0)
        a[k, k] = apply(kind, "Sqrt({0})", a[k, k], instructions=5)
        for i in range(k + 1, len(a)):
            a[i, k], a[k, i] = a[i, k] / a[k, k], constant(0, kind)
            for j in range(k + 1, i + 1):
                a[i, j] -= a[i, k] * a[j, k]
    is_definite, nan = all_of(flags), constant(np.nan, kind)
    return [np.frompyfunc(lambda x: where(is_definite, x, nan), 1, 1)(a)]


def _lu(_: Any, a: Matrix) -> list[Matrix]:
    """Pivots on the first of a column's largest entries, as LAPACK does."""
    (rows, columns), pivots = a.shape, []
    for k in range(min(rows, columns)):
        sizes = [apply(x.kind, "fabs({0})", x) for x in a[:, k]]
        largest, pivot = sizes[k], constant(k, "int")
        for i in range(k + 1, rows):
            is_larger = sizes[i] > largest
            largest, pivot = where(is_larger, sizes[i], largest), where(is_larger, i, pivot)
        pivots.append(pivot)
        _swap_rows(a, k, pivot, k + 1)
        is_singular = apply("bool", "{0} == 0", a[k, k])
        for i in range(k + 1, rows):
            a[i, k] = where(is_singular, a[i, k], a[i, k] / a[k, k])
            for j in range(k + 1, columns):
                a[i, j] -= a[i, k] * a[k, j]
    return [a, np.array(pivots, object), *_permutation({"permutation_size": rows}, pivots)]


def _permutation(parameters: Any, pivots: Sequence[Scalar]) -> list[Matrix]:
    order = np.array([[constant(n, "int")] for n in range(parameters["permutation_size"])], object)
    for k, pivot in enumerate(pivots):
        _swap_rows(order, k, pivot, 0)
    return [order[:, 0]]


def _swap_rows(a: Matrix, k: int, pivot: Scalar, first: int) -> None:
    for i, j in itertools.product(range(first, len(a)), range(a.shape[1])):
        is_it = equal(as_index(pivot), i)
        a[k, j], a[i, j] = where(is_it, a[i, j], a[k, j]), where(is_it, a[k, j], a[i, j])


def _triangular_solve(parameters: Any, a: Matrix, b: Matrix) -> list[Matrix]:
    # `x @ a = b` is `a.T @ x.T = b.T`.
    is_transposed = parameters["transpose_a"] == parameters["left_side"]
    a, x = a.T if is_transposed else a, b if parameters["left_side"] else b.T
    order = range(len(a))[:: 1 if parameters["lower"] != is_transposed else -1]
    for column, (n, i) in itertools.product(x.T, enumerate(order)):
        for j in order[:n]:
            column[i] -= a[i, j] * column[j]
        if not parameters["unit_diagonal"]:
            column[i] /= a[i, i]
    return [b]


def _sort(_: Any, *rows: Matrix) -> list[Matrix]:
    """Swaps neighbours, which is stable. NaN comes last."""
    keys = rows[0]
    for turn in range(len(keys)):
        for i in range(turn % 2, len(keys) - 1, 2):
            form = "{1} < {0} | {0} != {0} & {1} == {1}"
            swaps = apply("bool", form, keys[i], keys[i + 1], instructions=2)
            for row in rows:
                row[i : i + 2] = where(swaps, row[i + 1], row[i]), where(swaps, row[i], row[i + 1])
    return list(rows)


# With the number of trailing axes that each works on.
_FUNCTIONS: dict[str, tuple[Callable[..., list[Matrix]], int]] = {
    "cholesky": (_cholesky, 2),
    "lu": (_lu, 2),
    "lu_pivots_to_permutation": (_permutation, 1),
    "triangular_solve": (_triangular_solve, 2),
    "sort": (_sort, 1),
}
NAMES = frozenset(_FUNCTIONS)
