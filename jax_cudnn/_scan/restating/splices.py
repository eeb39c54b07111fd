"""Reads the equations that flip an array's steps, or write, add or drop the loop's first step."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jax_cudnn._jax import jaxprs
from jax_cudnn._scan.restating.core import Core, Timed

NAMES = "rev", "scatter", "scatter-add", "concatenate", "pad", "slice"
_SCATTER_PARAMETERS = {"dimension_numbers", "indices_are_sorted", "unique_indices", "mode"}
_SCATTER_PARAMETERS |= {"update_consts", "out_sharding"}


def operands_of(
    equation: JaxprEqn, result: Timed, core: Core, makers: dict[int, JaxprEqn]
) -> list[Timed] | None:
    """The operands of an equation before the loop, if it is a splice."""
    name, atoms = equation.primitive.name, list[Any](equation.invars)
    if _is_flip(equation, result.axis):
        return [result._replace(atom=atoms[0], is_flipped=not result.is_flipped)]
    if result.is_short or core.steps < 3 or jaxprs.unknown_parameter(equation):
        return None
    first = core.first_step(result)
    if name in ("scatter", "scatter-add") and _step_written(equation, result.axis, makers) == first:
        return [result._replace(atom=atoms[0]), *(Timed(atom, None) for atom in atoms[1:])]
    if name == "concatenate" and equation.params["dimension"] == result.axis and len(atoms) == 2:
        rest = atoms[0 if first else 1]
    elif name == "pad" and list(equation.params["padding_config"]) == padding(result, core):
        rest = atoms[0]
    else:
        return None
    if rest.aval.shape[result.axis] != core.steps - 1:
        return None
    short = result._replace(atom=rest, is_short=True)
    return [short if atom is rest else Timed(atom, None) for atom in atoms]


def result_of(equation: JaxprEqn, operand: Timed, core: Core) -> Timed | None:
    """The result of an equation after the loop, if it is a splice."""
    result = operand._replace(atom=equation.outvars[0])
    if _is_flip(equation, operand.axis):
        return result._replace(is_flipped=not operand.is_flipped)
    start = 0 if core.first_step(operand) else 1
    is_rest = steps_taken(equation, operand.axis) == range(start, start + core.steps - 1)
    return (
        result._replace(is_short=True)
        if is_rest and core.steps > 2 and not operand.is_short
        else None
    )


def on_one_step(
    equation: JaxprEqn, timed: Sequence[Timed], operands: Sequence[jax.Array], is_first: Any
) -> jax.Array:
    name, (array, *others) = equation.primitive.name, operands
    if name == "rev":
        return array
    if name == "slice":
        return without_first(array, is_first)
    if name == "concatenate" and not timed[0].is_short:
        return jnp.where(is_first, array, others[0])
    if name in ("concatenate", "pad"):
        return jnp.where(is_first, others[0], array)
    update = jnp.reshape(others[1], array.shape)
    return jnp.where(is_first, update if name == "scatter" else array + update, array)


def without_first(array: jax.Array, is_first: Any) -> jax.Array:
    """Keeps the work on a step that the user's arrays lack from reaching this array's gradient."""
    return jnp.where(is_first, jnp.zeros_like(array), array)


def padding(timed: Timed, core: Core) -> list[tuple[int, int, int]]:
    """How `lax.pad` would give an array like this the loop's first step."""
    ends = (0, 1, 0) if core.first_step(timed) else (1, 0, 0)
    return [ends if n == timed.axis else (0, 0, 0) for n in range(timed.atom.aval.ndim)]


def steps_taken(equation: JaxprEqn, time: int) -> range | None:
    """The steps that a slice takes, if it takes all of each other axis."""
    if equation.primitive.name != "slice" or jaxprs.unknown_parameter(equation):
        return None
    whole, part = (list(aval.shape) for aval in jaxprs.all_types(equation))
    start, limit = (equation.params[name][time] for name in ("start_indices", "limit_indices"))
    whole[time] = limit - start
    return range(start, limit) if part == whole else None


def _is_flip(equation: JaxprEqn, time: int) -> bool:
    is_rev = equation.primitive.name == "rev" and len(equation.params) == 1
    return is_rev and tuple(equation.params["dimensions"]) == (time,)


def _step_written(equation: JaxprEqn, time: int, makers: dict[int, JaxprEqn]) -> int | None:
    """The step that a scatter sets or adds to, if it writes the whole of one that is known."""
    parameters, (array, indices, update) = equation.params, jaxprs.operand_types(equation)
    # `x.at[n].apply(f)` is a plain scatter with a function.
    known = _SCATTER_PARAMETERS | (
        {"update_jaxpr"} if equation.primitive.name != "scatter" else set()
    )
    if any(value is not None for name, value in parameters.items() if name not in known):
        return None
    numbers, index = parameters["dimension_numbers"], filling(equation.invars[1], makers)
    is_one_step = (
        indices.shape == (1,)
        and tuple(numbers.scatter_dims_to_operand_dims) == (time,)
        and tuple(numbers.inserted_window_dims) in ((), (time,))
        and not numbers.operand_batching_dims
        and update.shape
        in [(*array.shape[:time], *n, *array.shape[time + 1 :]) for n in ((), (1,))]
    )
    return int(index.val) if is_one_step and index is not None and jaxprs.is_float(array) else None


def filling(atom: Any, makers: dict[int, JaxprEqn]) -> Literal | None:
    """The number that an array is a broadcast of, if that is known."""
    while (maker := makers.get(id(atom))) and maker.primitive.name in ("broadcast_in_dim", "pvary"):
        atom = maker.invars[0]
    return atom if isinstance(atom, Literal) and not np.shape(atom.val) else None
