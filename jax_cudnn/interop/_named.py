"""Sources that are one flat dict, whose keys spell the layer, direction and parameter."""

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


def find_prefixes(tensors: Mapping[Any, Any], naming: Naming) -> list[str]:
    suffix = naming(0, "forward", "w_ih")
    return [key.removesuffix(suffix) for key in map(str, tensors) if key.endswith(suffix)]


def from_named(label: str, tensors: Mapping[Any, Any], prefix: str, naming: Naming) -> Weights:
    """Whatever one layer or direction has, all must have: a gap is always an error."""
    present = _present(tensors, prefix, naming)
    if not present:
        others = find_prefixes(tensors, naming)
        hint = f"; it has one under prefix={' and '.join(map(repr, others))}" if others else ""
        raise ValueError(f"{label} lacks {prefix + naming(0, 'forward', 'w_ih')!r}{hint}")
    layers, directions, names = map(set, zip(*present, strict=True))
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


def _present(tensors: Mapping[Any, Any], prefix: str, naming: Naming) -> list[tuple[Any, ...]]:
    """The layer, direction and name of each tensor under the prefix."""
    keys = [key.removeprefix(prefix) for key in map(str, tensors) if key.startswith(prefix)]
    layers = {key: int(match[0]) if (match := re.search(r"\d+", key)) else 0 for key in keys}
    return [
        (layer, direction, name)
        for key, layer in layers.items()
        for direction in DIRECTIONS
        for name in MATRICES + BIASES
        if key == naming(layer, direction, name)
    ]
