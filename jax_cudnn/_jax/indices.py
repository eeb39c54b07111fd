"""Recognises `array[arange(batch), indices]`, in which each sequence picks from its own row."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jax_cudnn._jax.jaxprs import operand_types

Makers = dict[int, JaxprEqn]  # by their results' ids


def columns_of(makers: Makers, indices: Any) -> Sequence[Any]:
    """The arrays that were put side by side as a gather's or a scatter's indices."""
    parts = _operands(makers, indices, "concatenate")
    return parts if all(part.aval.shape == (*indices.aval.shape[:-1], 1) for part in parts) else ()


def counting_axis(makers: Makers, atom: Any) -> int | None:
    """The axis along which an array is `arange`, if it is the same along all others."""
    if not (maker := makers.get(id(atom))) or atom.aval.dtype not in (np.int32, np.int64):
        return None
    name, shape = maker.primitive.name, atom.aval.shape
    if name == "iota":
        return int(maker.params["dimension"])
    if name == "select_n":  # It wraps the negative ones, of which there are none.
        value, bound = _operands(makers, maker.invars[0], "lt") or (None, None)
        wraps = value is maker.invars[1] and isinstance(bound, Literal) and bound.val == 0
        return counting_axis(makers, value) if wraps else None
    if name not in ("broadcast_in_dim", "convert_element_type"):
        return None
    if (axis := counting_axis(makers, maker.invars[0])) is None:
        return None
    found = int(maker.params.get("broadcast_dimensions", range(len(shape)))[axis])
    return found if shape[found] == operand_types(maker)[0].shape[axis] else None


def _operands(makers: Makers, atom: Any, name: str) -> Sequence[Any]:
    maker = makers.get(id(atom))
    return maker.invars if maker and maker.primitive.name == name else ()
