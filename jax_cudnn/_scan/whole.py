"""Runs a whole step's loop, on the generic kernels or on XLA, with the weights' gradients after it.

A zero is added to each product with constant weights, so that the loop's gradient for that zero is
the product's. One product of all steps' operands with those then gives the weights' gradient.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from jax_cudnn._arguments import accumulator_dtype
from jax_cudnn._generic.derivative import Differentiable
from jax_cudnn._generic.launch import Step
from jax_cudnn._jax import jaxprs
from jax_cudnn._notes import Note
from jax_cudnn._scan import flow
from jax_cudnn._scan.ir.body import Node, Value
from jax_cudnn._scan.ir.whole import Deferrable, WholeStep
from jax_cudnn._select.decision import Decision
from jax_cudnn._transforms import derivatives
from jax_cudnn._transforms.derivatives import only, spread
from jax_cudnn._transforms.kernel import Arrays, Function

Flags = tuple[bool, ...]
# It keeps `accelerate` out of a loop that it has made.
_OURS = Note("whole_step", lambda _: Decision("xla"))


class Run(NamedTuple):
    steps: int
    reverse: bool
    is_named: bool
    unroll: int  # of a rescheduled loop; 0 for the kernels
    wrap: Callable[[Function], Function]  # rewrites the convolutions that a function holds


@jax.custom_jvp
def _tapped(product: jax.Array, zero: jax.Array) -> jax.Array:
    return product


_tapped.defjvp(lambda primals, tangents: (primals[0], tangents[0] + tangents[1]))


@dataclasses.dataclass(frozen=True, eq=False)
class WholeRecurrence:
    whole: WholeStep
    _derivatives: dict[frozenset[Value], Differentiable] = dataclasses.field(
        default_factory=dict, init=False
    )

    @functools.cached_property
    def step(self) -> Step:
        return self._trace(())

    def run(
        self,
        moving: frozenset[Value] | None,
        run: Run,
        initial: Arrays,
        at_hand: Callable[[Value], jax.Array],
    ) -> Arrays:
        """Gives the final carries and then the outputs. `moving` has the values with tangents."""
        whole, cycle = self.whole, self.whole.cycle
        operands = [*map(at_hand, whole.constants), *initial, *map(at_hand, whole.inputs)]
        with jax.named_scope(_OURS):
            if moving is None:
                return (
                    _on_xla(self.step, run, operands)
                    if run.unroll
                    else self.step.run(operands, *run[:3])
                )
            results = self._train(moving, run, operands)
        pairs = zip((*cycle.old, *cycle.outputs), results, strict=True)
        return [
            a if v in moving or not jaxprs.is_float(v.aval) else jax.lax.stop_gradient(a)
            for v, a in pairs
        ]

    def derivative(self, moving: frozenset[Value]) -> Differentiable:
        """The step with a zero for each deferred product as an input, and its operand as an output."""
        if moving not in self._derivatives:
            body, deferred = self.whole.body, self._deferred(moving)
            held, count = {product.weights for product in deferred}, len(deferred)
            operands = (
                *body.constants,
                *body.old,
                *body.inputs,
                *(p.node.outvars[0] for p in deferred),
            )
            moves = tuple(value in moving and value not in held for value in operands)
            has_tangent = *(v in moving for v in (*body.old, *body.outputs)), *[False] * count

            def reach(is_given: Flags) -> Flags:
                seeds = (
                    v for v, flag in zip((*body.new, *body.outputs), is_given, strict=False) if flag
                )
                return tuple(map(flow.with_gradients(body, seeds).__contains__, operands))

            step = self._trace(deferred) if deferred else self.step
            self._derivatives[moving] = Differentiable(step, moves, has_tangent, reach)
        return self._derivatives[moving]

    def _deferred(self, moving: frozenset[Value]) -> list[Deferrable]:
        return [product for product in self.whole.products if product.weights in moving]

    def _train(self, moving: frozenset[Value], run: Run, operands: Arrays) -> Arrays:
        derivative, deferred = self.derivative(moving), self._deferred(moving)
        count = len(derivative.has_tangent) - len(deferred)

        def loop(*operands: jax.Array) -> Arrays:
            if run.unroll:
                return _on_xla(derivative.step, run, operands, derivative.moves)
            return derivative.run(operands, *run[:3])

        if not deferred:
            return loop(*operands)

        def zeros() -> list[jax.Array]:
            types = (product.node.outvars[0].aval for product in deferred)
            return [jax.lax.broadcast(derivatives.zeros(aval), (run.steps,)) for aval in types]

        def push_forward(primals: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
            given = [*primals, *zeros()]

            def of_moving(*arrays: jax.Array) -> tuple[Arrays, Arrays]:
                results = loop(*spread(derivative.moves, arrays, given))
                return results[:count], results[count:]

            results, linear, stacked = jax.linearize(
                of_moving, *only(derivative.moves, given), has_aux=True
            )
            places = (self.whole.constants.index(product.weights) for product in deferred)
            of_products = [
                run.wrap(functools.partial(_on_all_steps, product))(a, primals[n], tangents[n])[0]
                for product, a, n in zip(deferred, stacked, places, strict=True)
            ]
            return results, linear(*only(derivative.moves, [*tangents, *of_products]))

        function = jax.custom_jvp(lambda *given: loop(*given, *zeros())[:count])
        function.defjvp(push_forward)
        return function(*operands)

    def _trace(self, deferred: Sequence[Deferrable]) -> Step:
        body, tapped = self.whole.body, [product.node for product in deferred]
        results = [*body.new, *body.outputs, *(product.operand for product in deferred)]
        return trace_step(body.nodes, body.constants, body.old, body.inputs, results, tapped)


def trace_step(
    nodes: Sequence[Node],
    constants: Sequence[Value],
    old: Sequence[Value],
    inputs: Sequence[Value],
    results: Sequence[Value],
    tapped: Sequence[Node] = (),
) -> Step:
    """Each of the `tapped` nodes gets a further input, whose tangent is added to its result's."""
    given = *constants, *old, *inputs

    def step(operands: Arrays, zeros: Arrays) -> Arrays:
        arrays, taps = (
            dict(zip(given, operands, strict=True)),
            dict(zip(tapped, zeros, strict=True)),
        )

        def read(value: Value) -> Any:
            return (
                arrays[value] if value in arrays else jnp.asarray(value.constant, value.aval.dtype)
            )

        for node in nodes:
            found = _evaluate(node, *map(read, node.invars))
            found = [_tapped(*found, taps[node])] if node in taps else found
            arrays.update(zip(node.outvars, found, strict=True))
        return list(map(read, results))

    zeros = [node.outvars[0].aval for node in tapped]
    program = jax.make_jaxpr(step)([value.aval for value in given], zeros)
    return Step(program, len(constants), len(old), len(old))


