"""Restates a pointwise function that has a derivative of its own, so that it takes any shape.

JAX ties a rule to the shapes of its call. So the rule is traced at those, and then read.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jax_cudnn._errors import UnsupportedError
from jax_cudnn._jax import jaxprs
from jax_cudnn._recurrence.codegen import primitives
from jax_cudnn._scan.program import Program, Role, Term, Terms

_NOT_POINTWISE = "a function with its own derivative that is not pointwise"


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
        if not all(jaxprs.is_float(each) and each.shape == results[0].shape for each in results):
            raise UnsupportedError(_NOT_POINTWISE)
        if not all(_spreads_to(each.shape, self._result.shape) for each in self._types):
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
        """The value as its rule finds it."""
        program = _trace(self._equation, self._moving, lambda f, given, _: jax.vjp(f, *given)[0])
        return self._read(program, [self._result], rounds=True)

    @functools.cached_property
    def _rule(self) -> Program:
        """From the operands and a cotangent to gradients; or with tangents, to both results."""
        program = trace_rule(self._equation, self._moving)
        moving = [self._types[n] for n in self._moving]
        return self._read(program, moving if self.is_reverse_only else [self._result] * 2)

    def _read(self, program: Any, results: Sequence[Any], rounds: bool = False) -> Program:
        reader = _Reader(self._result.shape, rounds)
        count = len(program.in_avals)
        operands = [_Read(reader.terms.make(Role.STATE, n)) for n in range(count)]
        found = reader.inline(program, operands)[self._own]
        for each, like in zip(found, results, strict=True):
            # The gradient of a broadcast operand is summed by the broadcast's own transpose.
            if each.summed != reader.lacking(like.shape) and each.term is not reader.zero:
                raise UnsupportedError(_NOT_POINTWISE)
        terms = [each.term for each in found]
        return Program.of(reader.terms.needed_by(terms), terms)


def _spreads_to(shape: tuple[Any, ...], whole: tuple[Any, ...]) -> bool:
    pairs = zip(shape[::-1], whole[::-1], strict=False)
    return len(shape) <= len(whole) and all(own in (1, size) for own, size in pairs)


def trace_rule(equation: JaxprEqn, moving: Sequence[int]) -> Any:
    if jaxprs.is_reverse_only(equation):
        return _trace(equation, moving, lambda f, primals, given: jax.vjp(f, *primals)[1](given))
    return _trace(equation, moving, jax.jvp)


def _trace(equation: JaxprEqn, moving: Sequence[int], differentiate: Callable[..., Any]) -> Any:
    """`differentiate` takes a function of the moving operands, those, and (co)tangents."""
    types = jaxprs.operand_types(equation)

    def derivative(operands: list[jax.Array], given: list[jax.Array]) -> Any:
        def function(*moved: jax.Array) -> list[jax.Array]:
            replaced = dict(enumerate(operands)) | dict(zip(moving, moved, strict=True))
            return jaxprs.evaluate(equation, *replaced.values())

        return differentiate(function, [operands[n] for n in moving], given)

    results = [each.aval.to_tangent_aval() for each in equation.outvars]
    given = results if jaxprs.is_reverse_only(equation) else [types[n] for n in moving]
    try:
        return jax.make_jaxpr(derivative)(types, given)
    except Exception as error:  # the user's own, which `jax.lax.scan` shows only under `grad`
        raise UnsupportedError(f"a function whose derivative raises {error!r}") from None


class _Read(NamedTuple):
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

    def inline(self, program: Any, operands: list[_Read]) -> list[_Read]:
        return jaxprs.interpret(program, operands, self._apply, self._constant)

    def _constant(self, value: Any, aval: Any) -> _Read:
        if isinstance(value, jax.core.Tracer) or aval.shape != ():
            raise UnsupportedError("a function with its own derivative that closes over an array")
        return _Read(self.terms.literal(value, aval.dtype))

    def _apply(self, equation: JaxprEqn, operands: list[_Read]) -> Sequence[_Read]:
        if unknown := jaxprs.unknown_parameter(equation):
            raise UnsupportedError(f"a function with its own derivative that has {unknown}")
        name, shapes = jaxprs.name_of(equation), [t.shape for t in jaxprs.operand_types(equation)]
        summed = next((each.summed for each in operands if each.summed), ())
        terms = [each.term for each in operands]
        if jaxprs.has_own_rule(equation) and not summed:
            moves, results = [True] * len(operands), range(len(equation.outvars))
            nested = (Custom(equation, moves, n, is_nested=True) for n in results)
            return [_Read(self.terms.apply(each, *terms)) for each in nested]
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
        others = [shape for shape, each in zip(shapes, operands, strict=True) if not each.summed]
        is_scaling = name in ("neg", "convert_element_type") or (name == "mul" and others == [()])
        if summed and not is_scaling:
            raise UnsupportedError(_NOT_POINTWISE)
        return [_Read(self.terms.apply(operation, *terms), summed)]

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
