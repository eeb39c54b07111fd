"""Restates a scan's step with no inner program, and with as few kinds of primitive as it can."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jax_cudnn._generic import labels
from jax_cudnn._jax import jaxprs
from jax_cudnn._jax.indices import Makers, columns_of, counting_axis
from jax_cudnn._recurrence.codegen.primitives import IDENTITIES

_MOST_UNROLLED = 2000  # equations of an inner scan
_RUNNING = {"cumsum": lax.add, "cumprod": lax.mul, "cummax": lax.max, "cummin": lax.min}
_RESTATED = {"squeeze", "stack", "unstack", "split", "tile", "stop_gradient", "reduce_precision"}
_RESTATED |= {"polynomial", "fmuladd", "lt_to", "le_to", "eq_to"}
NAMES = {*_RESTATED, *IDENTITIES, *_RUNNING, "custom_linear_solve", "empty2", "platform_index"}


def flatten(program: Any) -> Any:
    """The same values, from a closed jaxpr. Derivative rules are dropped, and all branches run."""
    types = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in program.in_avals]
    flat = jax.make_jaxpr(functools.partial(_run, program))(*types)
    makers = {id(v): equation for equation in flat.eqns for v in equation.outvars}
    if any(_own_row(makers, equation) for equation in flat.eqns):
        first, apply = flat, functools.partial(_with_batched_picks, makers)
        flat = jax.make_jaxpr(lambda *a: jaxprs.interpret(first, a, apply, _constant))(*types)
    return jaxprs.with_jaxpr(flat, jaxprs.pruned)


def _own_row(makers: Makers, equation: JaxprEqn) -> tuple[int, int] | None:
    """The column of a gather's or a scatter's indices that is `arange`, and the axis of that."""
    if equation.primitive.name not in ("gather", *labels.SCATTERS):
        return None
    (operand, indices, *_), windows = jaxprs.operand_types(equation), labels.windows_of(equation)
    for n, column in enumerate(columns_of(makers, equation.invars[1])):
        axis, rows = counting_axis(makers, column), windows.indexed[n]
        is_free = axis not in (None, indices.ndim - 1, *windows.batched.values())
        is_whole = is_free and operand.shape[rows] == indices.shape[axis]
        if is_whole and rows not in windows.offsets and axis is not None:
            return n, axis
    return None


def _with_batched_picks(makers: Makers, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
    """An `arange` among the indices would hide that each sequence keeps to its own row."""
    changes = {}
    if own := _own_row(makers, equation):
        (column, axis), numbers = own, equation.params["dimension_numbers"]
        inner, dropped, indexed, batched, of_indices = numbers
        rows, others = indexed[column], (*indexed[:column], *indexed[column + 1 :])
        pairs = zip(*sorted(zip((*batched, rows), (*of_indices, axis), strict=True)), strict=True)
        kept = tuple(n for n in dropped if n != rows)
        changes["dimension_numbers"] = type(numbers)(inner, kept, others, *pairs)
        parts = operands[1][..., :column], operands[1][..., column + 1 :]
        operands[1] = lax.concatenate(list(filter(jnp.size, parts)), operands[1].ndim - 1)
    with jaxprs.as_written([equation]):
        return bind(equation, operands, **changes)


def _run(program: Any, *operands: jax.Array) -> list[jax.Array]:
    return jaxprs.interpret(program, operands, _apply, _constant)


def _constant(value: Any, aval: Any) -> Any:
    return value if hasattr(value, "dtype") else np.asarray(value, aval.dtype)


def _apply(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    with jaxprs.as_written([equation]):
        restated = None if jaxprs.unknown_parameter(equation) else _restated(equation, operands)
        if restated is not None:
            return restated
        return bind(equation, operands)


def bind(equation: JaxprEqn, operands: Sequence[Any], **changes: Any) -> list[Any]:
    """Applies an equation's primitive outside the mesh that it may have been traced on."""
    unplaced = {key: None for key in ("sharding", "out_sharding") if key in equation.params}
    parameters = equation.primitive.get_bind_params(equation.params | unplaced | changes)
    with jax.threefry_partitionable(jaxprs.has_partitionable_keys(equation)):
        results = equation.primitive.bind(*operands, **parameters)
    return list(results) if equation.primitive.multiple_results else [results]


