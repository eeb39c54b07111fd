"""Random operands, drawn on the host so that they cost no compilation."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@functools.cache
def _pool(dtype: str, scale: float) -> np.ndarray:
    return (scale * np.random.default_rng(0).standard_normal(1_000_003)).astype(jnp.dtype(dtype))


def normal(shape: tuple[int, ...], dtype: str, scale: float = 1.0) -> jax.Array:
    pool, size = _pool(dtype, scale), math.prod(shape)
    return jax.device_put(np.tile(pool, size // len(pool) + 1)[:size].reshape(shape))


def like(types: Any, scale: float) -> Any:
    return jax.tree.map(lambda each: normal(each.shape, each.dtype.name, scale), types)
