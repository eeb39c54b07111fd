"""Respells work near a loop that would otherwise need an array of all steps' states.

`loops` holds the ids of all loops' equations. Those stay as they are, since each is read later.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Var

from jax_cudnn._jax import jaxprs
from jax_cudnn._scan.restating import splices
from jax_cudnn._scan.restating.core import Core, Timed
from jax_cudnn._scan.restating.surroundings import Moved, is_fixed

# Each of these is linear in any one of its operands.
_LINEAR = {"mul", "dot_general", "reduce_sum", "real", "convert_element_type"}
_LINEAR |= {"transpose", "broadcast_in_dim", "reshape", "squeeze", "rev", "slice"}


def with_steps_built_alone(
    equations: Sequence[JaxprEqn], core: Core, loops: set[int], before: Sequence[Moved]
) -> list[JaxprEqn]:
    """Builds a slice such as `decays[:, 0]` from that step of the smaller arrays."""
    large = (m for m in before if m.result.axis is not None and core.is_large(m.result.atom))
    makers = {id(moved.result.atom): moved for moved in large}
    found: list[JaxprEqn] = []
    made: dict[Any, Any] = {}

    def step_of(timed: Timed, index: int, model: JaxprEqn, result: Any = None) -> Any:
        atom, axis, key = timed.atom, timed.axis, (timed.key, index)
        if axis is None or (result is None and key in made):
            return made.get(key, atom)
        moved = makers.get(id(atom))
        name = moved.equation.primitive.name if moved and moved.result.axis == axis else None
        if moved and name == "rev":
            return step_of(moved.operands[0], atom.aval.shape[axis] - 1 - index, model, result)
        made[key] = result = result or Var(atom.aval.update(shape=timed.step_shape))
        if moved and name not in (None, *splices.NAMES):
            operands = [step_of(operand, index, model) for operand in moved.operands]
            found.append(moved.thin.replace(invars=operands, outvars=[result]))
            return result
        starts = tuple(index * (n == axis) for n in range(atom.aval.ndim))
        limits = tuple(map(sum, zip(starts, timed.step_shape, strict=True)))
        bounds = {"start_indices": starts, "limit_indices": limits, "strides": None}
        found.append(model.replace(invars=[atom], outvars=[result], params=model.params | bounds))
        return result

    for equation in equations:
        is_free = equation.invars and id(equation) not in loops and not is_fixed(equation)
        moved = makers.get(id(equation.invars[0])) if is_free else None
        steps = moved and splices.steps_taken(equation, moved.result.axis)
        if moved and steps and len(steps) == 1:
            step_of(moved.result, steps[0], equation, equation.outvars[0])
        else:
            found.append(equation)
    return found


def with_loops_read_apart(
    equations: Sequence[JaxprEqn], results: Sequence[Any], core: Core, loops: set[int]
) -> list[JaxprEqn]:
    """Turns `read(states + others)` into `read(states) + read(others)`, if a loop makes both."""
    own = _states_from(equations, core, set(map(id, core.equations)))
    others = _states_from(equations, core, loops)
    found = list(equations)
    for equation in reversed(equations):
        if equation.primitive.name != "add" or is_fixed(equation):
            continue
        rest = [id(atom) for atom in equation.invars if id(atom) not in own]
        is_alike = len(set(jaxprs.all_types(equation))) == 1
        if len(rest) == 1 and rest[0] in others and is_alike:
            readout = _readout(found, results, core, equation.outvars[0])
            if readout and loops.isdisjoint(map(id, (equation, *readout))):
                found = _distributed(found, equation, readout)
    return found


def _states_from(equations: Sequence[JaxprEqn], core: Core, sources: set[int]) -> set[int]:
    """The large arrays that come from these equations by way of large ones only."""
    found = set[int]()
    for equation in equations:
        if id(equation) in sources or not found.isdisjoint(map(id, equation.invars)):
            found.update(id(v) for v in equation.outvars if core.is_large(v))
    return found


def _readout(
    equations: Sequence[JaxprEqn], results: Sequence[Any], core: Core, states: Any
) -> list[JaxprEqn] | None:
    """The linear equations that alone lead from the states to a smaller array."""
    # In another type, a part could overflow where the whole doesn't, or the other way round.
    if states.aval.dtype.name not in ("float32", "complex64", "bfloat16"):
        return None
    dtypes = {np.dtype(np.float32), np.dtype(np.complex64), states.aval.dtype}
    found = []
    while core.is_large(states):
        readers = [e for e in equations for atom in e.invars if atom is states]
        if len(readers) != 1 or any(atom is states for atom in results):
            return None
        (equation,) = readers
        if equation.primitive.name not in _LINEAR or is_fixed(equation):
            return None
        if (
            jaxprs.unknown_parameter(equation)
            or jaxprs.result_types(equation)[0].dtype not in dtypes
        ):
            return None
        found.append(equation)
        (states,) = equation.outvars
    return found


def _distributed(
    equations: Sequence[JaxprEqn], addition: JaxprEqn, readout: Sequence[JaxprEqn]
) -> list[JaxprEqn]:
    parts, terms = [], []
    for term in addition.invars:
        (whole,) = addition.outvars
        for equation in readout:
            operands = [term if atom is whole else atom for atom in equation.invars]
            (whole,) = equation.outvars
            term = Var(whole.aval)
            parts.append(equation.replace(invars=operands, outvars=[term]))
        terms.append(term)
    parts.append(addition.replace(invars=terms, outvars=readout[-1].outvars))
    replaced = {id(e): parts if e is readout[-1] else [] for e in (addition, *readout)}
    return [part for equation in equations for part in replaced.get(id(equation), [equation])]
