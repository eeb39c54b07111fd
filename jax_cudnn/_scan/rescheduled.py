"""A whole step's loop on XLA, unrolled, with few residuals and no weight's gradient in it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import jaxpr_as_fun

from jax_cudnn._arguments import accumulator_dtype
from jax_cudnn._generic.derivative import Differentiable
from jax_cudnn._generic.launch import Course, Step
from jax_cudnn._scan.launch import Launch
from jax_cudnn._scan.passes.merge_cycles import FUSED_BY_XLA
from jax_cudnn._transforms.derivatives import only, spread, zeros
from jax_cudnn._transforms.kernel import Arrays


def run(
    step: Step, course: Course, launch: Launch, operands: Arrays, moves: tuple[bool, ...] = ()
) -> Arrays:
    """In training, `moves` says which operands have tangents."""
    constants, carries, inputs = step.split(operands)
    function, wide = launch.wrap(jaxpr_as_fun(step.program)), list(constants)
    for n in (n for n, flag in enumerate(moves[: len(constants)]) if flag):
        # A scan sums a constant's gradient in that constant's dtype.
        if constants[n].dtype.itemsize < 4:
            wide[n] = constants[n].astype(accumulator_dtype(constants[n].dtype))
    if moves:
        function = jax.checkpoint(function, prevent_cse=False, policy=_is_worth_keeping)

    def turn(carries: Arrays, inputs: Arrays) -> Any:
        fixed = (a if a is b else a.astype(b.dtype) for a, b in zip(wide, constants, strict=True))
        results = function(*fixed, *carries, *inputs)
        return results[: len(carries)], results[len(carries) :]

    final, outputs = jax.lax.scan(
        turn, carries, inputs, course.steps, course.reverse, launch.unroll
    )
    return [*final, *outputs]


class Rescheduled(NamedTuple):
    """The two passes of `derivative`, as JAX's own derivative of the loop."""

    derivative: Differentiable
    launch: Launch

    def run(self, operands: Arrays, course: Course) -> Arrays:
        return run(self.derivative.step, course, self.launch, operands, self.derivative.moves)

    def forward(self, operands: Arrays, course: Course) -> tuple[Arrays, Any]:
        moves, has_tangent = self.derivative.moves, self.derivative.has_tangent

        def with_tangents(*moving: jax.Array) -> tuple[Arrays, Arrays]:
            results = self.run(spread(moves, moving, operands), course)
            return only(has_tangent, results), results

        _, linear, results = jax.linearize(with_tangents, *only(moves, operands), has_aux=True)
        return results, linear

    def pull_back(self, linear: Any, cotangents: Sequence[Any], course: Course) -> list[Any]:
        step, moves, has_tangent = (
            self.derivative.step,
            self.derivative.moves,
            self.derivative.has_tangent,
        )
        is_given = self.derivative.given(cotangents)
        constants, carries, inputs = step.split(list(map(zeros, step.program.in_avals)))
        like = only(
            moves, [*constants, *carries, *(jax.lax.broadcast(x, (course.steps,)) for x in inputs)]
        )

        def used(*tangents: jax.Array) -> Arrays:
            return only(is_given, spread(has_tangent, linear(*tangents)))

        found = spread(moves, jax.linear_transpose(used, *like)(only(is_given, cotangents)))
        return spread(wanted := self.derivative.wanted(is_given), only(wanted, found))


def _is_worth_keeping(primitive: Any, *_: Any, **__: Any) -> bool:
    """Each residual takes a launch to stack, while work that XLA fuses is free to do again."""
    return primitive.name not in FUSED_BY_XLA
