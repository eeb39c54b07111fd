"""Reads any library's arrays without changing their dtype."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn._arguments import FLOAT_DTYPES

Array = Any  # a NumPy array, or a JAX array or tracer


def read_array(name: str, value: Any) -> Array:
    """Returns a JAX array as it is, and anything else as a NumPy copy that shares no memory."""
    array = _unwrap(value)
    if not isinstance(array, jax.Array):
        try:
            array = np.asarray(array).copy()
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must be an array, got {type(value).__name__}") from error
    if array.dtype not in FLOAT_DTYPES:
        got = type(value).__name__ if array.dtype == object else array.dtype
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, got {got}")
    return array


def _unwrap(value: Any) -> Any:
    if isinstance(value, jax.Array | np.ndarray):
        return value
    if isinstance(value, Mapping) and list(value) == ["value"]:  # an nnx.Param, as Orbax saves it
        return _unwrap(value["value"])
    if hasattr(value, "get_value"):  # nnx.Param, which forwards the names below to its array
        return _unwrap(value.get_value())
    if hasattr(value, "unbox"):  # linen's Partitioned
        return _unwrap(value.unbox())
    if hasattr(value, "regularizer") and hasattr(value, "path"):  # Keras's Variable, maybe traced
        return _unwrap(value.value)
    if hasattr(value, "asnumpy"):  # MXNet's NDArray
        return value.asnumpy()
    if callable(getattr(value, "data", None)):  # Gluon's Parameter
        return _unwrap(value.data())
    if hasattr(value, "detach"):
        tensor = value.detach().cpu()
        if str(tensor.dtype) == "torch.bfloat16":  # which PyTorch can't hand to NumPy directly
            return tensor.float().numpy().astype(jnp.bfloat16)
        return tensor
    return value


def to_device(array: Array) -> Array:
    """Makes a JAX array, unless JAX would round it: float64 stays in NumPy while x64 is off."""
    if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        return array
    return jnp.asarray(array)


def concatenate(arrays: Sequence[Array]) -> Array:
    """Stays in NumPy where it can, which keeps float64."""
    if any(isinstance(array, jax.Array) for array in arrays):
        return jnp.concatenate(arrays)
    dtype = common_dtype(arrays)
    return np.concatenate([array.astype(dtype, copy=False) for array in arrays])


def common_dtype(arrays: Sequence[Array]) -> np.dtype:
    dtypes = {array.dtype for array in arrays}
    # NumPy has no common dtype for bfloat16 and float16.
    widest = np.float64 if np.dtype(np.float64) in dtypes else np.float32
    return dtypes.pop() if len(dtypes) == 1 else np.dtype(widest)
