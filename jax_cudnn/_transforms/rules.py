"""The primitive that carries a kernel through tracing, `vmap` and lowering.

`jax.custom_vjp` alone is not enough. Under `vmap` it maps its backward pass too, so that
`grad(vmap(f))` would compute one weight gradient per example and sum them. This primitive stands in
front, folds the mapped axis into the batch, and only then is differentiated.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec

from jax_cudnn import _extension
from jax_cudnn._errors import UnsupportedError
from jax_cudnn._transforms.derivatives import differentiate
from jax_cudnn._transforms.kernel import Arrays, BatchAxes, Kernel
from jax_cudnn._transforms.sharding import ExplicitLayout, partitioned, vary_alike

kernel_p = Primitive("jax_cudnn")
kernel_p.multiple_results = True


def apply(kernel: Kernel, *operands: jax.Array) -> Arrays:
    """Runs a kernel, under any of JAX's transformations."""
    types = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in operands]
    outline = _outline.trace(*types, kernel=kernel).jaxpr
    if layout := ExplicitLayout.of(operands, kernel.operand_axes):
        operands = tuple(layout.place(operands, kernel.operand_axes))
    return tuple(kernel_p.bind(*vary_alike(operands), kernel=kernel, outline=outline))


@functools.partial(jax.jit, static_argnames="kernel")
def _outline(*operands: jax.Array, kernel: Kernel) -> Arrays:
    """A program with the kernel's types and partitioning, and none of its work.

    The primitive carries it because JAX gives `custom_partitioning` its devices only if it finds
    one in the program before lowering.
    """
    types = jax.eval_shape(kernel.launch, *operands)
    return partitioned(kernel, lambda *_: [jnp.zeros(t.shape, t.dtype) for t in types])(*operands)


@functools.partial(jax.jit, static_argnames=("kernel", "outline"))
def _bind_compiled(*operands: jax.Array, **parameters: Any) -> Arrays:
    return kernel_p.bind(*operands, **parameters)


def _run_eagerly(*operands: jax.Array, **parameters: Any) -> Arrays:
    with jax.disable_jit(False):
        return _bind_compiled(*operands, **parameters)


def _result_types(*operands: Any, kernel: Kernel, outline: ClosedJaxpr) -> list[Any]:
    # Results vary over the operands' manual axes. `ffi_call` would call them invariant, and
    # `shard_map` would then silently drop the sum of the weight gradients.
    like, layout = operands[0], ExplicitLayout.of(operands, kernel.operand_axes)
    replicated = like.sharding.update(spec=PartitionSpec())
    return [
        like.update(
            shape=each.shape,
            dtype=each.dtype,
            weak_type=False,
            sharding=layout.sharding(axis) if layout else replicated,
        )
        for each, axis in zip(outline.out_avals, kernel.result_axes, strict=True)
    ]


def _jvp(
    primals: Arrays, tangents: Sequence[Any], *, kernel: Kernel, **_: Any
) -> tuple[Arrays, list[Any]]:
    return differentiate(kernel, functools.partial(apply, kernel), primals, tangents)


def _vmap(
    operands: Arrays, dims: Sequence[int | None], *, kernel: Kernel, **unused: Any
) -> tuple[Arrays, Sequence[int | None]]:
    size = next(
        each.shape[dim] for each, dim in zip(operands, dims, strict=True) if dim is not None
    )
    maps_weights = any(
        dim is not None and axis is None
        for dim, axis in zip(dims, kernel.operand_axes, strict=True)
    )
    is_opaque = kernel.opaque_operand is not None or kernel.opaque_result is not None
    if size > 0 and not (maps_weights or is_opaque or None in kernel.result_axes):
        return _fold(kernel, operands, dims, size, kernel.operand_axes, kernel.result_axes)
    layout, starts = ExplicitLayout.of(operands, dims), (0,) * len(kernel.result_axes)
    if layout:  # a loop can't run over a sharded axis
        operands = layout.place(operands, [None] * len(operands))
    if size > 0 and kernel.has_members:
        results, _ = _fold(kernel, operands, dims, size, (0,) * len(operands), starts)
    else:
        results = _loop(kernel, operands, dims)
    return layout.place(results, starts) if layout else results, starts


def _fold(
    kernel: Kernel,
    operands: Arrays,
    dims: Sequence[int | None],
    size: int,
    operand_axes: BatchAxes,
    result_axes: BatchAxes,
) -> tuple[Arrays, BatchAxes]:
    """One call, with the mapped axis merged into the given axis of each array."""

    def fold(operand: jax.Array, dim: int | None, axis: int | None) -> jax.Array:
        if axis is None:
            return operand
        if dim is None:
            operand, dim = jax.lax.broadcast(operand, (size,)), 0
        return jax.lax.collapse(jnp.moveaxis(operand, dim, axis), axis, axis + 2)

    def unfold(result: jax.Array, axis: Any) -> jax.Array:
        before, (folded, *after) = result.shape[:axis], result.shape[axis:]
        return result.reshape(*before, size, folded // size, *after)

    results = apply(kernel, *map(fold, operands, dims, operand_axes))
    return list(map(unfold, results, result_axes)), result_axes


def _loop(kernel: Kernel, operands: Arrays, dims: Sequence[int | None]) -> Arrays:
    def step(slices: dict[int, jax.Array]) -> Arrays:
        return apply(kernel, *(slices.get(i, whole) for i, whole in enumerate(operands)))

    mapped = {i: jnp.moveaxis(operands[i], dim, 0) for i, dim in enumerate(dims) if dim is not None}
    return jax.lax.map(step, mapped)


def lower_for_gpu(
    context: mlir.LoweringRuleContext, *operands: Any, kernel: Kernel, **_: Any
) -> Any:
    if kernel.runs_as_reference:
        return lower_elsewhere(context, *operands, kernel=kernel)
    _extension.load()
    return mlir.lower_fun(partitioned(kernel, kernel.launch), multiple_results=True)(
        context, *operands
    )


def lower_elsewhere(
    context: mlir.LoweringRuleContext, *operands: Any, kernel: Kernel, **_: Any
) -> Any:
    # Only lowering knows the platform: a process with a GPU may still place a call on its CPU.
    if kernel.problem.strict and not kernel.runs_as_reference:
        raise UnsupportedError(
            "The implementation that was named needs an NVIDIA GPU, and this call is compiled for "
            f"{', '.join(context.module_context.platforms)}. Pass implementation=None or 'xla'."
        )
    is_explicit = ExplicitLayout.of(context.avals_in, kernel.operand_axes) is not None
    reference = partitioned(kernel, kernel.reference) if is_explicit else kernel.reference
    return mlir.lower_fun(reference, multiple_results=True)(context, *operands)


kernel_p.def_impl(_run_eagerly)
kernel_p.def_abstract_eval(_result_types)
ad.primitive_jvps[kernel_p] = _jvp
batching.primitive_batchers[kernel_p] = _vmap
mlir.register_lowering(kernel_p, lower_elsewhere)
mlir.register_lowering(kernel_p, lower_for_gpu, platform="cuda")