def _evaluate(node: Node, *operands: Any) -> Arrays:
    with jaxprs.as_written(node.calls):
        return jaxprs.evaluate(node.equation, *operands)


def _on_all_steps(product: Deferrable, operands: jax.Array, weights: Any, tangent: Any) -> Arrays:
    def function(weights: jax.Array) -> Arrays:
        dims = (0, None)[:: 1 if product.side else -1]
        given = (operands, weights)[:: 1 if product.side else -1]
        return jax.vmap(functools.partial(_evaluate, product.node), dims)(*given)

    # A lookup may fill what is out of range, and the filling has no tangent.
    is_lookup = product.node.name == "gather"
    return jax.jvp(function, (weights,), (tangent,))[1] if is_lookup else function(tangent)


def _on_xla(step: Step, run: Run, operands: Arrays, moves: Flags = ()) -> Arrays:
    constants, carries, inputs = step.split(operands)
    # A scan sums a constant's gradient in that constant's dtype.
    pairs = zip(constants, (*moves, *[False] * len(constants)), strict=False)
    wide = [a.astype(accumulator_dtype(a.dtype)) if flag else a for a, flag in pairs]
    function = run.wrap(jaxpr_as_fun(step.program))

    def turn(carries: Arrays, inputs: Arrays) -> Any:
        fixed = (a if a is b else a.astype(b.dtype) for a, b in zip(wide, constants, strict=True))
        results = function(*fixed, *carries, *inputs)
        return results[: len(carries)], results[len(carries) :]

    final, outputs = jax.lax.scan(turn, carries, inputs, run.steps, run.reverse, run.unroll)
    return [*final, *outputs]
