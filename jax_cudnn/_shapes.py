"""Sizes, which may be symbolic under `jax.export`."""

from typing import Any

import jax
import jax.numpy as jnp

Size = Any  # an int, or a symbolic dimension
IN_PLACE = "jax_cudnn_in_place"  # the scope of transposes that only cancel others


def is_symbolic(*sizes: Size) -> bool:
    return any(map(jax.export.is_symbolic_dim, sizes))


def as_size(size: Any) -> Size:
    return size if is_symbolic(size) else int(size)


def exceeds(size: Size, limit: int) -> bool:
    """Whether a size is known to be above a limit."""
    return not is_symbolic(size) and size > limit


def typed_like(aval: Any, array: jax.Array) -> jax.Array:
    """Gives an array the sharding and the weak type of `aval`, whose axes are its last."""
    if aval.sharding.mesh.explicit_axes:
        spec = jax.P(*[None] * (array.ndim - aval.ndim), *aval.sharding.spec)
        array = jax.reshard(array, aval.sharding.update(spec=spec))
    if aval.weak_type != jax.typeof(array).weak_type:
        parameters = {"new_dtype": array.dtype, "weak_type": aval.weak_type, "sharding": None}
        array = jax.lax.convert_element_type_p.bind(array, **parameters)
    return array


def move_in_place(array: jax.Array, source: int, destination: int) -> jax.Array:
    """Moves an axis to or from where it lies in memory."""
    with jax.named_scope(IN_PLACE):
        return jnp.moveaxis(array, source, destination)


def resize_units(array: jax.Array, old: int, new: int, axis: int = -1) -> jax.Array:
    """Cuts each run of `old` units along an axis to `new`, or pads it with zeros."""
    if old == new:
        return array
    axis %= array.ndim
    before, after, runs = array.shape[:axis], array.shape[axis + 1 :], array.shape[axis] // old
    split = array.reshape(*before, runs, old, *after)
    widths = [(0, (new - old) * (i == axis + 1), 0) for i in range(split.ndim)]
    resized = jax.lax.pad(split, jnp.zeros((), array.dtype), widths)
    return resized.reshape(*before, runs * new, *after)
