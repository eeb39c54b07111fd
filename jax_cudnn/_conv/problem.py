"""One convolution in normal form, as every implementation receives it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from jax_cudnn._conv.geometry import Axis, adjoint
from jax_cudnn._precision import ResolvedPrecision
from jax_cudnn._shapes import Size, as_size, is_symbolic
from jax_cudnn._tuning import Tuning


@dataclasses.dataclass(frozen=True)
class Problem:
    """The static part of a call, in the terms of `jax.lax.conv_general_dilated`."""

    axes: tuple[Axis, ...]
    dimension_numbers: jax.lax.ConvDimensionNumbers
    groups: int
    dtype: np.dtype
    precision: ResolvedPrecision
    tuning: Tuning
    implementation_is_named: bool
    batch_groups: int = 1
    is_depthwise: bool = False  # whether each group has one input, and the kernel a fixed shape
    relu: bool = False
    on_xla: bool = False  # whether XLA, not cuDNN, runs the three passes
    auto_select: bool = False  # whether speed alone may decide what runs it
    is_mapped: bool = False  # whether `vmap` made some of its groups or channels
    # If it is the adjoint of a transposed convolution, the strides of that one.
    transposed_strides: tuple[int, ...] | None = None

    @property
    def is_transposed(self) -> bool:
        return any(axis.input_dilation > 1 for axis in self.axes)

    def adjoint(self) -> "Problem":
        """The convolution whose backward-data pass is this one at stride 1, with no epilogue."""
        axes, strides = tuple(map(adjoint, self.axes)), tuple(axis.stride for axis in self.axes)
        return dataclasses.replace(self, axes=axes, relu=False, transposed_strides=strides)


def is_depthwise(channels: Size, groups: int, w_shape: Sequence[Size]) -> bool:
    return not is_symbolic(channels, *w_shape) and channels == groups


def lax_arguments(
    function: Callable[..., jax.Array], *operands: Any
) -> tuple[dict[str, Any], ClosedJaxpr]:
    """What `function` passes to the convolution primitive, and its whole program.

    This lets `jax.lax` check its own arguments and resolve its own padding rules.
    """
    traced = jax.make_jaxpr(function)(*operands)
    (equation,) = (e for e in traced.jaxpr.eqns if e.primitive is jax.lax.conv_general_dilated_p)
    return equation.params, traced


def axes_of(arguments: dict[str, Any], x: jax.Array, w: jax.Array) -> tuple[Axis, ...]:
    x_spec, w_spec, _ = arguments["dimension_numbers"]
    return tuple(
        Axis(
            size=x.shape[x_spec[2 + i]],
            window=w.shape[w_spec[2 + i]],
            stride=int(arguments["window_strides"][i]),
            dilation=int(arguments["rhs_dilation"][i]),
            before=as_size(before),
            after=as_size(after),
            input_dilation=int(arguments["lhs_dilation"][i]),
        )
        for i, (before, after) in enumerate(arguments["padding"])
    )


def channels_last_numbers(rank: int) -> jax.lax.ConvDimensionNumbers:
    """Flax's layout for `rank` spatial axes: `[batch, *spatial, in]` and `[*window, in, out]`."""
    activations = (0, rank + 1, *range(1, rank + 1))
    return jax.lax.ConvDimensionNumbers(activations, (rank + 1, rank, *range(rank)), activations)
