"""Elements at indices that are data. One that is out of range does what it does in JAX."""

from collections.abc import Callable, Sequence

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jax_cudnn._generic import arithmetic, labels
from jax_cudnn._generic.scalars import (
    Index,
    Scalar,
    all_of,
    as_index,
    clip,
    constant,
    equal,
    kind_of,
    where,
    within,
)
from jax_cudnn._jax import jaxprs

Place = tuple[Index, ...]
Read = Callable[[int, Place], Scalar]  # from an operand's number and a place in it


def dynamic_slice(equation: JaxprEqn, place: Place, read: Read) -> Scalar:
    starts = _starts(equation, read, 1, equation.params["slice_sizes"])
    return read(0, tuple(start + at for start, at in zip(starts, place, strict=True)))


def dynamic_update_slice(equation: JaxprEqn, place: Place, read: Read) -> Scalar:
    sizes = jaxprs.operand_types(equation)[1].shape
    starts = _starts(equation, read, 2, sizes)
    offsets = [at - start for at, start in zip(place, starts, strict=True)]
    update = read(1, tuple(map(clip, offsets, sizes)))
    return where(all_of(map(within, offsets, sizes)), update, read(0, place))


def _starts(equation: JaxprEqn, read: Read, first: int, sizes: Sequence[int]) -> list[Index]:
    """A start is moved so that the slice fits."""
    pairs = enumerate(zip(jaxprs.operand_types(equation)[0].shape, sizes, strict=True), first)
    return [clip(as_index(read(n, ())), whole - size + 1) for n, (whole, size) in pairs]


def gather(equation: JaxprEqn, place: Place, read: Read) -> Scalar:
    windows, (operand, _) = labels.windows_of(equation), jaxprs.operand_types(equation)
    number = tuple(place[axis] for axis in windows.numbering)
    index, flags = list[Index]([0] * operand.ndim), []
    for n, axis in enumerate(windows.indexed):
        start, room = as_index(read(1, (*number, n))), windows.room[axis]
        index[axis] = clip(start, room)
        flags.append(within(start, room))
    for axis, of_indices in windows.batched.items():
        index[axis] = number[of_indices]
    for axis, of_result in windows.offsets.items():
        index[axis] = index[axis] + place[of_result]
    found = read(0, tuple(index))
    if equation.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return found
    filling = np.asarray(equation.params["fill_value"]).astype(operand.dtype)
    return where(all_of(flags), found, constant(filling, kind_of(operand)))


def scatter(equation: JaxprEqn, place: Place, read: Read) -> Scalar:
    """Tries each window in turn, so that no two threads write one element."""
    windows, (operand, indices, updates) = (
        labels.windows_of(equation),
        jaxprs.operand_types(equation),
    )
    fixed = {of_indices: place[axis] for axis, of_indices in windows.batched.items()}
    counts = [1 if n in fixed else size for n, size in enumerate(indices.shape[:-1])]
    found, combination = read(0, place), labels.SCATTERS[jaxprs.name_of(equation)]
    for free in np.ndindex(*counts):
        number = tuple(fixed.get(n, at) for n, at in enumerate(free))
        offsets, flags = list(place), []
        for n, axis in enumerate(windows.indexed):
            start, room = as_index(read(1, (*number, n))), windows.room[axis]
            if equation.params["mode"] == lax.GatherScatterMode.CLIP:
                start = clip(start, room)
            offsets[axis] = place[axis] - start
            flags.append(within(start, room))
        source = dict(zip(windows.numbering, number, strict=True))
        for axis, offset in enumerate(offsets):
            if (of_updates := windows.offsets.get(axis)) is not None:
                flags.append(within(offset, updates.shape[of_updates]))
                source[of_updates] = clip(offset, updates.shape[of_updates])
            elif axis not in windows.batched:
                flags.append(equal(offset, 0))
        if (is_hit := all_of(flags)) is not False:
            new = read(2, tuple(source[axis] for axis in range(updates.ndim)))
            if combination:
                new = arithmetic.operate(combination, operand, found, new)
            found = where(is_hit, arithmetic.rounded(new, operand), found)
    return found
