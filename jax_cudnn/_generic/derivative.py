"""A scan's gradient as a second scan, whose step is JAX's own pullback of the first one's."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn

from jax_cudnn._arguments import accumulator_dtype
from jax_cudnn._generic import products
from jax_cudnn._generic.kernel import Flags
from jax_cudnn._generic.launch import Course, Step
from jax_cudnn._jax import jaxprs
from jax_cudnn._recurrence.codegen.primitives import with_slope_of
from jax_cudnn._transforms.derivatives import hold_others, only, spread
from jax_cudnn._transforms.kernel import Arrays


@dataclasses.dataclass(frozen=True, eq=False)
class Differentiable:
    """Training keeps each step's old carries, and the results of its large products.

    Attributes:
        moves: Which operands have tangents, at any step.
        has_tangent: Which results do.
        reach: From the results that have gradients, to the operands that then get one.
    """

    step: Step
    moves: Flags
    has_tangent: Flags
    reach: Callable[[Flags], Flags]
    _backward: dict[Flags, Step] = dataclasses.field(default_factory=dict, init=False)

    def forward(self, operands: Arrays, course: Course) -> tuple[Arrays, list[Any]]:
        """Gives the results and the residuals."""
        results, count = self._keeping.run(operands, course), len(self.has_tangent)
        constants, _, inputs = self.step.split(operands)
        residuals = [*constants, *inputs, *spread(self._is_kept, results[count:])]
        return results[:count], spread(self._is_needed, only(self._is_needed, residuals))

    def run(self, operands: Arrays, course: Course) -> Arrays:
        return self.step.run(operands, course)

    def given(self, cotangents: Sequence[Any]) -> Flags:
        pairs = zip(self.has_tangent, cotangents, strict=True)
        return tuple(flag and not isinstance(c, SymbolicZero) for flag, c in pairs)

    def wanted(self, is_given: Flags) -> Flags:
        return tuple(map(all, zip(self.moves, self.reach(is_given), strict=True)))

    def pull_back(
        self, residuals: Sequence[Any], cotangents: Sequence[Any], course: Course
    ) -> list[Any]:
        """Takes cotangents that may be symbolic zeros. An operand that none reaches gets None."""
        is_given = self.given(cotangents)
        step, wanted = self.step, self.wanted(is_given)
        if not any(wanted):
            return [None] * len(wanted)
        flags, count = list(map(tuple, step.split(wanted))), step.carry_count
        constants = only(flags[0], step.program.in_avals[: step.constant_count])
        dfinal = [
            jnp.zeros(c.shape, c.dtype) if isinstance(c, SymbolicZero) else c
            for c in only(flags[1], cotangents[:count])
        ]
        totals = [jnp.zeros(t.shape, accumulator_dtype(t.dtype)) for t in constants]
        doutputs = only(is_given[count:], cotangents[count:])
        fixed, stacked = residuals[: step.constant_count], residuals[step.constant_count :]
        found = self.backward(is_given).run(
            [*fixed, *dfinal, *totals, *stacked, *doutputs],
            course._replace(reverse=not course.reverse),
        )
        dinitial, totals, dinputs = jaxprs.split_operands(found, len(dfinal), len(totals))
        dconstants = [total.astype(t.dtype) for total, t in zip(totals, constants, strict=True)]
        return spread(wanted, [*dconstants, *dinitial, *dinputs])

    def backward(self, is_given: Flags) -> Step:
        """Its carries are the carries' gradients and the constants'. It gives the inputs'."""
        if is_given not in self._backward:
            self._backward[is_given] = self._trace_backward(is_given)
        return self._backward[is_given]

    def _trace_backward(self, is_given: Flags) -> Step:
        step, wanted, count = self.step, self.wanted(is_given), self.step.carry_count
        flags = list(map(tuple, step.split(wanted)))
        has_gradient = (*flags[1], *is_given[count:])

        def body(constants: Any, dnew: Any, totals: Any, inputs: Any, kept: Any, given: Any) -> Any:
            operands = [*constants, *kept[:count], *inputs]
            saved = kept[count:]
            pullback, _ = self._linearized(
                operands, has_gradient, lambda n, a: with_slope_of(saved[n], a)
            )
            gradients = only(wanted, spread(self.moves, pullback([*dnew, *given])))
            terms, dold, dinputs = jaxprs.split_operands(gradients, len(totals), len(dnew))
            return (
                dold,
                [a + b.astype(a.dtype) for a, b in zip(totals, terms, strict=True)],
                dinputs,
            )

        constants, old, inputs = step.split(step.program.in_avals)
        totals = [t.update(dtype=accumulator_dtype(t.dtype)) for t in only(flags[0], constants)]
        kept = [*old, *(equation.outvars[0].aval for equation in self._products)]
        dnew, given = only(flags[1], old), only(is_given[count:], step.program.out_avals[count:])
        with jax.enable_x64(step.has_x64):
            program = jax.make_jaxpr(body)(constants, dnew, totals, inputs, kept, given)
        counts = len(constants), len(dnew) + len(totals), len(dnew)
        return Step(program, *counts, "backward", step.has_x64)

    @functools.cached_property
    def _products(self) -> list[JaxprEqn]:
        jaxpr = self.step.program.jaxpr
        constants = set(map(id, self.step.split(jaxpr.invars)[0]))
        live = jaxprs.live_equations(jaxpr.eqns, jaxpr.outvars)
        return [equation for equation in live if products.with_constant(equation, constants)]

    @functools.cached_property
    def _is_needed(self) -> Flags:
        """Which constants, inputs, old carries and products any gradient needs."""
        step = self.backward(self.has_tangent)
        constants, _, stacked = step.split(step.is_used)
        return (*constants, *stacked)[: len(self.moves) + len(self._products)]

    @property
    def _is_kept(self) -> Flags:
        return self._is_needed[len(self.moves) - self.step.carry_count :]

    @functools.cached_property
    def _keeping(self) -> Step:
        """The step as a derivative runs it, in which a custom rule gives its function's value."""

        def body(*operands: jax.Array) -> Arrays:
            results, found = self._linearized(operands, self.has_tangent, lambda _, a: a)[1]
            return [*results, *only(self._is_kept, [*self.step.split(operands)[1], *found])]

        with jax.enable_x64(self.step.has_x64):
            return dataclasses.replace(
                self.step, program=jax.make_jaxpr(body)(*self.step.program.in_avals)
            )

    def _linearized(
        self, operands: Arrays, has_gradient: Flags, product: Callable[[int, jax.Array], jax.Array]
    ) -> tuple[Any, tuple[Arrays, Arrays]]:
        """Gives the pullback, the results and the large products, each of which `product` gets."""
        numbers = {id(equation): n for n, equation in enumerate(self._products)}

        def results(*operands: jax.Array) -> Any:
            found: list[jax.Array] = []

            def apply(equation: JaxprEqn, operands: list[Any]) -> Arrays:
                results = _evaluate(equation, operands)
                if id(equation) not in numbers:
                    return results
                found.append(product(numbers[id(equation)], *results))
                return found[-1:]

            results = jaxprs.interpret(self.step.program, operands, apply, lambda value, _: value)
            return only(has_gradient, results), (results, found)

        function: Any = hold_others(results, self.moves, operands)
        return jax.vjp(function, *only(self.moves, operands), has_aux=True)[1:]


def _evaluate(equation: JaxprEqn, operands: list[Any]) -> Arrays:
    with jaxprs.as_written([equation]):
        return jaxprs.evaluate(equation, *operands)
