"""Restates a pointwise function that has a derivative of its own, so that it takes any shape.

JAX ties a rule to the shapes of its call. So the rule is traced at those, and then read.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jax_cudnn._errors import UnsupportedError
from jax_cudnn._jax import jaxprs
from jax_cudnn._jax.derivative_rules import trace_derivative, trace_rule
from jax_cudnn._recurrence.codegen import primitives
from jax_cudnn._scan.ir.body import names
from jax_cudnn._scan.ir.region import Region
from jax_cudnn._scan.ir.terms import Program, Read, Term, Terms

_NOT_POINTWISE = "a function with its own derivative that is not pointwise"


def custom_derivatives(region: Region) -> Region:
    rules, customs = dict(region.flow.rules), {}
    for node in region.cycle.nodes:
        if jaxprs.has_own_rule(node.equation):
            moves = rules.get(node, [value not in region.inputs.literals for value in node.invars])
            with node.blamed():
                customs[node] = [
                    Custom(node.equation, moves, n, follows_rule=node in rules)
                    for n in range(len(node.outvars))
                ]
    return region._replace(customs=customs)


class Custom:
    """An operation made from a `custom_jvp` or a `custom_vjp`.

    Args:
        moves: Which operands may have a gradient.
        result: Which of the function's results it gives.
        is_nested: Whether another's rule calls it. Then only a second derivative needs its own.
        follows_rule: Whether it is being differentiated. JAX then takes the rule's value.
    """

    def __init__(
        self,
        equation: JaxprEqn,
        moves: Sequence[bool],
        result: int,
        is_nested: bool = False,
        follows_rule: bool = False,
    ) -> None:
        self.is_reverse_only = jaxprs.is_reverse_only(equation)
        self._equation, self._types = equation, jaxprs.operand_types(equation)
        self._moving = [n for n, t in enumerate(self._types) if moves[n] and jaxprs.is_float(t)]
        results = jaxprs.result_types(equation)
        self._result, self._own = results[result], slice(result, None, len(results))
        if self.is_reverse_only and len(results) > 1:
            raise UnsupportedError("a custom_vjp with several results")
        if not all(jaxprs.is_float(aval) and aval.shape == results[0].shape for aval in results):
            raise UnsupportedError(_NOT_POINTWISE)
        if not all(_spreads_to(aval.shape, self._result.shape) for aval in self._types):
            raise UnsupportedError(_NOT_POINTWISE)
        if any(n < jaxprs.closed_over_count(equation) for n in self._moving):
            raise UnsupportedError("a function with its own derivative that closes over an array")
        self._primal = self._read(jaxprs.called_program(equation), [self._result], rounds=True)
        if follows_rule and self._moving:
            self._primal = self._forward
        rules = is_nested or not self._moving or (*self._moving, self._rule, self._forward)
        self._key = self.is_reverse_only, self._primal, rules

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Custom) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __str__(self) -> str:
        kind = "custom_vjp" if self.is_reverse_only else "custom_jvp"
        return f"{kind}({names(op for op, operands in self._primal.instructions if operands)})"

    def __call__(self, *operands: jax.Array) -> jax.Array:
        def primal(*operands: jax.Array) -> jax.Array:
            return self._primal.on(*operands)[0]

        def pull_back(operands: Any, cotangent: jax.Array) -> tuple[Any, ...]:
            found = dict(zip(self._moving, self._rule.on(*operands, cotangent), strict=True))
            return tuple(map(found.get, range(len(operands))))

        if self.is_reverse_only:
            function: Any = jax.custom_vjp(primal)
            function.defvjp(lambda *given: (self._forward.on(*given)[0], given), pull_back)
        else:
            function = jax.custom_jvp(primal)
            function.defjvp(lambda x, dx: self._rule.on(*x, *(dx[n] for n in self._moving)))
        return function(*operands) if self._moving else jax.lax.stop_gradient(primal(*operands))

    @functools.cached_property
    def _forward(self) -> Program:
        """The function's value, as its rule computes it."""
        program = trace_derivative(
            self._equation, self._moving, lambda f, given, _: jax.vjp(f, *given)[0]
        )
        return self._read(program, [self._result], rounds=True)

    @functools.cached_property
    def _rule(self) -> Program:
        """The rule as a program: a VJP gives the gradients, and a JVP the value and its tangent."""
        program = trace_rule(self._equation, self._moving)
        moving = [self._types[n] for n in self._moving]
        return self._read(program, moving if self.is_reverse_only else [self._result] * 2)

    def _read(self, program: Any, results: Sequence[Any], rounds: bool = False) -> Program:
        reader = _Reader(self._result.shape, rounds)
        count = len(program.in_avals)
        operands = [_Found(reader.terms.make(Read("old", n))) for n in range(count)]
        found = reader.inline(program, operands)[self._own]
        for value, like in zip(found, results, strict=True):
            # The gradient of a broadcast operand is summed by the broadcast's own transpose.
            if value.summed != reader.lacking(like.shape) and value.term is not reader.zero:
                raise UnsupportedError(_NOT_POINTWISE)
        terms = [value.term for value in found]
        return Program.of(reader.terms.needed_by(terms), terms)


