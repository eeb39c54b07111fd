"""Finds the cells whose float32 matmuls may do with TF32's digits and a shared scale."""

import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jax_cudnn._jax import jaxprs
from jax_cudnn._recurrence.cell import Cell, Kind, Point


def may_be_quick(cell: Cell) -> bool:
    """Whether scaled float16 is proved as harmless as TF32, as in an LSTM or a GRU.

    It flushes what lies far below its neighbours. That leaves a tiny absolute error if the operands
    are bounded, which nothing may then magnify before a function squashes it.
    """
    layout = cell.layouts()[0]
    unknown = _Value(_UNBOUNDED)
    sums = [unknown] * len(layout.sums)
    old = [_Value({None: (0, 0), n: (1, 1)}, _Error.SQUASHED) for n in layout.old]
    # A value that all units share, such as a mask, can't set them apart.
    scalars = [_Value({None: (0, 1)})] * cell.scalar_count
    tree = jax.tree.structure(cell.layouts()[1])
    for _ in range(len(cell.stages) + 1):  # Each round settles another stage's sums.
        point = Point(sums, old, scalars, [unknown] * cell.constant_count)
        values = jaxprs.interpret(cell.program, [v for field in point for v in field], _apply, _of)
        operands, state, outputs = jax.tree.unflatten(tree, values)
        for stage, given in zip(cell.stages, operands, strict=True):
            error = _error_after(stage.kind, max(value.error for value in given))
            for n in stage.sums:
                sums[n] = _Value(_UNBOUNDED, max(sums[n].error, error))
    bounded: set[int | None] = {None}
    for _ in state:
        bounded |= {n for n, value in enumerate(state) if _stays_bounded(value, bounded, n)}
    multiplied = [
        given[0]
        for stage, given in zip(cell.stages, operands, strict=True)
        if stage.kind == Kind.MATMUL
    ]
    return all(_stays_bounded(value, bounded) for value in multiplied) and all(
        value.error <= _Error.SQUASHED for value in (*multiplied, *state, *outputs)
    )


class _Error(enum.IntEnum):
    """What has become of the matmuls' errors in a value."""

    NONE = enum.auto()
    SQUASHED = enum.auto()
    POOLED = enum.auto()  # over the units, as in a norm's statistics
    ABSOLUTE = enum.auto()
    MAGNIFIED = enum.auto()


_OF_EACH_UNIT = _Error.SQUASHED, _Error.ABSOLUTE

Interval = tuple[float, float]
Bounds = dict[int | None, Interval]  # on each old state's coefficient, and under None on the rest


class _Value(NamedTuple):
    bounds: Bounds
    error: _Error = _Error.NONE


_UNBOUNDED: Bounds = {None: (-math.inf, math.inf)}
_RANGES = dict.fromkeys(("tanh", "erf", "sin", "cos"), (-1.0, 1.0)) | {"logistic": (0.0, 1.0)}
_COPIES = {"convert_element_type", "stop_gradient", "broadcast_in_dim", "copy"}
# These pass an absolute error on in proportion.
_STEADY = _COPIES | {"add", "sub", "neg", "mul", "square", "abs", "max", "min", "clamp", "select_n"}


def _error_after(kind: Kind, error: _Error) -> _Error:
    if kind == Kind.MATMUL:
        return _Error.ABSOLUTE
    return _Error.POOLED if error in _OF_EACH_UNIT and kind != Kind.KEEP else error


def _stays_bounded(value: _Value, bounded: set[int | None], state: int | None = None) -> bool:
    """A state may also keep up to all of its old value, as an LSTM's memory does."""
    return all(
        _is_moderate(low, high) if key in bounded else key == state and -1 <= low <= high <= 1
        for key, (low, high) in value.bounds.items()
    )


def _is_moderate(low: float, high: float) -> bool:
    """Whether values up to these bounds neither flush, nor make their neighbours flush."""
    return low == high == 0 or 2**-10 <= max(-low, high) <= 2**6


def _of(constant: Any, _: Any) -> _Value:
    return _Value({None: (float(constant),) * 2} if math.isfinite(constant) else _UNBOUNDED)


def _apply(equation: JaxprEqn, operands: list[_Value]) -> Sequence[_Value]:
    if called := jaxprs.called_program(equation):
        return jaxprs.interpret(called, operands, _apply, _of)
    name, (result,) = equation.primitive.name, jaxprs.result_types(equation)
    bounds = _bounds(name, [value.bounds for value in operands])
    error = max(value.error for value in operands)
    if name == "integer_pow" and equation.params["y"] > 0:
        name = "square"
    is_steady = name in _STEADY or (name == "div" and operands[1].error not in _OF_EACH_UNIT)
    if name in _RANGES and error not in (_Error.NONE, _Error.MAGNIFIED):
        error = _Error.SQUASHED
    elif not is_steady and any(value.error in _OF_EACH_UNIT for value in operands):
        error = _Error.MAGNIFIED
    return [_Value({None: (0, 1)} if result.dtype == np.bool_ else bounds, error)]


def _bounds(name: str, operands: list[Bounds]) -> Bounds:
    is_plain = all(len(bounds) == 1 for bounds in operands)
    match name, operands:
        case _ if name in _RANGES:
            return {None: _RANGES[name]}
        case _, [a] if name in _COPIES:
            return a
        case "add", [a, b]:
            return _combined(a, b, lambda p, q: (p[0] + q[0], p[1] + q[1]))
        case "sub", [a, b]:
            return _combined(a, b, lambda p, q: (p[0] - q[1], p[1] - q[0]))
        case "neg", [a]:
            return _scaled(a, (-1, -1))
        case "mul", [a, b] if min(len(a), len(b)) == 1:
            return _scaled(a, b[None]) if len(b) == 1 else _scaled(b, a[None])
        case "div", [a, b] if len(b) == 1 and b[None][0] > 0:
            return _scaled(a, (1 / b[None][1], 1 / b[None][0]))
        case "max" | "min", [a, b] if is_plain:
            choose = max if name == "max" else min
            return _combined(a, b, lambda p, q: (choose(p[0], q[0]), choose(p[1], q[1])))
        case "clamp", [low, a, high]:
            return _bounds("min", [_bounds("max", [a, low]), high])
        case ("max" | "min", [a, b]) | ("select_n", [_, a, b]):
            return _combined(a, b, lambda p, q: (min(p[0], q[0]), max(p[1], q[1])))
    return _UNBOUNDED


def _combined(a: Bounds, b: Bounds, function: Any) -> Bounds:
    return {key: function(a.get(key, (0, 0)), b.get(key, (0, 0))) for key in a | b}


def _scaled(bounds: Bounds, factor: Interval) -> Bounds:
    def product(interval: Interval) -> Interval:
        ends = [p * q if p and q else 0 for p in interval for q in factor]
        return min(ends), max(ends)

    return {key: product(interval) for key, interval in bounds.items()}
