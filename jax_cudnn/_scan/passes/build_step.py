"""Takes in the broadcasts that feed the state, and traces one unit's step."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn._errors import UnsupportedError
from jax_cudnn._jax import jaxprs
from jax_cudnn._scan.ir.body import Node, NotACell, Value
from jax_cudnn._scan.ir.signature import Kind, signature_of
from jax_cudnn._scan.ir.tiled import Aligned, Labels, Operand, TiledRecurrence
from jax_cudnn._tiled import emit, operations, tiling
from jax_cudnn._tiled.problem import MOST_ROW_SIZE, MOST_VALUES
from jax_cudnn._tiled.step import Step, trace_unit
from jax_cudnn._transforms.derivatives import only


def build_step(aligned: Aligned) -> TiledRecurrence:
    graph, cycle = _Graph(aligned), aligned.cycle
    states = [Operand(value, aligned.labels[value]) for value in cycle.old]
    new = [Operand(value, state.labels) for value, state in zip(cycle.new, states, strict=True)]
    outputs = [Operand(value, aligned.labels[value]) for value in cycle.outputs]
    for result in (*new, *outputs):
        graph.visit(result)
    owners, is_own = _owners(graph, states, new, outputs)
    states, new = only(is_own, states), only(is_own, new)
    constants = [operand for operand in graph.externals if not operand.value.per_step]
    inputs = [operand for operand in graph.externals if operand.value.per_step]
    operands, row = [*constants, *states, *inputs], _row_of(aligned, inputs)
    if len(operands) + len(outputs) > MOST_VALUES:
        raise NotACell(f"a step has more than {MOST_VALUES} operands and outputs")

    def type_of(operand: Operand, is_stream: bool = False) -> jax.ShapeDtypeStruct:
        dtype = operations.working_dtype(operand.value.aval)
        shape = (aligned.sizes[row],) if row is not None and row in operand.labels else ()
        # A tile can't be copied in single bytes.
        return jax.ShapeDtypeStruct(shape, np.float32 if is_stream and dtype == np.bool_ else dtype)

    def step(*given: jax.Array) -> list[jax.Array]:
        values = {x: a.astype(type_of(x).dtype) for x, a in zip(operands, given, strict=True)}
        for result, (node, sources) in graph.made.items():
            arrays = [values[x] if x in values else _literal(x.value) for x in sources]
            values[result] = _apply(node, arrays, 1 if row is None else aligned.sizes[row])
        types = *map(type_of, new), *(type_of(output, True) for output in outputs)
        results = (values[x] if x in values else _literal(x.value) for x in (*new, *outputs))
        return [
            jnp.broadcast_to(a, t.shape).astype(t.dtype)
            for a, t in zip(results, types, strict=True)
        ]

    try:
        program = trace_unit(step, *(type_of(x, x in inputs) for x in operands))
        found = _checked(Step(program, len(constants), len(states)))
    except UnsupportedError as error:
        raise NotACell(f"the recurrence holds {error}") from None
    return TiledRecurrence(aligned, row, constants, inputs, found, owners)


class _Graph:
    """The kernel's values, each after its operands. A value may be read along different axes."""

    def __init__(self, aligned: Aligned) -> None:
        self._aligned = aligned
        self.externals: list[Operand] = []
        self.made: dict[Operand, tuple[Node, list[Operand]]] = {}

    def visit(self, result: Operand) -> None:
        value, node = result.value, result.value.node
        if result in self.made or result in self.externals or value in self._aligned.cycle.old:
            return
        labels = node and (self._aligned.operand_labels.get(node) or self._as_producer(result))
        if node and labels:
            sources = list(map(Operand, node.invars, labels))
            for source in sources:
                self.visit(source)
            self.made[result] = node, sources
        elif not _is_literal(value):
            self.externals.append(result)

    def _as_producer(self, result: Operand) -> Sequence[Labels] | None:
        """Its operands' labels, if it is better found in the kernel than read.

        Each thread would repeat a function of a smaller array, so only a cheap one is taken.
        """
        node: Any = result.value.node
        with contextlib.suppress(UnsupportedError):
            signature = signature_of(node.equation)
            is_cheap = signature.kind == Kind.SUM or node.name in operations.CHEAP
            is_large = result.value.aval.size == math.prod(self._aligned.sizes)
            gains = result.value.per_step and (is_cheap or is_large) and not signature.summed
            if gains or signature.kind == Kind.MOVE:
                labels: dict[Any, int | None] = dict(enumerate(result.labels))
                return [tuple(map(labels.get, indices)) for indices in signature.operands]
        return None


def _owners(
    graph: _Graph, old: Sequence[Operand], new: Sequence[Operand], outputs: Sequence[Operand]
) -> tuple[list[int], tuple[bool, ...]]:
    """Numbers each carry's state, and says if it is its own. An unread copy shares another's."""

    def origin(value: Operand) -> Operand:
        node, sources = graph.made.get(value, (None, []))
        is_copy = node and signature_of(node.equation).kind == Kind.MOVE
        return origin(sources[0]) if is_copy else value

    read = {*new, *outputs, *(x for _, sources in graph.made.values() for x in sources)}
    keys = [(origin(value), {*value.labels, None}) for value in new]
    firsts = [n if old[n] in read else keys.index(key) for n, key in enumerate(keys)]
    is_own = tuple(first == n for n, first in enumerate(firsts))
    return [sum(is_own[:first]) for first in firsts], is_own


def _row_of(aligned: Aligned, inputs: Sequence[Operand]) -> int | None:
    """With no sum, an axis that the largest input lacks is still best kept within a unit."""
    if aligned.row is not None or not inputs:
        return aligned.row
    largest = max(inputs, key=lambda x: (x.value.aval.size, max(n or 0 for n in (0, *x.labels))))
    lacking = [n for n, size in enumerate(aligned.sizes) if n not in largest.labels]
    fitting = [n for n in lacking if aligned.sizes[n] <= MOST_ROW_SIZE]
    return fitting[-1] if fitting else None


def _is_literal(value: Value) -> bool:
    is_known = value.constant is not None and not isinstance(value.constant, jax.core.Tracer)
    return is_known and value.aval.shape == ()


def _literal(value: Value) -> Any:
    return np.asarray(value.constant).astype(operations.working_dtype(value.aval))[()]


def _apply(node: Node, operands: Sequence[jax.Array], row_size: int) -> jax.Array:
    signature = signature_of(node.equation)
    if signature.kind == Kind.MOVE:
        return operands[0]
    if signature.kind == Kind.POINTWISE:
        return operations.apply(operations.function_of(node.equation), *operands)
    dtype = operations.working_dtype(node.outvars[0].aval)
    multiply = functools.partial(operations.apply, jax.lax.mul)
    product = functools.reduce(multiply, (jnp.asarray(factor, dtype) for factor in operands))
    return jnp.broadcast_to(product, (row_size,)).sum() if signature.summed else product


def _checked(step: Step) -> Step:
    """Writes both passes now, while the loop can still be declined with a reason."""
    if not tiling.fits(step):
        raise UnsupportedError("more rows than a thread has registers for")
    moving = step.with_tangents(tuple(map(jaxprs.is_float, step.program.in_avals)))
    is_used = *step.split(moving.operands)[1], *moving.outputs
    emit.forward_function(step)
    emit.backward_functions(step, step.with_gradients(moving, is_used))
    return step
