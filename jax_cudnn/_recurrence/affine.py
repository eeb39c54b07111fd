"""Finds the cells whose steps can be composed, and so cut into chunks of time."""

import functools
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jax_cudnn._jax import jaxprs
from jax_cudnn._recurrence.cell import Cell

_CONSTANT, _AFFINE, _OTHER = range(3)  # how a value depends on the state


@functools.lru_cache(maxsize=256)
def is_affine(cell: Cell) -> bool:
    """Whether each unit's step is affine in its one state, and has the slopes that go with that.

    The maps of several states would lose digits, as in a filter with poles close to 1.
    """
    if cell.stages or cell.state_count > 1:
        return False
    point = jax.tree.map(lambda _: _CONSTANT, cell.layouts()[0])
    point = point._replace(old=(_AFFINE,))
    degrees = jaxprs.interpret(cell.program, jax.tree.leaves(point), _apply, lambda *_: _CONSTANT)
    return _OTHER not in degrees


def _apply(equation: JaxprEqn, degrees: list[Any]) -> list[int]:
    match equation.primitive.name, degrees:
        case ("add" | "sub" | "neg", _) | ("select_n", [0, *_]) | ("div", [_, 0]):
            degree = max(degrees)
        case "mul", _:
            degree = min(sum(degrees), _OTHER)
        case _:
            degree = _OTHER if any(degrees) else _CONSTANT
    return [degree] * len(equation.outvars)
