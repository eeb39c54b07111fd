"""A whole step as a program, and its loop: on the generic kernels, or rescheduled.

A zero is added to each product with constant weights, so that the loop's gradient for that zero is
the product's. One product of all steps' operands with those then gives the weights' gradient.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_cudnn._generic.derivative import Differentiable
from jax_cudnn._generic.launch import Course, Step
from jax_cudnn._jax import jaxprs
from jax_cudnn._notes import Note
from jax_cudnn._scan import flow, rescheduled
from jax_cudnn._scan.deferring import Deferred, evaluate
from jax_cudnn._scan.ir.body import Node, Value
from jax_cudnn._scan.ir.whole import Deferrable, WholeStep
from jax_cudnn._scan.launch import Launch
from jax_cudnn._select.decision import Decision
from jax_cudnn._transforms.kernel import Arrays

Flags = tuple[bool, ...]
# It keeps `accelerate` out of a loop that it has made.
_OURS = Note("whole_step", lambda _: Decision("xla"))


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
        course: Course,
        launch: Launch,
        initial: Arrays,
        at_hand: Callable[[Value], jax.Array],
    ) -> Arrays:
        """Gives the final carries and then the outputs. `moving` has the values with tangents."""
        whole, cycle = self.whole, self.whole.cycle
        operands = [*map(at_hand, whole.constants), *initial, *map(at_hand, whole.inputs)]
        with jax.named_scope(_OURS):
            if moving is None and launch.unroll:
                return rescheduled.run(self.step, course, launch, operands)
            if moving is None:
                return self.step.run(operands, course)
            deferred = Deferred(self._deferred(moving), whole.constants, course.steps, launch.wrap)
            results = _train(self._derivative(moving), deferred, course, launch, operands)
        pairs = zip((*cycle.old, *cycle.outputs), results, strict=True)
        return [
            a if v in moving or not jaxprs.is_float(v.aval) else jax.lax.stop_gradient(a)
            for v, a in pairs
        ]

    def _derivative(self, moving: frozenset[Value]) -> Differentiable:
        """Each deferred product's zero is a further input, and its operand a further output."""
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
                # A final state's gradient is carried, even if no step hands it on.
                reached = flow.with_gradients(body, seeds) | set(
                    itertools.compress(body.old, is_given)
                )
                return tuple(value in reached for value in operands)

            step = self._trace(deferred) if deferred else self.step
            self._derivatives[moving] = Differentiable(step, moves, has_tangent, reach)
        return self._derivatives[moving]

    def _deferred(self, moving: frozenset[Value]) -> list[Deferrable]:
        return [product for product in self.whole.products if product.weights in moving]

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
            found = evaluate(node, *map(read, node.invars))
            found = [_tapped(*found, taps[node])] if node in taps else found
            arrays.update(zip(node.outvars, found, strict=True))
        return list(map(read, results))

    zeros = [node.outvars[0].aval for node in tapped]
    program = jax.make_jaxpr(step)([value.aval for value in given], zeros)
    return Step(program, len(constants), len(old), len(old))


def _train(
    derivative: Differentiable, deferred: Deferred, course: Course, launch: Launch, operands: Arrays
) -> Arrays:
    passes = rescheduled.Rescheduled(derivative, launch) if launch.unroll else derivative
    if launch.unroll and not deferred.products:
        return passes.run(operands, course)
    step, count = derivative.step, len(derivative.has_tangent) - len(deferred.products)

    @jax.custom_vjp
    def loop(*operands: jax.Array) -> Arrays:
        return passes.run([*operands, *deferred.zeros()], course)[:count]

    def forward(*given: Any) -> Any:
        operands = [operand.value for operand in given]
        results, residuals = passes.forward([*operands, *deferred.zeros()], course)
        return results[:count], (residuals, results[count:])

    @jax.enable_x64(step.has_x64)
    def backward(saved: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        residuals, stacked = saved
        gradients = passes.pull_back(residuals, [*cotangents, *stacked], course)
        own = len(gradients) - len(stacked)
        return tuple(deferred.with_gradients(gradients[:own], stacked, gradients[own:]))

    loop.defvjp(forward, backward, symbolic_zeros=True)
    return loop(*operands)
