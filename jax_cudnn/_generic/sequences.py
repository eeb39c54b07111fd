"""One sequence's step, and the layout of the arrays that hold all sequences.

Each array has time, the batch axes, an axis of 1, and one sequence's elements. It has a size of 1
along a batch axis that it lacks.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jax_cudnn._generic import flatten, products
from jax_cudnn._generic.batch_axes import BatchAxis, added_operands, batch_axes
from jax_cudnn._generic.scalars import KEY
from jax_cudnn._jax import jaxprs
from jax_cudnn._transforms.kernel import Arrays


class Layout(NamedTuple):
    """How one step's array is stored."""

    aval: Any
    places: tuple[int | None, ...]  # of the batch axes
    is_share: tuple[bool, ...]  # along each
    order: tuple[int, ...]  # of its other axes in memory

    @property
    def own_type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct([self.aval.shape[n] for n in self.order], self.aval.dtype)

    @property
    def axes(self) -> list[int]:
        return [*(place for place in self.places if place is not None), *self.order]

    def stored(self, array: jax.Array) -> jax.Array:
        """Takes an array with time first."""
        groups = [1 if place is None else self.aval.shape[place] for place in self.places]
        moved = array.transpose(0, *(1 + axis for axis in self.axes))
        return to_words(moved).reshape(len(array), *groups, 1, -1)

    def restored(self, array: jax.Array) -> jax.Array:
        for axis, (place, is_share) in enumerate(zip(self.places, self.is_share, strict=True), 1):
            if place is None and array.shape[axis] > 1:
                first = functools.partial(lax.slice_in_dim, array, 0, 1, axis=axis)
                array = array.sum(axis, keepdims=True) if is_share else first()
        shape = len(array), *(self.aval.shape[axis] for axis in self.axes)
        found = from_words(array, shape, self.aval.dtype)
        return found.transpose(0, *(1 + np.argsort(self.axes)).tolist())


def word_type(aval: Any) -> tuple[int, np.dtype]:
    """How many of what an array is stored as. The kernels copy nothing under 4 bytes."""
    if str(aval.dtype) == KEY:
        return 2 * aval.size, np.dtype(np.uint32)
    narrow = np.float32 if jaxprs.is_float(aval) else np.int32
    return aval.size, np.dtype(aval.dtype if aval.dtype.itemsize >= 4 else narrow)


def to_words(array: jax.Array) -> jax.Array:
    is_key = str(array.dtype) == KEY
    return jax.random.key_data(array) if is_key else array.astype(word_type(array)[1])


