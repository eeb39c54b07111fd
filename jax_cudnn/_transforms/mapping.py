"""Ways to run a function of a batch on more items, or on fewer at a time."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from jax_cudnn._arguments import accumulator_dtype
from jax_cudnn._shapes import Size, exceeds, is_symbolic
from jax_cudnn._transforms.kernel import Arrays, BatchAxes, Function, Kernel


def fold(array: jax.Array, dim: int | None, axis: int | None, size: Size) -> jax.Array:
    """Merges the mapped `dim` into `axis`, as its major part. An unmapped array is repeated."""
    if axis is None:
        return array
    if dim is None:
        array, dim = jax.lax.broadcast(array, (size,)), 0
    return jax.lax.collapse(jnp.moveaxis(array, dim, axis), axis, axis + 2)


def unfold(array: jax.Array, axis: Any, size: Size) -> jax.Array:
    """The inverse of `fold`, which leaves the mapped axis at `axis`."""
    before, (folded, *after) = array.shape[:axis], array.shape[axis:]
    return array.reshape(*before, size, folded // size, *after)


def size_of(operands: Arrays, dims: Sequence[int | None]) -> Size:
    """The size of a `vmap`."""
    return next(a.shape[dim] for a, dim in zip(operands, dims, strict=True) if dim is not None)


def loop(
    function: Function, operands: Arrays, dims: Sequence[int | None], at_once: int | None = None
) -> Arrays:
    """Does what `vmap` does, on one item after another or on a few at once."""

    def step(slices: dict[int, jax.Array]) -> Arrays:
        return function(*(slices.get(i, whole) for i, whole in enumerate(operands)))

    mapped = {i: jnp.moveaxis(operands[i], dim, 0) for i, dim in enumerate(dims) if dim is not None}
    return jax.lax.map(step, mapped, batch_size=at_once)


def vmap_only(
    function: Function, dims: Sequence[int | None], is_mapped: Sequence[bool]
) -> Function:
    """`jax.vmap`, where the results that aren't mapped are known to be the same for all."""

    def mapped(*operands: jax.Array) -> Arrays:
        results = jax.vmap(function, tuple(dims))(*operands)
        return [a if flag else a[0] for a, flag in zip(results, is_mapped, strict=True)]

    return mapped


def mapped_results(function: Function, operands: Arrays, dims: Sequence[int | None]) -> list[bool]:
    """Which of its results `vmap` would map."""
    flags: list[bool] = []
    probe = custom_vmap(lambda *_: ())

    @probe.def_vmap
    def note(_: Any, is_mapped: list[bool], *arrays: jax.Array) -> Any:
        flags.extend(is_mapped)
        return (), ()

    # The operands make sure that it is asked.
    probed = jax.vmap(lambda *given: probe(*function(*given), *given), tuple(dims))
    jax.eval_shape(probed, *operands)
    return flags[: -len(operands)]


def launch_in_parts(kernel: Kernel, *operands: jax.Array) -> Arrays:
    """Launches a kernel, as many times as its limit on the batch needs."""
    pairs = list(zip(operands, kernel.operand_axes, strict=True))
    batch = next(array.shape[axis] for array, axis in pairs if axis is not None)
    most = kernel.largest_batch(*operands)
    if most is None or is_symbolic(most) or not exceeds(batch, most):
        return kernel.launch(*operands)
    part_size = -(-batch // -(-batch // most))  # as even as can be, so that the parts share a plan

    def launch(start: int) -> Arrays:
        end = min(start + part_size, batch)
        return kernel.launch(
            *(
                a if axis is None else jax.lax.slice_in_dim(a, start, end, 1, axis)
                for a, axis in pairs
            )
        )

    return _join(list(map(launch, range(0, batch, part_size))), kernel.result_axes)


def _join(parts: Sequence[Arrays], axes: BatchAxes) -> Arrays:
    def join(axis: int | None, *pieces: jax.Array) -> jax.Array:
        if axis is not None:
            return jnp.concatenate(pieces, axis)
        dtype = pieces[0].dtype
        return jnp.stack(pieces).sum(axis=0, dtype=accumulator_dtype(dtype)).astype(dtype)

    return list(map(join, axes, *parts))
