"""Data parallelism: each device works on its part of the batch, under all three of JAX's modes."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_cudnn._transforms.kernel import Arrays, BatchAxes, Function, Kernel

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


def is_on_mesh(*arrays: jax.Array) -> bool:
    """Whether XLA may yet split these arrays over several devices."""
    meshes = (jax.sharding.get_abstract_mesh(), *(jax.typeof(a).sharding.mesh for a in arrays))
    return any(mesh.size > 1 and not mesh.are_all_axes_manual for mesh in meshes)


class ExplicitLayout(NamedTuple):
    """How a batch lies on a mesh, under explicit sharding."""

    mesh: AbstractMesh
    batch_spec: tuple[Any, ...]  # for each batch axis; empty if none is sharded

    @classmethod
    def of(cls, operands: Sequence[Any], axes: Sequence[int | None], rank: int = 1) -> Self | None:
        """Follows the first sharded operand. Each is a pytree with `rank` batch axes, or none."""
        shardings = [
            (_type_of(leaf).sharding, axis)
            for operand, axis in zip(operands, axes, strict=True)
            for leaf in jax.tree.leaves(operand)
        ]
        mesh = next(
            (sharding.mesh for sharding, _ in shardings if sharding.mesh.explicit_axes), None
        )
        specs = (
            tuple(sharding.spec)[axis : axis + rank]
            for sharding, axis in shardings
            if axis is not None
        )
        return None if mesh is None else cls(mesh, next(filter(any, specs), ()))

    def sharding(self, axis: int | None) -> NamedSharding:
        return NamedSharding(self.mesh, _spec(axis, self.batch_spec))

    def place(self, operands: Sequence[Any], axes: Sequence[int | None]) -> list[Any]:
        """Splits each operand's batch, and gathers whatever else is sharded."""

        def placed(array: jax.Array, axis: int | None) -> jax.Array:
            # JAX can't `vmap` the transpose of a `reshard` from no mesh.
            stays = jax.typeof(array).sharding.mesh.empty and (axis is None or not self.batch_spec)
            return array if stays else jax.reshard(array, self.sharding(axis))

        with jax.sharding.use_abstract_mesh(self.mesh):
            pairs = zip(operands, axes, strict=True)
            return [jax.tree.map(functools.partial(placed, axis=axis), x) for x, axis in pairs]

    def shard_map(
        self,
        function: Function,
        operand_axes: BatchAxes,
        result_axes: BatchAxes,
        check_vma: bool = True,
    ) -> Function:
        def mapped(*operands: Any) -> Arrays:
            with jax.sharding.use_abstract_mesh(self.mesh):
                return jax.shard_map(
                    lambda *local: function(*vary_alike(local)),
                    in_specs=tuple(self.sharding(axis).spec for axis in operand_axes),
                    out_specs=tuple(self.sharding(axis).spec for axis in result_axes),
                    axis_names=frozenset(self.mesh.explicit_axes),
                    check_vma=check_vma,
                )(*operands)

        return mapped


def per_shard(
    function: Function,
    operands: Sequence[Any],
    operand_axes: BatchAxes,
    result_axes: tuple[int, ...],
    batch_rank: int = 1,
) -> Arrays:
    """Calls `function` on local arrays, entering `shard_map` if the batch is explicitly sharded.

    Each operand is a pytree whose leaves have `batch_rank` batch axes that start at its entry in
    `operand_axes`, or none.
    """
    layout = ExplicitLayout.of(operands, operand_axes, batch_rank)
    if layout is not None:
        operands = layout.place(operands, operand_axes)
        # Otherwise a `vmap` may be hiding a sharded axis, and JAX would refuse a `shard_map`.
        if layout.batch_spec:
            return layout.shard_map(function, operand_axes, result_axes)(*operands)
    return function(*vary_alike(operands))


def partitioned(kernel: Kernel, local: Function) -> Function:
    """Makes `local`, which does the kernel's work on one device, follow the batch's partition."""

    def summed(mesh_axes: Any) -> Function:
        return lambda *arrays: tuple(
            jax.lax.psum(result, mesh_axes) if axis is None and mesh_axes else result
            for result, axis in zip(local(*arrays), kernel.result_axes, strict=True)
        )

    def call(*operands: jax.Array) -> Arrays:
        if layout := ExplicitLayout.of(operands, kernel.operand_axes):
            function = summed(layout.batch_spec and layout.batch_spec[0])
            return layout.shard_map(function, kernel.operand_axes, kernel.result_axes, False)(
                *operands
            )
        if jax.sharding.get_abstract_mesh().manual_axes:
            return local(*operands)
        return _under_automatic_sharding(kernel, summed)(*operands)

    return call


def _under_automatic_sharding(kernel: Kernel, summed: Callable[[Any], Function]) -> Function:
    def partition(mesh: Any, operands: Any, results: Any) -> tuple[Any, ...]:
        mesh_axes = _batch_partition(kernel, mesh, operands, results)

        def shardings(axes: BatchAxes) -> tuple[NamedSharding, ...]:
            return tuple(NamedSharding(mesh, _spec(axis, (mesh_axes or None,))) for axis in axes)

        return (
            mesh,
            summed(mesh_axes),
            shardings(kernel.result_axes),
            shardings(kernel.operand_axes),
        )

    def sharding_rule(mesh: Any, operands: Any, results: Any) -> str:
        others = (f"other{n}" for n in itertools.count())

        def factors(types: Any, axes: BatchAxes) -> str:
            return ", ".join(
                " ".join("batch" if i == axis else next(others) for i in range(len(aval.shape)))
                for aval, axis in zip(types, axes, strict=True)
            )

        return f"{factors(operands, kernel.operand_axes)} -> {factors(results, kernel.result_axes)}"

    call = custom_partitioning(summed(()))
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


def _type_of(value: Any) -> Any:
    return value if isinstance(value, jax.core.ShapedArray) else jax.typeof(value)


def _spec(axis: int | None, batch_spec: tuple[Any, ...]) -> PartitionSpec:
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, *batch_spec)
