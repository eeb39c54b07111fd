"""Gives each layer of a stack a carry of its own, where the states are `[layers, ...]` arrays."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal

from jax_cudnn._jax import jaxprs
from jax_cudnn._scan.ir.body import NotACell, Packing, Source

_MOST_LAYERS = 16


def unpack_carries(source: Source) -> Source:
    """Unpacks the carries that the body builds layer by layer. Raises `NotACell` if it has none."""
    body, carry_count = source.program, source.carry_count
    operands = body.in_avals, source.constant_count, carry_count
    constants, carries, inputs = jaxprs.split_operands(*operands)
    counts: list[int] = []

    def count_layers(*operands: Any) -> None:
        layers = _Layers()
        counts.extend(len(layers.of(carry)) for carry in layers.run(body, operands)[:carry_count])

    def step(constants: list[Any], parts: list[Any], inputs: list[Any]) -> list[Any]:
        layers, rest = _Layers(), iter(parts)
        old = packing.pack(parts)
        for whole, count in zip(old, counts, strict=True):
            own = [next(rest) for _ in range(count or 1)]
            layers.record(whole, own if count else [])
        results = layers.run(body, [*constants, *old, *inputs])
        pairs = zip(results, counts, strict=False)
        new = [part for carry, n in pairs for part in (layers.of(carry) if n else [carry])]
        return [*new, *results[carry_count:]]

    jax.eval_shape(count_layers, *body.in_avals)
    packing = Packing(tuple(counts))
    if not 1 < max(counts, default=0) <= _MOST_LAYERS:
        raise NotACell("no carry is a stack of layers")
    parts = jax.make_jaxpr(packing.unpack)(carries).out_avals
    return source._replace(program=jax.make_jaxpr(step)(constants, parts, inputs), packing=packing)


class _Layers:
    """Runs a program, and follows the arrays that are only put together from layers."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, list[Any]]] = {}  # with the array, which keeps its id
        self._indices: dict[int, int] = {}  # by their variables' ids

    def of(self, array: Any) -> list[Any]:
        return self._known.get(id(array), (array, []))[1]

    def record(self, array: Any, layers: list[Any]) -> None:
        self._known[id(array)] = array, layers

    def run(self, program: Any, operands: Sequence[Any]) -> list[Any]:
        return jaxprs.interpret(program, operands, self._apply, lambda value, _: value)

    def _apply(self, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        name, parameters = equation.primitive.name, equation.params
        layers = self.of(operands[0]) if operands else []
        takes_apart = parameters.get("dimensions") == (0,) or parameters.get("axis") == 0
        if layers and name in ("squeeze", "unstack") and takes_apart:
            return layers
        with jaxprs.as_written([equation]):
            results = jaxprs.evaluate(equation, *operands)
        if name == "broadcast_in_dim" and isinstance(index := equation.invars[0], Literal):
            self._indices[id(equation.outvars[0])] = index.val
        if results and (made := self._layers_made(equation, operands)):
            self.record(results[0], made)
        return results

    def _layers_made(self, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        parameters, shape = equation.params, jaxprs.result_types(equation)[0].shape
        others = tuple(range(1, len(shape)))
        match equation.primitive.name:
            case "stack" if parameters["axis"] == 0:
                return operands
            case "broadcast_in_dim" if shape == (1, *jnp.shape(operands[0])):
                return operands[:1] if tuple(parameters["broadcast_dimensions"]) == others else []
            case "concatenate" if parameters["dimension"] == 0 and all(map(self.of, operands)):
                return [layer for part in operands for layer in self.of(part)]
            case "slice" if shape == (1, *jnp.shape(operands[0])[1:]):
                return self.of(operands[0])[parameters["start_indices"][0] :][:1]
            case "scatter" if _sets_one_layer(equation):
                index = self._indices.get(id(equation.invars[1]))
                if index is not None and 0 <= index < shape[0] <= _MOST_LAYERS:
                    old = self.of(operands[0]) or jnp.unstack(operands[0])
                    return [*old[:index], operands[2], *old[index + 1 :]]
        return []


def _sets_one_layer(equation: JaxprEqn) -> bool:
    array, indices, update = jaxprs.operand_types(equation)
    numbers = jax.lax.ScatterDimensionNumbers(tuple(range(update.ndim)), (0,), (0,))
    is_one_layer = indices.shape == (1,) and update.shape == array.shape[1:]
    return is_one_layer and equation.params["dimension_numbers"] == numbers
