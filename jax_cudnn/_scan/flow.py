"""Follows a derivative through a body. A symbolic zero is not 0.0: it meets no slope and no NaN."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax

from jax_cudnn._jax import jaxprs
from jax_cudnn._recurrence.codegen.primitives import FLAT
from jax_cudnn._scan.ir import axes
from jax_cudnn._scan.ir.body import Body, Cycle, Node, Value
from jax_cudnn._scan.ir.region import Flow
from jax_cudnn._transforms.derivatives import hold_others, only

# These have finite slopes whatever their operands hold, so they turn a 0 into a 0.
_HARMLESS = axes.MOVEMENTS | {"add", "sub", "neg", "max", "min", "select_n", "convert_element_type"}


def with_tangents(body: Body, operands: Sequence[bool]) -> set[Value]:
    """The values that have a tangent, if these operands do."""
    seeds = itertools.compress((*body.constants, *body.old, *body.inputs), operands)
    return _closure(seeds, [*_edges(body.nodes), *zip(body.new, body.old, strict=True)])


def with_gradients(body: Body, results: Iterable[Value]) -> set[Value]:
    """The values that get a gradient, if these results do."""
    edges = [*_edges(body.nodes), *zip(body.new, body.old, strict=True)]
    return _closure(results, [(to, source) for source, to in reversed(edges)])


def flow_through(body: Body, cycle: Cycle, moving: set[Value], reached: set[Value]) -> Flow:
    calls = (node for node in cycle.nodes if jaxprs.has_own_rule(node.equation))
    rules = tuple((node, tuple(value in moving for value in node.invars)) for node in calls)
    # A kernel hands real zeros to all that it has no gradient for.
    sinks = {*cycle.new, *cycle.outputs}
    zeroed = (with_gradients(body, sinks) & moving) - reached if sinks & reached else set()
    may_give_nan = any(value.node and not _is_harmless(value.node) for value in zeroed)
    return Flow(rules, frozenset(sinks - reached if may_give_nan else ()))


def has_plain_slopes(cycle: Cycle, moving: set[Value]) -> bool:
    """Whether it has no custom rule, and no slope that could turn a tangent of 0.0 into NaN."""

    def is_plain(node: Node) -> bool:
        if node.name == "mul":
            return all(v in moving or v.constant is not None for v, _ in _edges([node]))
        return node.name in _HARMLESS | FLAT | {"dot_general", "tanh", "logistic"}

    return all(map(is_plain, cycle.nodes))


def _is_harmless(node: Node) -> bool:
    is_scaling = node.name == "mul" and any(value.constant is not None for value in node.invars)
    return is_scaling or node.name in _HARMLESS


def _edges(nodes: Iterable[Node]) -> Iterator[tuple[Value, Value]]:
    """Yields an edge from each operand to each result that has a slope in it."""
    for node in nodes:
        if node.name not in FLAT:
            operands, results = _floats(node.invars), _floats(node.outvars)
            edges = itertools.product(operands, results)
            is_tangled = len(results) > 1 and node.name not in axes.MOVEMENTS
            yield from itertools.compress(edges, _slopes(node)) if is_tangled else edges


@functools.lru_cache(maxsize=256)
def _slopes(node: Node) -> Iterable[bool]:
    """For each float operand, whether each float result has a slope in it, as JAX finds."""
    moves = tuple(jaxprs.is_float(value.aval) for value in node.invars)

    def push_forward(tangents: Any, operands: Any) -> Any:
        function = hold_others(functools.partial(jaxprs.evaluate, node.equation), moves, operands)
        found = jax.jvp(function, only(moves, operands), tangents)[1]
        return only(tuple(jaxprs.is_float(value.aval) for value in node.outvars), found)

    types = [value.aval for value in node.invars]
    try:
        jaxpr = jax.make_jaxpr(push_forward)(only(moves, types), types).jaxpr
    except Exception:  # It has no derivative, which JAX reports if it needs one.
        return itertools.repeat(True)
    needs = [jaxprs.operands_for(jaxpr, n) for n in range(len(jaxpr.outvars))]
    return [flags[n] for n in range(sum(moves)) for flags in needs]


def _floats(values: Iterable[Value]) -> list[Value]:
    return [value for value in values if jaxprs.is_float(value.aval)]


def _closure(seeds: Iterable[Value], edges: Sequence[tuple[Value, Value]]) -> set[Value]:
    found, count = set(seeds), -1
    while count != len(found):
        count = len(found)
        for source, to in edges:
            if source in found:
                found.add(to)
    return found
