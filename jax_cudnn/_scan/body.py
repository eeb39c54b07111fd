"""A loop's body as one flat list of equations."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn

from jax_cudnn._errors import UnsupportedError
from jax_cudnn._jax import jaxprs
from jax_cudnn._jax.sources import source_of
from jax_cudnn._scan.digits import with_all_digits
from jax_cudnn._scan.respelling import respelled

MOST_EQUATIONS = 2000

# `vmap` can't run these on all steps, or gives other numbers.
_STEP_BY_STEP = {
    "pure_callback",
    "ffi_call",
    "custom_vmap_call",
    "rng_bit_generator",
    "rng_uniform",
}


class NotACell(UnsupportedError):
    """Its message is the reason, in the user's terms."""


@dataclasses.dataclass(eq=False)
class Value:
    aval: Any
    node: "Node | None" = dataclasses.field(default=None, repr=False)
    constant: Any = None  # if the program itself holds it
    per_step: bool = False  # whether it changes from step to step
    carries: int = 0  # a bit for each whose old value it depends on


@dataclasses.dataclass(eq=False)
class Node:
    """An equation. One of a function that is called twice makes two nodes."""

    calls: tuple[JaxprEqn, ...]  # those that lead to it, and then itself
    invars: list[Value]
    outvars: list[Value] = dataclasses.field(default_factory=list)
    is_narrow: bool = False  # whether it holds a product that is at "highest" only for that
    effects = ()

    @property
    def equation(self) -> JaxprEqn:
        return self.calls[-1]

    @functools.cached_property
    def name(self) -> str:
        """One with a parameter that we don't know matches no name."""
        name, unknown = jaxprs.name_of(self.equation), jaxprs.unknown_parameter(self.equation)
        return f"{name} with {unknown}" if unknown else name

    def refusal(self, what: str) -> NotACell:
        return NotACell(f"the recurrence holds {what} ({self.name} at {source_of(self.calls)})")

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Adds this line to an `UnsupportedError` that says what is in the way."""
        try:
            yield
        except UnsupportedError as error:
            raise error if isinstance(error, NotACell) else self.refusal(str(error)) from None


class Body(NamedTuple):
    nodes: list[Node]
    constants: list[Value]
    old: list[Value]
    inputs: list[Value]
    new: list[Value]
    outputs: list[Value]


def flatten(body: Any, constant_count: int, carry_count: int, copies: int) -> Body:
    """An outer `vmap` makes `copies` of each sequence."""
    jaxpr, nodes = body.jaxpr, list[Node]()
    _check_order_is_free(jaxpr.eqns)
    given = [Value(each.aval) for each in jaxpr.invars]
    constants, old, inputs = jaxprs.split_operands(given, constant_count, carry_count)
    for n, value in enumerate(old):
        if jaxpr.outvars[n] is not jaxpr.invars[len(constants) + n]:
            value.per_step, value.carries = True, 1 << n
    for value in inputs:
        value.per_step = True

    def inline(calls: tuple[JaxprEqn, ...], program: Any, operands: list[Value]) -> list[Value]:
        def apply(equation: JaxprEqn, operands: list[Value]) -> list[Value]:
            called = jaxprs.called_program(equation)
            has_rule = jaxprs.has_own_rule(equation)
            if called and (not has_rule or jaxprs.only_restates_derivative(equation)):
                return inline((*calls, equation), called, operands)
            if any(each.carries for each in operands) and (
                restated := respelled(equation, [each.per_step for each in operands])
            ):
                return inline((*calls, equation), restated, operands)
            moving = [n for n, operand in enumerate(operands) if operand.per_step]
            side = moving[0] if len(moving) == 1 else None
            exact = with_all_digits(equation, side, copies) if moving else equation
            nodes.append(node := Node((*calls, exact), operands, is_narrow=exact is not equation))
            per_step, carries = bool(moving), 0
            for each in operands:
                carries |= each.carries
            node.outvars = [Value(v.aval, node, None, per_step, carries) for v in equation.outvars]
            return node.outvars

        return jaxprs.interpret(program, operands, apply, lambda c, aval: Value(aval, None, c))

    results = inline((), body, given)
    new, outputs = results[: len(old)], results[len(old) :]
    return Body(jaxprs.live_equations(nodes, results), constants, old, inputs, new, outputs)


def _check_order_is_free(equations: Sequence[JaxprEqn]) -> None:
    """Refuses a body that is too long, or that must run one step at a time."""
    count = 0
    for outer in equations:
        for equation in itertools.chain([outer], jaxprs.inner_equations(outer)):
            if (count := count + 1) > MOST_EQUATIONS:
                raise NotACell(f"the body has more than {MOST_EQUATIONS:,} operations")
            name = equation.primitive.name
            if outer.effects or name in _STEP_BY_STEP or any(map(_is_rbg_key, equation.invars)):
                what = "an effect" if outer.effects else "work that must run step by step"
                raise NotACell(f"the body has {what} ({name} at {source_of([outer])})")


def _is_rbg_key(variable: Any) -> bool:
    dtype = getattr(variable.aval, "dtype", None)
    is_key = dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    return is_key and "rbg" in str(dtype)