def _restated(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any] | None:
    name, parameters = jaxprs.name_of(equation), equation.params
    result, axis = jaxprs.result_type(equation), parameters.get("axis", 0)
    if called := jaxprs.called_program(equation):
        return _run(called, *operands)
    if expand := jaxprs.expansion_of(equation):
        return _run(jax.make_jaxpr(expand)(*operands), *operands)
    if name in IDENTITIES or name == "stop_gradient":
        return operands
    if name in _RUNNING:
        return [_running(_RUNNING[name], operands[0], axis, parameters["reverse"])]
    match name:
        case "cond" if branch := jaxprs.branch_for_gpus(equation):
            return _run(branch, *operands[1:])
        case "cond" if not parameters.get("branches_platforms"):
            cases = (_run(branch, *operands[1:]) for branch in parameters["branches"])
            return [lax.select_n(operands[0], *own) for own in zip(*cases, strict=True)]
        case "scan":
            return _unrolled(jaxprs.scan_of(equation), operands)
        case "custom_linear_solve":
            counts = parameters["const_lengths"]
            own = operands[counts.matvec + counts.vecmat :][: counts.solve]
            return _run(parameters["jaxprs"].solve, *own, *operands[sum(counts) :])
        case "reduce_precision":
            has, asked = jnp.finfo(result.dtype), parameters
            loses = asked["exponent_bits"] < has.nexp or asked["mantissa_bits"] < has.nmant
            return None if loses else operands
        case "pad" if not jnp.size(operands[0]):
            return [lax.broadcast(operands[1], result.shape)]
        case "polynomial" | "fmuladd":
            x, *factors = operands if name == "polynomial" else (operands[0], *operands[:0:-1])
            return [
                jnp.broadcast_to(
                    functools.reduce(lambda a, b: a * x + b, factors[::-1]), result.shape
                )
            ]
        case "lt_to" | "le_to" | "eq_to":
            return [getattr(lax, name[:2])(*map(_in_total_order, operands))]
        case "empty2":
            return [jnp.zeros(result.shape, result.dtype)]
        case "squeeze":
            return [lax.reshape(operands[0], result.shape)]
        case "reshape" if parameters["dimensions"]:
            return [lax.reshape(lax.transpose(operands[0], parameters["dimensions"]), result.shape)]
        case "tile":
            pairs = list(zip(parameters["reps"], jnp.shape(operands[0]), strict=True))
            shape, axes = list(itertools.chain(*pairs)), range(1, 2 * len(pairs), 2)
            return [lax.reshape(lax.broadcast_in_dim(operands[0], shape, axes), result.shape)]
        case "stack":
            return [lax.concatenate([lax.expand_dims(a, [axis]) for a in operands], axis)]
        case "unstack":
            return [_item(operands[0], n, axis) for n in range(len(equation.outvars))]
        case "split":
            ends = itertools.pairwise(itertools.accumulate(parameters["sizes"], initial=0))
            return [lax.slice_in_dim(operands[0], *pair, axis=axis) for pair in ends]
        case "concatenate" if not all(map(jnp.size, operands)) and result.size:
            return [lax.concatenate(list(filter(jnp.size, operands)), parameters["dimension"])]
    return None


def _in_total_order(x: jax.Array) -> jax.Array:
    """Integers that compare as these values do when they are sorted."""
    if not jaxprs.is_float(aval := jax.typeof(x)):
        return x
    wide = x if aval.dtype.itemsize > 2 else lax.convert_element_type(x, np.float32)
    bits = lax.bitcast_convert_type(wide, f"int{8 * wide.dtype.itemsize}")
    return lax.select(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _item(array: jax.Array, n: int, axis: int = 0) -> jax.Array:
    shape = array.shape[:axis] + array.shape[axis + 1 :]
    return lax.reshape(lax.slice_in_dim(array, n, n + 1, axis=axis), shape)


def _running(combine: Callable[..., Any], x: jax.Array, axis: int, reverse: bool) -> jax.Array:
    x, size = lax.rev(x, [axis]) if reverse else x, x.shape[axis]
    for shift in (2**n for n in range((size - 1).bit_length())):
        ends = (0, shift), (0, size - shift), (shift, size)
        first, earlier, later = (lax.slice_in_dim(x, a, b, axis=axis) for a, b in ends)
        x = lax.concatenate([first, combine(earlier, later)], axis)
    return lax.rev(x, [axis]) if reverse else x


def _unrolled(scan: jaxprs.Scan, operands: list[Any]) -> Sequence[Any] | None:
    if (
        not 0
        < scan.length * sum(1 for _ in jaxprs.all_equations(scan.body.jaxpr))
        <= _MOST_UNROLLED
    ):
        return None
    (constants, carries, inputs), rows = scan.split_operands(operands), {}
    for n in range(scan.length)[:: -1 if scan.reverse else 1]:
        results = _run(scan.body, *constants, *carries, *(_item(x, n) for x in inputs))
        carries, rows[n] = results[: len(carries)], results[len(carries) :]
    columns = zip(*(rows[n] for n in range(scan.length)), strict=True)
    return [
        *carries,
        *(lax.concatenate([lax.expand_dims(y, [0]) for y in ys], 0) for ys in columns),
    ]
