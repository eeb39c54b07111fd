"""The tensors that PyTorch's pruning, weight norm and weight dropout keep in place of a weight."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jax_cudnn.interop._arrays import Array
from jax_cudnn.interop._assembly import Tensor


def _undropped(raw: Tensor) -> Array:
    return raw.array


def _pruned(original: Tensor, mask: Tensor) -> Array:
    if mask.array.shape != original.array.shape:
        raise ValueError(
            f"{mask.label} must have shape {original.array.shape}, got {mask.array.shape}"
        )
    return original.array * mask.array.astype(original.array.dtype)


def _normalized(magnitude: Tensor, direction: Tensor) -> Array:
    """The norm's `dim` isn't stored, but it is the one axis that the magnitude keeps."""
    g, v = magnitude.array, direction.array
    axes = range(v.ndim)
    kept = {tuple(v.shape[n] if n == dim else 1 for n in axes): dim for dim in axes} | {(): None}
    if g.shape not in kept:
        raise ValueError(
            f"{magnitude.label} has shape {g.shape}, so it is no weight norm of {direction.label}, "
            f"of shape {v.shape}"
        )
    wide = v if v.dtype == np.float64 else v.astype(np.float32)
    norm = (wide**2).sum(tuple(n for n in axes if n != kept[g.shape]), keepdims=True) ** 0.5
    return (wide * (g.astype(wide.dtype) / norm)).astype(v.dtype)


# The keys that stand for the weight `{}`, and what makes it of them.
_FORMS: dict[tuple[str, ...], Callable[..., Array]] = {
    ("{}_raw",): _undropped,
    ("{}_orig", "{}_mask"): _pruned,
    ("{}_g", "{}_v"): _normalized,
    ("parametrizations.{}.original0", "parametrizations.{}.original1"): _normalized,
}


def with_effective_weights(tensors: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Replaces each complete form, and any stale copy beside it, with the weight itself."""
    tensors = dict(tensors)
    while found := [
        (match[1], keys, combine)
        for form, combine in _FORMS.items()
        for key in tensors
        if (match := re.fullmatch(form[0].format("(.+)"), key.removeprefix(prefix)))
        and set(keys := [prefix + part.format(match[1]) for part in form]) <= tensors.keys()
    ]:
        # Forms nest, as in `weight_hh_l0_v_orig`, and the innermost has the longest name.
        name, keys, combine = max(found, key=lambda candidate: len(candidate[0]))
        parts = [Tensor.read(f"state_dict[{key!r}]", tensors.pop(key)) for key in keys]
        tensors[prefix + name] = combine(*parts)
    return tensors
