"""Sources that nest: lists are stacks, and dicts of "forward" and "reverse" are directions."""

import abc
from collections.abc import Iterable, Mapping
from typing import Any

from jax_cudnn._rnn.weights import DIRECTIONS, Weights
from jax_cudnn.interop._assembly import Cell, Stack, Variant, assemble


class Reader(abc.ABC):
    """Walks a source. `path` spells the way to each part, for errors.

    `direction` is the one that an enclosing part has assigned, or None.
    """

    def __init__(self, activation: str = "tanh", reset_after: bool = True) -> None:
        self.variant = Variant(activation, reset_after)

    @abc.abstractmethod
    def read(self, path: str, source: Any, direction: str | None) -> Stack:
        """Reads one of the framework's own things."""

    def is_stack(self, source: Any) -> bool:
        return isinstance(source, list | tuple)

    def convert(self, source: Any) -> Weights:
        return assemble(self.walk("source", source, None))

    def walk(self, path: str, source: Any, direction: str | None) -> Stack:
        if self.is_stack(source):
            return self.stack(path, enumerate(source), direction)
        if isinstance(source, Mapping) and source and set(source) <= set(DIRECTIONS):
            return self.pair({d: (f"{path}[{d!r}]", source[d]) for d in DIRECTIONS if d in source})
        return self.read(path, source, direction)

    def stack(self, path: str, items: Iterable[tuple[Any, Any]], direction: str | None) -> Stack:
        layers = [
            found for n, item in items for found in self.walk(f"{path}[{n!r}]", item, direction)
        ]
        if not layers:
            raise ValueError(f"{path} is empty")
        return layers

    def pair(self, sides: Mapping[str, tuple[str, Any]]) -> Stack:
        """Reads one layer, from the path and source of each direction."""
        layer = {}
        for direction, (path, source) in sides.items():
            found = self.walk(path, source, direction)
            # A stack in each direction, joined only at the top, is another function.
            if len(found) != 1 or list(found[0]) != [direction]:
                raise ValueError(f"{path} must be a single layer with a single direction")
            layer.update(found[0])
        return [layer]


def single(cell: Cell, direction: str | None) -> Stack:
    return [{direction or "forward": cell}]


def class_name(source: Any, *packages: str) -> str | None:
    """The class's name if it is the framework's own; else None, as a subclass may do anything."""
    cls = type(source)
    return cls.__name__ if cls.__module__.partition(".")[0] in packages else None


def type_name(source: Any) -> str:
    return f"{type(source).__module__}.{type(source).__name__}"


def function_name(function: Any) -> str:
    return getattr(function, "__name__", repr(function))
