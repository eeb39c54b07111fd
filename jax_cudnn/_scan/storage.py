"""Guesses where time lies in the memory of a scan's inputs and outputs.

A scan takes time first, so batch-first code transposes around it. If the hoisted work and the
kernels keep the caller's order, those transposes move no data. A wrong guess costs only a copy.
"""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jax_cudnn._jax import jaxprs
from jax_cudnn._jax.forwarding import maker_of
from jax_cudnn._select.costs import bytes_of
from jax_cudnn._shapes import Size, move_in_place
from jax_cudnn._transforms.kernel import Arrays, Function

# The sizes of a step's first axes, which lie before time, as do those of any `vmap` around the
# scan. With None, time lies before everything.
OuterShape = tuple[Size, ...] | None

_LOOKED_THROUGH = {"transpose", "convert_element_type", "copy", "stop_gradient"}


def outer_shape_in(equations: Sequence[JaxprEqn], scan: JaxprEqn) -> OuterShape:
    """Guesses from the equations that make a scan's inputs and read its outputs."""
    makers = {id(v): equation for equation in equations for v in equation.outvars}
    readers = {id(v): equation for equation in equations for v in equation.invars}
    parts = jaxprs.scan_of(scan)
    inputs = (
        (v.aval, _transposes_before(v, lambda v: makers.get(id(v))))
        for v in parts.split_operands(scan.invars)[2]
    )
    outputs = ((v.aval, _transposes_after(v, readers)) for v in scan.outvars[parts.carry_count :])
    return _commonest([*inputs, *outputs])


def outer_shape_of(inputs: Arrays) -> OuterShape:
    """Guesses from a scan's inputs alone, while they are being traced."""
    return _commonest([(jax.typeof(x), _transposes_before(x, maker_of)) for x in inputs])


def over_time(function: Function, dims: Sequence[int | None], axis: int) -> Function:
    """`jax.vmap` along the first axis, of arrays in whose memory that lies at `axis`."""
    mapped = jax.vmap(function, tuple(None if dim is None else axis for dim in dims), axis)

    def in_order(*operands: jax.Array) -> Arrays:
        pairs = zip(operands, dims, strict=True)
        results = mapped(*(a if dim is None else move_in_place(a, 0, axis) for a, dim in pairs))
        return [move_in_place(result, axis, 0) for result in results]

    return in_order if axis else mapped


def _transposes_before(value: Any, maker: Callable[[Any], Any]) -> Iterator[Sequence[int]]:
    """Yields for each transpose, nearest first, where it found each of its result's axes."""
    while (equation := maker(value)) and equation.primitive.name in _LOOKED_THROUGH:
        if equation.primitive.name == "transpose":
            yield equation.params["permutation"]
        value = equation.invars[0]


def _transposes_after(value: Any, readers: dict[int, JaxprEqn]) -> Iterator[Sequence[int]]:
    """Yields for each transpose, nearest first, where it puts each of its operand's axes."""
    while (equation := readers.get(id(value))) and equation.primitive.name in _LOOKED_THROUGH:
        if equation.primitive.name == "transpose":
            yield np.argsort(equation.params["permutation"]).tolist()
        value = equation.outvars[0]


def _commonest(arrays: Sequence[tuple[Any, Iterator[Sequence[int]]]]) -> OuterShape:
    """The order that the most bytes have."""
    votes = collections.Counter[OuterShape]({None: 0})
    for aval, transposes in arrays:
        places, outer = list(range(aval.ndim)), None
        for moves in transposes:
            time, *others = places = [moves[n] for n in places]
            # Between two layers, time is moved away and back. Both should then keep it away.
            if time:
                outer = aval.shape[1 : 1 + time] if others == sorted(others) else None
        votes[outer] += bytes_of(aval)
    return votes.most_common(1)[0][0]