def _spreads_to(shape: tuple[Any, ...], whole: tuple[Any, ...]) -> bool:
    pairs = zip(shape[::-1], whole[::-1], strict=False)
    return len(shape) <= len(whole) and all(own in (1, size) for own, size in pairs)


class _Found(NamedTuple):
    term: Term
    summed: tuple[int, ...] = ()  # the axes over which it is yet to be summed


class _Reader:
    """Reads a program in which every array lines up with the last axes of one shape."""

    def __init__(self, shape: tuple[Any, ...], rounds: bool) -> None:
        self.terms, self._shape, self._rounds = Terms(), shape, rounds
        self.zero = self.terms.literal(0)

    def lacking(self, shape: tuple[Any, ...]) -> tuple[int, ...]:
        padded = (1,) * (len(self._shape) - len(shape)) + shape
        if len(padded) != len(self._shape):
            raise UnsupportedError(_NOT_POINTWISE)
        return tuple(n for n, size in enumerate(self._shape) if padded[n] != size)

    def inline(self, program: Any, operands: list[_Found]) -> list[_Found]:
        return jaxprs.interpret(program, operands, self._apply, self._constant)

    def _constant(self, value: Any, aval: Any) -> _Found:
        if isinstance(value, jax.core.Tracer) or aval.shape != ():
            raise UnsupportedError("a function with its own derivative that closes over an array")
        return _Found(self.terms.literal(value, aval.dtype))

    def _apply(self, equation: JaxprEqn, operands: list[_Found]) -> Sequence[_Found]:
        if unknown := jaxprs.unknown_parameter(equation):
            raise UnsupportedError(f"a function with its own derivative that has {unknown}")
        name, shapes = jaxprs.name_of(equation), [t.shape for t in jaxprs.operand_types(equation)]
        summed = next((value.summed for value in operands if value.summed), ())
        terms = [value.term for value in operands]
        if jaxprs.has_own_rule(equation) and not summed:
            moves, results = [True] * len(operands), range(len(equation.outvars))
            nested = (Custom(equation, moves, n, is_nested=True) for n in results)
            return [_Found(self.terms.apply(custom, *terms)) for custom in nested]
        if called := jaxprs.called_program(equation):
            return self.inline(called, operands)
        if name in primitives.IDENTITIES or self._only_reshapes(equation, bool(summed)):
            return operands
        if name == "reduce_sum" and shapes[0] == self._shape and not summed:
            axes = tuple(n for n in sorted(equation.params["axes"]) if self._shape[n] != 1)
            if any(n not in axes and self._shape[n] != 1 for n in range(max(axes, default=0))):
                raise UnsupportedError(_NOT_POINTWISE)
            return [operands[0]._replace(summed=axes)]
        operation = primitives.operation_of(equation, self._rounds)
        others = [shape for shape, value in zip(shapes, operands, strict=True) if not value.summed]
        is_scaling = name in ("neg", "convert_element_type") or (name == "mul" and others == [()])
        if summed and not is_scaling:
            raise UnsupportedError(_NOT_POINTWISE)
        return [_Found(self.terms.apply(operation, *terms), summed)]

    def _only_reshapes(self, equation: JaxprEqn, is_summed: bool) -> bool:
        """Whether it leaves each element in line with the shape's last axes."""
        name, parameters = equation.primitive.name, equation.params
        if name not in ("broadcast_in_dim", "reshape", "squeeze") or len(equation.invars) != 1:
            return False
        old, new = jaxprs.operand_types(equation)[0].shape, jaxprs.result_types(equation)[0].shape
        if name == "broadcast_in_dim":
            places = enumerate(parameters["broadcast_dimensions"])
            is_in_line = all(len(new) - to == len(old) - n for n, to in places if old[n] != 1)
            return is_in_line and not (is_summed and np.prod(old) != np.prod(new))
        if name == "reshape" and parameters["dimensions"] is not None:
            return False
        return (1,) * len(new) + old == (1,) * len(old) + new
