"""Drop-ins for `jax.lax`'s convolutions and scans: the same arguments and results, faster."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jax_cudnn._conv.drop_in import drop_in
from jax_cudnn._scan.api import scan
from jax_cudnn._scan.associative.api import associative_scan
from jax_cudnn._tuning import Tuning

__all__ = ["associative_scan", "conv_general_dilated", "conv_transpose", "scan"]


def conv_general_dilated(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
    *,
    implementation: str | None = None,
    tuning: Tuning | None = None,
) -> jax.Array:
    """`jax.lax.conv_general_dilated`, plus the `implementation` and `tuning` of `conv`."""
    return drop_in(jax.lax.conv_general_dilated, **locals())


def conv_transpose(
    lhs: ArrayLike,
    rhs: ArrayLike,
    strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    transpose_kernel: bool = False,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    use_consistent_padding: bool = False,
    *,
    implementation: str | None = None,
    tuning: Tuning | None = None,
) -> jax.Array:
    """`jax.lax.conv_transpose`, plus the `implementation` and `tuning` of `conv`."""
    return drop_in(jax.lax.conv_transpose, **locals())
