"""Data parallelism: each device works on its part of the batch, under all three of JAX's modes."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from jax_cudnn._transforms.kernel import Arrays, BatchAxes, Kernel

Tree = TypeVar("Tree")


def vary_alike(tree: Tree) -> Tree:
    """Under `shard_map`, makes all arrays vary over the same mesh axes.

    Transposed, this cast is the sum of the weight gradients over devices.
    """

    def varying(array: jax.Array) -> frozenset[str]:
        return jax.typeof(array).manual_axis_type.varying

    axes = frozenset().union(*map(varying, jax.tree.leaves(tree)))

    def cast(array: jax.Array) -> jax.Array:
        missing = tuple(sorted(axes - varying(array)))
        return jax.lax.pcast(array, missing, to="varying") if missing else array

    return jax.tree.map(cast, tree)


def per_shard(
    function: Callable[..., tuple[jax.Array, ...]],
    operands: Sequence[Any],
    operand_axes: BatchAxes,
    result_axes: tuple[int, ...],
    batch_rank: int = 1,
) -> tuple[jax.Array, ...]:
    """Calls `function` on plain local arrays, entering `shard_map` under explicit sharding.

    Each operand is a pytree whose leaves have `batch_rank` batch axes that start at its entry in
    `operand_axes`, or none. Whatever else is sharded gets gathered.
    """

    def local(*arrays: Any) -> tuple[jax.Array, ...]:
        return function(*vary_alike(arrays))

    shardings = [
        (jax.typeof(leaf).sharding, axis)
        for operand, axis in zip(operands, operand_axes, strict=True)
        for leaf in jax.tree.leaves(operand)
    ]
    mesh = next((each.mesh for each, _ in shardings if each.mesh.explicit_axes), None)
    if mesh is None:
        return local(*operands)

    batch_specs = (
        tuple(each.spec)[axis : axis + batch_rank] for each, axis in shardings if axis is not None
    )
    batch_spec = next(filter(any, batch_specs), ())
    operand_specs = tuple(_spec(axis, batch_spec) for axis in operand_axes)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(
            local,
            in_specs=operand_specs,
            out_specs=tuple(_spec(axis, batch_spec) for axis in result_axes),
            axis_names=frozenset(mesh.explicit_axes),
        )(*map(jax.reshard, operands, operand_specs))


def partitioned_launch(kernel: Kernel) -> Callable[..., Arrays]:
    """`kernel.launch`, made to follow the batch's partition under automatic sharding."""
    if jax.sharding.get_abstract_mesh().manual_axes:
        return kernel.launch

    def partition(mesh: Any, operands: Any, results: Any) -> tuple[Any, ...]:
        mesh_axes = _batch_partition(kernel, mesh, operands, results)

        def launch(*arrays: jax.Array) -> Arrays:
            return tuple(
                jax.lax.psum(result, mesh_axes) if axis is None and mesh_axes else result
                for result, axis in zip(kernel.launch(*arrays), kernel.result_axes, strict=True)
            )

        def shardings(axes: BatchAxes) -> tuple[NamedSharding, ...]:
            return tuple(NamedSharding(mesh, _spec(axis, (mesh_axes or None,))) for axis in axes)

        return mesh, launch, shardings(kernel.result_axes), shardings(kernel.operand_axes)

    def sharding_rule(mesh: Any, operands: Any, results: Any) -> str:
        others = (f"other{n}" for n in itertools.count())

        def factors(types: Any, axes: BatchAxes) -> str:
            return ", ".join(
                " ".join("batch" if i == axis else next(others) for i in range(len(each.shape)))
                for each, axis in zip(types, axes, strict=True)
            )

        return f"{factors(operands, kernel.operand_axes)} -> {factors(results, kernel.result_axes)}"

    call = custom_partitioning(lambda *operands: tuple(kernel.launch(*operands)))
    call.def_partition(partition, sharding_rule=sharding_rule)
    return call


def _batch_partition(kernel: Kernel, mesh: Any, operands: Any, results: Any) -> tuple[str, ...]:
    """The mesh axes to split the batch over."""
    # The writer and the reader of an opaque array both follow that array, and so agree.
    if (i := kernel.opaque_operand) is not None:
        leaders = [(operands[i], kernel.operand_axes[i])]
    elif (i := kernel.opaque_result) is not None:
        leaders = [(results[i], kernel.result_axes[i])]
    else:
        leaders = list(zip(operands, kernel.operand_axes, strict=True))
    for array, axis in leaders:
        spec = tuple(array.sharding.spec)
        if axis is not None and axis < len(spec) and spec[axis]:
            names = spec[axis] if isinstance(spec[axis], tuple) else (spec[axis],)
            # XLA pads an uneven batch with garbage, which would reach the weight gradients.
            divides = array.shape[axis] % math.prod(mesh.shape[name] for name in names) == 0
            return names if divides else ()
    return ()


def _spec(axis: int | None, batch_spec: tuple[Any, ...]) -> PartitionSpec:
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, *batch_spec)
