"""Orders a deep cell's step into stages with a barrier between them, and says what each stores.

Products, reductions and factorizations end a stage. Pointwise work and moves fuse into whatever
reads them in the same stage, and pointwise results that a later one reads are stored.
"""

import collections
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Literal

from jax_cudnn._generic import factorizations, labels, products
from jax_cudnn._generic.scalars import kind_of
from jax_cudnn._jax import jaxprs

_MOST_STORED = 2048  # elements; more are computed again where they are needed
_MOST_FUSED = 40  # equations in a row


class Matmul(NamedTuple):
    """A vector of each sequence, times a constant `[heads, depth, columns]` in that order."""

    vector: Any
    matrix: Any
    heads: int
    depth: int
    columns: int

    @property
    def elements(self) -> int:
        return self.heads * self.depth * self.columns


class Schedule:
    def __init__(self, step: jaxprs.Scan) -> None:
        jaxpr = step.body.jaxpr
        self.makers = {v: equation for equation in jaxpr.eqns for v in equation.outvars}
        self.matmuls: dict[Any, Matmul] = {}  # by their results
        self.runs_in: dict[Any, int] = {}  # the stage of each equation that ends one, by its result
        self.stored_in: dict[Any, int] = {}  # the stage that stores each fused value, if any does
        self._ready, self._lengths = collections.Counter[Any](), collections.Counter[Any]()
        self._constants = products.constants_of(step)
        self._in_memory = set(jaxpr.invars[step.constant_count :])
        for equation in jaxpr.eqns:
            self._add(equation)
        self._store_for_later(jaxpr.eqns)

    def ready(self, atom: Any) -> int:
        """The first stage in which its elements can be had."""
        return 0 if isinstance(atom, Literal) else self._ready[atom]

    def _add(self, equation: JaxprEqn) -> None:
        name, (result, *_) = jaxprs.name_of(equation), equation.outvars
        operands = [atom for atom in equation.invars if not isinstance(atom, Literal)]
        stage = max(map(self.ready, operands), default=0)
        if matmul := self._matmul_of(equation):
            self.matmuls[result], stage = matmul, self._stored(matmul.vector)
        elif name in ("dot_general", *labels.SCATTERS, *factorizations.NAMES):
            # Each element would be found many times, or all by one thread.
            costly = (v for v in equation.invars[name in labels.SCATTERS :] if self._is_costly(v))
            stage = max([stage, *map(self._stored, costly)])
        if name in labels.REDUCTIONS or name in factorizations.NAMES:
            self.runs_in[result] = stage
            self._ready.update(dict.fromkeys(equation.outvars, stage + 1))
            self._in_memory.update(() if matmul else equation.outvars)
            return
        fused = [v for v in operands if self.ready(v) == stage]
        self._ready[result] = stage
        self._lengths[result] = 1 + max(map(self._lengths.__getitem__, fused), default=0)
        if self._lengths[result] > _MOST_FUSED:
            self._ready[result], self._lengths[result] = self._stored(result), 0

    def _stored(self, v: Any) -> int:
        """Has a value stored, and returns the first stage that can load it."""
        if v in self._in_memory:
            return self.ready(v)
        return self.stored_in.setdefault(v, self.ready(v)) + 1

    def _is_costly(self, atom: Any) -> bool:
        if isinstance(atom, Literal) or atom not in self.makers or atom in self._in_memory:
            return False
        maker = self.makers[atom]
        is_move = jaxprs.name_of(maker) in (*labels.MOVES, "iota")
        is_costly = any(map(self._is_costly, maker.invars)) if is_move else True
        return is_costly and atom.aval.size <= _MOST_STORED

    def _store_for_later(self, equations: Sequence[JaxprEqn]) -> None:
        last_read = collections.Counter[Any]()
        for equation in reversed(equations):
            name, (result, *_) = jaxprs.name_of(equation), equation.outvars
            ready = self.stored_in.get(result, self.ready(result))
            is_worth = name not in labels.MOVES and self._is_costly(result)
            if is_worth and last_read[result] > ready:
                self.stored_in[result] = ready
            stage = ready if result in self.stored_in else max(ready, last_read[result])
            for v in equation.invars:
                if not isinstance(v, Literal):
                    last_read[v] = max(last_read[v], self.runs_in.get(result, stage))

    def _matmul_of(self, equation: JaxprEqn) -> Matmul | None:
        if equation.primitive.name != "dot_general":
            return None
        origins = [self._origin(atom) for atom in equation.invars]
        sides = [n for n, (v, _) in enumerate(origins) if id(v) in self._constants]
        if len(sides) != 1 or not (product := products.product_of(equation, sides[0])):
            return None
        side, (matrix, in_memory) = product.side, origins[product.side]
        shape = jaxprs.operand_types(equation)[side].shape
        vector: Any = equation.invars[1 - side]
        summed, shared = (axes[1 - side] for axes in equation.params["dimension_numbers"])
        of_vector = [axis for axis in (*shared, *summed) if vector.aval.shape[axis] > 1]
        is_plain = (
            [axis for axis in product.order if shape[axis] > 1] == in_memory
            and of_vector == _long_axes(vector)
            and {kind_of(aval) for aval in jaxprs.all_types(equation)} == {"float"}
        )
        sizes = (math.prod(shape[axis] for axis in axes) for axes in product[1:])
        return Matmul(vector, matrix, *sizes) if is_plain else None

    def _origin(self, atom: Any) -> tuple[Any, list[int]]:
        """The array that it only views, and its own long axes in that array's order."""
        maker: Any = None if isinstance(atom, Literal) else self.makers.get(atom)
        name = maker and maker.primitive.name
        if not maker or name not in ("transpose", "reshape"):
            return atom, _long_axes(atom)
        (operand,), (origin, order) = maker.invars, self._origin(maker.invars[0])
        if name == "transpose":
            return origin, list(map(maker.params["permutation"].index, order))
        old, new = _long_axes(operand), _long_axes(atom)
        if [operand.aval.shape[n] for n in old] != [atom.aval.shape[n] for n in new]:
            return atom, new
        return origin, [new[old.index(axis)] for axis in order]


def _long_axes(atom: Any) -> list[int]:
    return [axis for axis, size in enumerate(atom.aval.shape) if size > 1]


def allocate(lives: dict[Any, tuple[int, int, int]], start: int) -> tuple[dict[Any, int], int]:
    """Places buffers, given the first stage, last stage and bytes of each. Also gives their end."""
    offsets: dict[Any, int] = {}
    for key, (first, _, size) in sorted(lives.items(), key=lambda item: item[1][0]):
        taken = sorted((at, at + lives[k][2]) for k, at in offsets.items() if lives[k][1] >= first)
        gaps = itertools.pairwise([(0, start), *taken, (math.inf, 0)])
        offsets[key] = next(int(low[1]) for low, high in gaps if high[0] - low[1] >= size)
    return offsets, max((at + lives[key][2] for key, at in offsets.items()), default=start)
