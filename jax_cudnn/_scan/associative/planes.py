"""Lines up the axes of an associative scan's arrays, and cuts those that its operator picks from.

An array is then a small grid of planes, such as the four entries of 2×2 blocks. The operator works
on planes unit by unit.
"""

import collections
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from jax_cudnn._errors import UnsupportedError
from jax_cudnn._jax import jaxprs
from jax_cudnn._jax.sources import source_of
from jax_cudnn._scan.ir.body import NotACell
from jax_cudnn._scan.ir.signature import Indices, Ties, indices_of, signature_of

MOST_VALUES = 8
TOO_MANY = f"its operator ties more than {MOST_VALUES} values of a step together"
CUTS = {"slice", "split", "concatenate", "stack", "unstack"}
_TIME = "time"


def refusal(equation: JaxprEqn, what: object) -> NotACell:
    where = f"{jaxprs.name_of(equation)} at {source_of([equation])}"
    return NotACell(f"its operator holds {what} ({where})")


def changed_axes(equation: JaxprEqn) -> list[int]:
    """The axes along which a slice, a concatenation, a pad or a reversal works."""
    parameters, (first, *_) = equation.params, jaxprs.operand_types(equation)
    if equation.primitive.name == "slice":
        sizes = zip(first.shape, jaxprs.result_types(equation)[0].shape, strict=True)
        return [axis for axis, (old, new) in enumerate(sizes) if old != new]
    if equation.primitive.name == "pad":
        return [axis for axis, widths in enumerate(parameters["padding_config"]) if any(widths)]
    return list(
        parameters.get("dimensions") or [parameters.get("dimension", parameters.get("axis"))]
    )


class Axes:
    """The label of each axis of each atom. Those with equal labels run along each other."""

    def __init__(self, equations: Sequence[JaxprEqn], is_operator: Callable[..., bool]) -> None:
        self._ties, cuts = Ties(), list[tuple[Hashable, int]]()
        for equation in equations:
            if unknown := jaxprs.unknown_parameter(equation):
                raise refusal(equation, unknown)
            name, key = equation.primitive.name, id(equation)
            if name in CUTS or (name in ("pad", "rev") and not is_operator(equation)):
                self._tie_in_place(equation)
                for axis in changed_axes(equation):
                    if is_operator(equation):
                        cuts.append(((key, axis), _piece_size(equation, axis)))
                    else:
                        self._ties.join(_TIME, (key, axis))
            else:
                cuts += (((key, index), 1) for index in self._tie_by_signature(equation))
        self.time = self._ties.find(_TIME)
        self._blocks = collections.defaultdict[Hashable, int](int)
        for place, size in cuts:
            label = self._ties.find(place)
            self._blocks[label] = math.gcd(self._blocks[label], size)
        if self.time in self._blocks:
            raise NotACell("its operator doesn't treat each step apart")

    def labels(self, atom: Any) -> tuple[Hashable | None, ...]:
        """An axis that is cut into single elements is no axis of a plane, and has no label."""
        labels = self._ties.labels(id(atom), atom.aval.shape)
        own = tuple(None if self._blocks.get(label) == 1 else label for label in labels)
        if len({*own, None}) - 1 < len(own) - own.count(None):
            raise NotACell("its operator doesn't work unit by unit")
        return own

    def grid(self, atom: Any) -> tuple[int, ...]:
        """The number of planes along each axis."""
        pairs = zip(self._ties.labels(id(atom), atom.aval.shape), atom.aval.shape, strict=True)
        shape = tuple(size // self._blocks.get(label, size) for label, size in pairs)
        if math.prod(shape) > MOST_VALUES**2:
            raise NotACell(TOO_MANY)
        return shape

    def _tie_by_signature(self, equation: JaxprEqn) -> list[int]:
        """Returns the indices that it sums over."""
        try:
            signature = signature_of(equation)
        except UnsupportedError as error:
            raise refusal(equation, error) from None
        lists = *signature.operands, signature.result
        for atom, indices in zip((*equation.invars, *equation.outvars), lists, strict=True):
            self._ties.join_axes(id(equation), indices, id(atom))
        return signature.summed

    def _tie_in_place(self, equation: JaxprEqn) -> None:
        atoms: list[Any] = [*equation.invars, *equation.outvars]
        rank, new = max(atom.aval.ndim for atom in atoms), equation.params.get("axis")
        for atom in atoms:
            places = [n for n in range(rank) if atom.aval.ndim == rank or n != new]
            if atom.aval.ndim:
                self._ties.join_axes(id(equation), indices_of(atom.aval, places), id(atom))


def _piece_size(equation: JaxprEqn, axis: int) -> int:
    """The largest size of which the pieces along an axis are all made."""
    if equation.primitive.name in ("stack", "unstack") or _stride(equation, axis) > 1:
        return 1
    start = equation.params["start_indices"][axis] if equation.primitive.name == "slice" else 0
    return math.gcd(start, *(aval.shape[axis] for aval in jaxprs.all_types(equation)))


def _stride(equation: JaxprEqn, axis: int) -> int:
    strides = equation.params.get("strides")
    return strides[axis] if strides else 1


def slice_along(equation: JaxprEqn, axis: int, block: int = 1) -> slice:
    start, limit = (equation.params[name][axis] for name in ("start_indices", "limit_indices"))
    return slice(start // block, limit // block, _stride(equation, axis))


def cut(equation: JaxprEqn, grids: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    """Applies one of the `CUTS` to grids of planes."""
    name, parameters, (grid, *_) = equation.primitive.name, equation.params, grids
    if name in ("concatenate", "stack"):
        return [getattr(np, name)(grids, *changed_axes(equation))]
    shape = jaxprs.operand_types(equation)[0].shape
    blocks = [size // n for size, n in zip(shape, grid.shape, strict=True)]
    if name == "slice":
        parts = {axis: slice_along(equation, axis, blocks[axis]) for axis in changed_axes(equation)}
        return [grid[tuple(parts.get(axis, slice(None)) for axis in range(grid.ndim))]]
    axis = parameters["axis"]
    if name == "unstack":
        return [part.squeeze(axis) for part in np.split(grid, grid.shape[axis], axis)]
    ends = [end // blocks[axis] for end in itertools.accumulate(parameters["sizes"])]
    return np.split(grid, ends[:-1], axis)


def lined_up(grid: np.ndarray, indices: Indices, order: Sequence[int | None]) -> np.ndarray:
    """Gives a grid one axis for each of `order`, of one plane where it lacks that index."""
    sizes = dict(zip(indices, grid.shape, strict=True)) | {None: 1}
    own = [index for index in indices if index is not None]
    grid = grid.reshape([sizes[index] for index in own])
    grid = grid.transpose([own.index(index) for index in order if index in own])
    return grid.reshape([sizes.get(index, 1) for index in order])
