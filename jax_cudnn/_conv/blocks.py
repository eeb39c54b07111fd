"""Space to depth: moves blocks of neighbouring positions into the channels."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_cudnn._conv.geometry import Translation

_ALIGNMENT = 8  # tensor cores want the channels in multiples of this


def gather_input(x: jax.Array, steps: Sequence[Translation]) -> jax.Array:
    """`[batch, *spatial, channels]` to `[batch, *blocks, block * channels]`, padded to align."""
    batch, *sizes, channels = x.shape
    counts = [size // step.block for size, step in zip(sizes, steps, strict=True)]
    pairs = [n for count, step in zip(counts, steps, strict=True) for n in (count, step.block)]
    x = x.reshape(batch, *pairs, channels)
    x = x.transpose(0, *range(1, x.ndim - 1, 2), *range(2, x.ndim - 1, 2), x.ndim - 1)
    x = x.reshape(batch, *counts, _depth(steps, channels))
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % _ALIGNMENT)])


def scatter_input(x: jax.Array, steps: Sequence[Translation], channels: int) -> jax.Array:
    """The inverse of `gather_input`."""
    batch, *counts, _ = x.shape
    x = x[..., : _depth(steps, channels)]
    x = x.reshape(batch, *counts, *(step.block for step in steps), channels)
    pairs = [axis for i in range(1, len(steps) + 1) for axis in (i, i + len(steps))]
    sizes = [count * step.block for count, step in zip(counts, steps, strict=True)]
    return x.transpose(0, *pairs, x.ndim - 1).reshape(batch, *sizes, channels)


def gather_kernel(w: jax.Array, steps: Sequence[Translation]) -> jax.Array:
    """The kernel `[out, in, *window]` that goes with `gather_input`."""
    whole_blocks = [(0, -n % step.block) for n, step in zip(w.shape[2:], steps, strict=True)]
    w = jnp.pad(w, [(0, 0), (0, 0), *whole_blocks])
    return jnp.moveaxis(gather_input(jnp.moveaxis(w, 1, -1), steps), -1, 1)


def _depth(steps: Sequence[Translation], channels: int) -> int:
    return channels * math.prod(step.block for step in steps)
