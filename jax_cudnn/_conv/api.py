"""`conv` and `conv_transpose`: checks a call, brings it to normal form, and hands it on."""

import functools
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jax_cudnn._arguments import (
    as_count,
    as_flag,
    as_real_array,
    check_choice,
    check_shape,
    product_dtype,
    read_flags,
)
from jax_cudnn._conv import arguments, causal_choice, choice, cudnn, xla
from jax_cudnn._conv.geometry import Axis
from jax_cudnn._conv.problem import Problem, channels_last_numbers, is_depthwise, lax_arguments
from jax_cudnn._notes import Note
from jax_cudnn._precision import resolve_precision
from jax_cudnn._shapes import as_size
from jax_cudnn._transforms import Use, is_on_mesh, per_shard, run_best
from jax_cudnn._tuning import Tuning, auto_select

PerAxis = int | Sequence[int]
Padding = str | int | Sequence[int | tuple[int, int]]


def conv(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = "SAME",
    dilation: PerAxis = 1,
    groups: int = 1,
    residual: ArrayLike | None = None,
    activation: str | None = None,
    resets: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    precision: PrecisionLike = None,
    implementation: str | None = None,
    tuning: Tuning | None = None,
) -> jax.Array:
    """`activation(conv(x, w) + bias + residual)`, in one to three dimensions.

    Args:
        x: `[*batch, *spatial, in]`, with any number of batch axes.
        w: `[*window, in // groups, out]`.
        bias: `[out]`.
        stride: The step between windows.
        padding: `"SAME"`, `"VALID"`, `"CAUSAL"` (1-D only), an integer, or an integer or a
            `(before, after)` pair for each spatial axis. Negative padding crops.
        dilation: The step between the taps of a window.
        groups: The number of separate groups of channels. With `in` groups it is depthwise.
        residual: Shaped like the result.
        activation: None, `"relu"` or `"silu"`.
        resets: `[*batch, steps]`, with `"CAUSAL"` padding. True at a step starts a new sequence,
            which sees nothing before it.
        dtype: The dtype of the products and the result. None promotes `x` with `w`.
        precision: As in `jax.lax`. Unless `"highest"`, float32 may use TF32 products.
        implementation: `"fused"` (depthwise only), `"cudnn"`, `"xla"`, or None for the fastest
            that supports the call.
        tuning: How to choose among cuDNN's algorithms, or the fused kernels' tilings.

    Returns:
        `[*batch, *spatial, out]`.

    Raises:
        UnsupportedError: The implementation that was named can't run this call.
    """
    x, w = arguments.read_operands(x, w)
    groups, rank = as_count("groups", groups), w.ndim - 2
    arguments.check_channels(x, w, groups, transposed_kernel=False)
    check_choice("activation", activation, (None, "relu", "silu"))
    names = ("SAME", "VALID", "CAUSAL") if rank == 1 else ("SAME", "VALID")
    pairs = arguments.read_padding(padding, rank, names)
    axes, resets = _unpadded_axes(x, w, stride, dilation), read_flags("resets", resets, x)
    if resets is not None and pairs != "CAUSAL":
        raise ValueError(f"resets needs padding='CAUSAL', got {padding!r}")
    if pairs == "CAUSAL":
        pairs = [(axes[0].reach - 1, 0)]
    elif isinstance(pairs, str):
        sizes, reaches, strides = zip(*((a.size, a.reach, a.stride) for a in axes), strict=True)
        pairs = jax.lax.padtype_to_pads(sizes, reaches, strides, pairs)
    axes = [
        axis._replace(before=as_size(before), after=as_size(after))
        for axis, (before, after) in zip(axes, pairs, strict=True)
    ]
    options = (dtype, precision, implementation, tuning)
    return _convolve("conv", x, w, bias, residual, axes, groups, activation, *options, resets)


def conv_transpose(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = "SAME",
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    transpose_kernel: bool = False,
    dtype: DTypeLike | None = None,
    precision: PrecisionLike = None,
    implementation: str | None = None,
    tuning: Tuning | None = None,
) -> jax.Array:
    """A transposed convolution, which enlarges each spatial axis by its `stride`.

    Args:
        padding: `"SAME"` and `"VALID"` mean what they do in Flax. Numbers crop the result, as in
            PyTorch.
        output_padding: How much to lengthen each spatial axis of the result, at its end.
        transpose_kernel: Whether `w` is `[*window, out // groups, in]`, the kernel of the `conv`
            whose transpose this is, rather than `[*window, in // groups, out]`.

    The other arguments are those of `conv`.
    """
    x, w = arguments.read_operands(x, w)
    groups, rank = as_count("groups", groups), w.ndim - 2
    transpose_kernel = as_flag("transpose_kernel", transpose_kernel)
    arguments.check_channels(x, w, groups, transpose_kernel)
    crops = arguments.read_padding(padding, rank, ("SAME", "VALID"))
    extras = arguments.per_axis("output_padding", output_padding, rank, minimum=0)
    axes = []
    for i, axis in enumerate(_unpadded_axes(x, w, stride, dilation)):
        if isinstance(crops, str):
            before, after = _flax_transpose_padding(axis.reach, axis.stride, crops)
        else:
            before, after = (axis.reach - 1 - crop for crop in crops[i])
        spread = axis._replace(stride=1, input_dilation=axis.stride)
        axes.append(spread._replace(before=before, after=after + extras[i]))
    if transpose_kernel:
        outputs_first = jnp.moveaxis(w, (-1, -2), (0, 1))
        w = jnp.moveaxis(cudnn.transpose_kernel(outputs_first, groups), (0, 1), (-1, -2))
    options = (dtype, precision, implementation, tuning)
    return _convolve("conv_transpose", x, w, bias, None, axes, groups, None, *options)


