"""Sources that are one flat dict, whose keys spell the layer, direction and parameter."""

import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any

from jax_cudnn._rnn.weights import BIASES, DIRECTIONS, MATRICES, Weights
from jax_cudnn.interop._assembly import Tensor, assemble

Naming = Callable[[int, str, str], str]  # a key, from the layer, direction and our name


def check_mapping(label: str, tensors: Any, prefix: Any, hint: str) -> None:
    if not isinstance(tensors, Mapping):
        raise TypeError(f"{label} must be a dict, as from {hint}, got {type(tensors).__name__}")
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, got {prefix!r}")


def find_prefixes(tensors: Mapping[Any, Any], first_key: str) -> list[str]:
    """What precedes each match of `first_key`, a pattern for a layer's first matrix."""
    matches = (re.match(f"(.*?){first_key}", str(key)) for key in tensors)
    return list(dict.fromkeys(match[1] for match in matches if match))


def prefix_hint(tensors: Mapping[Any, Any], first_key: str) -> str:
    prefixes = " and ".join(map(repr, find_prefixes(tensors, first_key)))
    return f"; it has one under prefix={prefixes}" if prefixes else ""


def select(tensors: Mapping[Any, Any], prefix: str, pattern: str) -> dict[str, Any]:
    """The tensors whose keys start with the prefix and then the pattern."""
    return {key: tensors[key] for key in tensors if re.match(re.escape(prefix) + pattern, str(key))}


def from_named(label: str, tensors: Mapping[str, Any], prefix: str, naming: Naming) -> Weights:
    """Takes only the stack's own tensors. Whatever one layer or direction has, all must have."""
    present = {key: _parse(key.removeprefix(prefix), naming) for key in tensors}
    if unknown := [key for key, meaning in present.items() if meaning is None]:
        raise ValueError(
            f"{label} has keys of this layer that aren't understood: {unknown}. Store the weights "
            "that the layer computes with under their plain names, and remove these"
        )
    layers, directions, names = map(set, zip(*present.values(), strict=True))
    directions.add("forward")
    names.update(MATRICES[:2], BIASES if names.intersection(BIASES) else ())

    def read(layer: int, direction: str, name: str) -> Tensor:
        key = prefix + naming(layer, direction, name)
        if key not in tensors:
            raise ValueError(f"{label} lacks {key!r}")
        return Tensor.read(f"{label}[{key!r}]", tensors[key], 2 if name in MATRICES else 1)

    return assemble(
        [
            {
                direction: {
                    name: read(layer, direction, name)
                    for name in MATRICES + BIASES
                    if name in names
                }
                for direction in DIRECTIONS
                if direction in directions
            }
            for layer in range(max(layers) + 1)
        ]
    )


def _parse(key: str, naming: Naming) -> tuple[int, str, str] | None:
    """The layer, direction and name that a key spells."""
    layer = int(match[0]) if (match := re.search(r"\d+", key)) else 0
    meanings = itertools.product([layer], DIRECTIONS, MATRICES + BIASES)
    return next((meaning for meaning in meanings if naming(*meaning) == key), None)
