"""Checks on the arguments of `conv` and `conv_transpose`."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jax_cudnn._arguments import (
    MAX_SIZE,
    as_count,
    as_real_array,
    check_choice,
    check_elements,
    is_integer,
)
from jax_cudnn._conv.fused import tiling
from jax_cudnn._conv.geometry import Axis
from jax_cudnn._conv.kernels import PASSES
from jax_cudnn._shapes import Size, exceeds
from jax_cudnn._tuning import Tuning, resolve_tuning


def read_operands(x: Any, w: Any) -> tuple[jax.Array, jax.Array]:
    x, w = as_real_array("x", x), as_real_array("w", w)
    if not 3 <= w.ndim <= 5 or 0 in w.shape[:-2]:
        raise ValueError(
            f"w must be [*window, in // groups, out] with 1 to 3 window axes, none empty, got "
            f"{w.shape}"
        )
    if x.ndim < w.ndim - 1:
        raise ValueError(
            f"x must be [*batch, *spatial, in] with {w.ndim - 2} spatial axes, like w, got "
            f"{x.shape}"
        )
    return x, w


def check_channels(x: jax.Array, w: jax.Array, groups: int, transposed_kernel: bool) -> None:
    per_group, whole = w.shape[-2:]
    layout = "out // groups, in" if transposed_kernel else "in // groups, out"
    if whole % groups:
        raise ValueError(f"groups={groups} must divide the last axis of w, got shape {w.shape}")
    inputs = whole if transposed_kernel else per_group * groups
    if x.shape[-1] != inputs:
        raise ValueError(
            f"x must have {inputs} channels for w {w.shape}, which is [*window, {layout}] with "
            f"groups={groups}, got {x.shape}"
        )


def per_axis(name: str, value: Any, rank: int, minimum: int = 1) -> tuple[int, ...]:
    values = value if _is_sequence(value) else [value] * rank
    if len(values) != rank:
        raise ValueError(f"{name} must be an integer or {rank} of them, got {value!r}")
    return tuple(as_count(name, count, minimum) for count in values)


def read_padding(padding: Any, rank: int, names: Sequence[str]) -> str | list[tuple[int, int]]:
    """Reads a padding: one of `names`, or a `(before, after)` pair for each axis."""
    if isinstance(padding, str):
        check_choice("padding", padding, names)
        return padding
    entries = padding if _is_sequence(padding) else [padding] * rank
    pairs = [tuple(entry) if _is_sequence(entry) else (entry, entry) for entry in entries]
    if len(pairs) != rank or not all(len(p) == 2 and all(map(is_integer, p)) for p in pairs):
        raise ValueError(
            f"padding must be one of {', '.join(map(repr, names))}, an integer, or an integer or "
            f"(before, after) pair for each of the {rank} spatial axes, got {padding!r}"
        )
    return [
        (as_count("padding", a, -MAX_SIZE), as_count("padding", b, -MAX_SIZE)) for a, b in pairs
    ]


def check_geometry(axes: Sequence[Axis], result_shape: Sequence[Size]) -> None:
    """Refuses sizes that XLA would abort or stall on."""
    cause = "stride, dilation and padding"
    for axis in axes:
        if exceeds(-axis.padded_size, 0):
            raise ValueError(f"padding crops more than a spatial axis of {axis.size} holds")
        lengths = *map(abs, filter(is_integer, axis[2:])), axis.reach, axis.padded_size
        if longest := next((length for length in lengths if exceeds(length, MAX_SIZE)), None):
            raise ValueError(f"{cause} may span at most {MAX_SIZE:,} positions, got {longest:,}")
    check_elements(cause, [axis.padded_size for axis in axes])
    check_elements(cause, result_shape)


def read_tuning(tuning: Tuning | None, implementation: str | None) -> Tuning:
    tuning = resolve_tuning(tuning)
    if implementation == "fused":
        tiling.parse(tuning.algorithm)
    elif tuning.algorithm is not None and tuning.algorithm.partition(":")[0] not in PASSES:
        raise ValueError(
            "tuning.algorithm must be a convolution's name from jax_cudnn.plans(), which starts "
            f"with its pass, such as 'forward:', got {tuning.algorithm!r}"
        )
    return tuning


def _is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)