def from_words(array: jax.Array, shape: Sequence[int], dtype: Any) -> jax.Array:
    if str(dtype) == KEY:
        return jax.random.wrap_key_data(array.reshape(*shape, 2), impl="threefry2x32")
    return array.reshape(shape).astype(dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class Sequences:
    """The step's first constants are the sequence's place along each batch axis."""

    step: jaxprs.Scan
    sizes: tuple[int, ...]  # There is always one batch axis, for `vmap` to join.
    arrays: Sequence[Any]  # the constants that the program itself holds
    operands: Sequence[Layout]
    results: Sequence[Layout]

    def arrange(self, constants: Arrays, carries: Arrays, inputs: Arrays) -> list[jax.Array]:
        rank = len(self.sizes)
        shapes = (
            [size if m == n else 1 for m in range(-1, rank + 2)]
            for n, size in enumerate(self.sizes)
        )
        places = [lax.broadcasted_iota(np.int32, shape, 1 + n) for n, shape in enumerate(shapes)]
        timeless = (jnp.asarray(array)[None] for array in (*self.arrays, *constants, *carries))
        arrays = [*places, *map(Layout.stored, self.operands, (*timeless, *inputs))]
        for n in self.step.split_operands(range(len(arrays)))[1]:
            for place, is_share in zip(places, self.operands[n - rank].is_share, strict=True):
                arrays[n] = _first_only(place, arrays[n]) if is_share else arrays[n]
            arrays[n] = jnp.broadcast_to(arrays[n], (1, *self.sizes, *arrays[n].shape[-2:]))
        return arrays

    def restore(self, results: Arrays) -> list[jax.Array]:
        found, count = list(map(Layout.restored, self.results, results)), self.step.carry_count
        return [*(final[0] for final in found[:count]), *found[count:]]


def sequences_of(scan: jaxprs.Scan, state_count: int, is_backward: bool) -> Sequences:
    """Takes a flat step. Raises `UnsupportedError` if no kernel has one of its operations."""
    jaxpr, axes = (
        scan.body.jaxpr,
        batch_axes(scan, state_count, is_backward) or [BatchAxis(1, {}, set())],
    )
    orders = products.best_orders(scan)

    def layout(atom: Any) -> Layout:
        places = tuple(axis.places.get(id(atom)) for axis in axes)
        order = (n for n in orders.get(id(atom), range(atom.aval.ndim)) if n not in places)
        shares = tuple(id(atom) in axis.shares for axis in axes)
        return Layout(atom.aval, places, shares, tuple(order))

    given = *jaxpr.constvars, *jaxpr.invars
    operands = list(map(layout, given))
    results = [layout(v)._replace(order=tuple(sorted(layout(v).order))) for v in jaxpr.outvars]

    def step(places: Arrays, *arrays: jax.Array) -> Arrays:
        def as_in_batch(array: jax.Array, layout: Layout) -> jax.Array:
            own = lax.transpose(array, np.argsort(layout.order).tolist())
            return lax.reshape(own, _alone(layout.aval.shape, layout.places))

        alone = list(map(as_in_batch, arrays, operands))
        program = scan.body.replace(consts=alone[: len(jaxpr.constvars)])
        apply = functools.partial(_for_one_sequence, axes, places)
        found = jaxprs.interpret(program, alone[len(jaxpr.constvars) :], apply, lambda c, _: c)
        return [lax.reshape(a, own.own_type.shape) for a, own in zip(found, results, strict=True)]

    types = [jax.ShapeDtypeStruct((), np.int32)] * len(axes)
    program = jax.make_jaxpr(step)(types, *(layout.own_type for layout in operands))
    count = len(axes) + len(jaxpr.constvars) + scan.constant_count
    sizes = tuple(axis.size for axis in axes)
    alone = scan._replace(body=program, constant_count=count)
    return Sequences(alone, sizes, scan.body.consts, operands, results)


def _alone(sizes: Sequence[int], places: Sequence[int | None]) -> tuple[int, ...]:
    return tuple(1 if n in places else size for n, size in enumerate(sizes))


def _first_only(place: jax.Array, array: jax.Array) -> jax.Array:
    """Turns a value that all sequences hold into shares."""
    shape = lax.broadcast_shapes(jnp.shape(place), jnp.shape(array))
    flags, array = (jnp.broadcast_to(a, shape) for a in (lax.eq(place, np.int32(0)), array))
    return lax.select(flags, array, lax.full_like(array, 0))


def _for_one_sequence(
    axes: Sequence[BatchAxis], places: Arrays, equation: JaxprEqn, operands: list[Any]
) -> Sequence[Any]:
    name, result, aval = jaxprs.name_of(equation), equation.outvars[0], jaxprs.result_type(equation)
    own = [axis.places.get(id(result)) for axis in axes]
    for axis, place in zip(axes, places, strict=True):
        for n in added_operands(equation) if id(result) in axis.shares else ():
            if (atom := id(equation.invars[n])) not in axis.shares and atom not in axis.places:
                operands[n] = _first_only(place, operands[n])
    if name == "iota" and equation.params["dimension"] in own:
        place = places[own.index(equation.params["dimension"])].astype(aval.dtype)
        return [lax.broadcast(place, _alone(aval.shape, own))]
    first = [axis.places.get(id(atom)) for atom in equation.invars[:1] for axis in axes]
    sized = {"limit_indices": first, "slice_sizes": first, "new_sizes": own}
    sized |= {"shape": own} if name in ("iota", "broadcast_in_dim") else {}
    changes = {k: _alone(equation.params[k], at) for k, at in sized.items() if k in equation.params}
    with jaxprs.as_written([equation]):
        return flatten.bind(equation, operands, **changes)