def _unpadded_axes(x: jax.Array, w: jax.Array, stride: Any, dilation: Any) -> list[Axis]:
    rank = w.ndim - 2
    strides = arguments.per_axis("stride", stride, rank)
    dilations = arguments.per_axis("dilation", dilation, rank)
    return list(map(Axis, x.shape[-1 - rank : -1], w.shape[:rank], strides, dilations))


@functools.lru_cache
def _flax_transpose_padding(reach: int, stride: int, name: str) -> tuple[int, int]:
    x, w = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((1, 1, 1), (reach, 1, 1)))
    resolved, _ = lax_arguments(lambda x, w: jax.lax.conv_transpose(x, w, (stride,), name), x, w)
    ((before, after),) = resolved["padding"]
    return int(before), int(after)


def _convolve(
    name: str,
    x: jax.Array,
    w: jax.Array,
    bias: Any,
    residual: Any,
    axes: Sequence[Axis],
    groups: int,
    activation: str | None,
    dtype: DTypeLike | None,
    precision: PrecisionLike,
    implementation: str | None,
    tuning: Tuning | None,
    resets: jax.Array | None = None,
) -> jax.Array:
    dtype, tuning = product_dtype(dtype, x, w), arguments.read_tuning(tuning, implementation)
    problem = Problem(
        axes=tuple(axes),
        dimension_numbers=channels_last_numbers(len(axes)),
        groups=groups,
        is_depthwise=is_depthwise(x.shape[-1], groups, w.shape),
        dtype=dtype,
        precision=resolve_precision(precision, dtype),
        tuning=tuning,
        implementation_is_named=implementation is not None,
        relu=activation == "relu",
        auto_select=auto_select(implementation, tuning),
    )
    shape = (*x.shape[: -1 - len(axes)], *(axis.output_size for axis in axes), w.shape[-1])
    arguments.check_geometry(axes, shape)
    if bias is not None:
        bias = as_real_array("bias", bias)
        check_shape("bias", bias, shape[-1:], "the output channels")
    if residual is not None:
        residual = as_real_array("residual", residual)
        check_shape("residual", residual, shape, "that of the result")
    operands = x, w, bias, residual
    plain = functools.partial(_convolve_plain, name, problem, implementation, shape, *operands)
    if resets is None and activation != "silu":
        return plain()
    return causal_choice.run(
        problem, implementation, activation == "silu", plain, *operands, resets
    )


def _convolve_plain(
    name: str, problem: Problem, implementation: str | None, shape: Any, *operands: Any
) -> jax.Array:
    x, w, bias, residual = operands
    chosen = choice.first_choice(problem, implementation)
    choice_for = choice.by_use(problem, implementation, w.shape, shape, is_on_mesh(x, w))

    def best(use: Use) -> Callable[..., Any]:
        return lambda *operands: [_run(*choice_for(use), *operands)]

    with jax.named_scope(Note(name, choice.decide_by_use(problem, implementation, w.shape, shape))):
        if x.size == 0 or 0 in shape:
            return _run(xla, problem, w, x, bias, residual)  # there is nothing to launch
        if chosen is xla:
            return _run(*choice.on_xla(problem, is_on_mesh(x, w)), w, x, bias, residual)
        if not problem.auto_select:
            return _run(chosen, problem, w, x, bias, residual)
        return run_best(best, lambda *arrays: [_run(xla, problem, *arrays)], w, x, bias, residual)[
            0
        ]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(implementation: ModuleType, problem: Problem, *operands: Any) -> jax.Array:
    batch_rank = operands[1].ndim - 1 - len(problem.axes)

    def run_shard(w: jax.Array, x: jax.Array, bias: Any, residual: Any) -> tuple[jax.Array]:
        batch_shape = x.shape[:batch_rank]
        x, residual = jax.tree.map(
            lambda array: array.reshape(math.prod(batch_shape), *array.shape[batch_rank:]),
            (x, residual),
        )
        y = implementation.run(problem, x, w, bias, residual)
        return (y.reshape(*batch_shape, *y.shape[1:]),)

    return per_shard(run_shard, operands, (None, 0, None, 0), (0,), batch_rank)[0]
