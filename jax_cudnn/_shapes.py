"""Sizes that may be symbolic, as under `jax.export`."""

from typing import Any

import jax

Size = Any  # an int, or a symbolic dimension


def is_symbolic(*sizes: Size) -> bool:
    return any(map(jax.export.is_symbolic_dim, sizes))


def as_size(size: Any) -> Size:
    return size if is_symbolic(size) else int(size)


def exceeds(size: Size, limit: int) -> bool:
    """Whether a size is known to be above a limit."""
    return not is_symbolic(size) and size > limit
