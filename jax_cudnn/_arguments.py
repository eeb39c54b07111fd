"""Checks on the arguments that all operations share."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_cudnn._shapes import Size, exceeds

MAX_SIZE, MAX_ELEMENTS = 2**31 - 1, 2**40
FLOAT_DTYPES = tuple(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64)))


def as_array(name: str, value: Any) -> jax.Array:
    """Accepts JAX and NumPy arrays, nested lists, and wrappers such as `nnx.Param`."""
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array, got {type(value).__name__}") from error


def as_real_array(name: str, value: Any) -> jax.Array:
    array = as_array(name, value)
    if jnp.iscomplexobj(array):
        raise TypeError(f"{name} must be real, got {array.dtype}")
    return array


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def as_count(name: str, value: Any, minimum: int = 1, maximum: int | None = MAX_SIZE) -> int:
    if not is_integer(value):
        raise TypeError(f"{name} must be a static integer, got {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    if maximum is not None and value > maximum:
        raise ValueError(f"{name} must be at most {maximum:,}, got {value:,}")
    return int(value)


def as_flag(name: str, value: Any) -> bool:
    """Takes None, 0 and 1 too, but nothing whose truth is an accident, such as `"False"`."""
    is_scalar = isinstance(value, numbers.Number | np.generic | np.ndarray | jax.Array)
    is_static = is_scalar and not isinstance(value, jax.core.Tracer) and np.ndim(value) == 0
    if value is None or (is_static and value in (0, 1)):
        return bool(value)
    raise TypeError(f"{name} must be a static True or False, got {value!r}")


def check_elements(cause: str, shape: Sequence[Size]) -> None:
    """Refuses an array that no machine holds, on which XLA would abort or stall."""
    if exceeds(math.prod(shape), MAX_ELEMENTS):
        raise ValueError(
            f"{cause} would make an array of shape {tuple(shape)}; the limit is "
            f"{MAX_ELEMENTS:,} elements"
        )


def check_choice(name: str, value: Any, choices: Sequence[str | None]) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_shape(name: str, array: jax.Array, shape: tuple[int, ...], meaning: str) -> None:
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape} ({meaning}), got {array.shape}")


def as_float_dtype(dtype: DTypeLike, name: str = "dtype") -> np.dtype:
    expected = f"{name} must be float32, bfloat16, float16 or float64"
    try:
        canonical = np.dtype(jax.dtypes.canonicalize_dtype(dtype))
    except TypeError as error:
        raise TypeError(f"{expected}, got {dtype!r}") from error
    if canonical not in FLOAT_DTYPES:
        raise TypeError(f"{expected}, got {canonical}")
    return canonical


def product_dtype(dtype: DTypeLike | None, x: jax.Array, *matrices: jax.Array) -> np.dtype:
    """The dtype of the products: the one named, or else that of `x` promoted with the matrices."""
    if dtype is not None:
        return as_float_dtype(dtype)
    return as_float_dtype(jnp.result_type(x, *matrices), "the common dtype of x and the weights")


def accumulator_dtype(dtype: DTypeLike) -> np.dtype:
    return np.dtype(jnp.float64 if np.dtype(dtype) == jnp.float64 else jnp.float32)


def read_flags(name: str, flags: Any, x: jax.Array) -> jax.Array | None:
    if flags is None:
        return None
    array = as_real_array(name, flags)
    check_shape(name, array, x.shape[:-1], "that of x without its features")
    return array.astype(bool)
