"""A whole step's loop on XLA, unrolled, with few residuals and no weight's gradient in it."""

from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from jax_cudnn._arguments import accumulator_dtype
from jax_cudnn._generic.derivative import Differentiable
from jax_cudnn._generic.launch import Course, Step
from jax_cudnn._scan.deferring import Deferred
from jax_cudnn._scan.launch import Launch
from jax_cudnn._scan.passes.merge_cycles import FUSED_BY_XLA
from jax_cudnn._transforms.derivatives import only, spread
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


def train(
    launch: Launch, derivative: Differentiable, deferred: Deferred, course: Course, operands: Arrays
) -> Arrays:
    moves, count = derivative.moves, len(derivative.has_tangent) - len(deferred.products)

    def with_stacked(*operands: jax.Array) -> tuple[Arrays, Arrays]:
        results = run(derivative.step, course, launch, operands, moves)
        return results[:count], results[count:]

    @jax.custom_jvp
    def loop(*operands: jax.Array) -> Arrays:
        return with_stacked(*operands, *deferred.zeros())[0]

    @loop.defjvp
    def push_forward(primals: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        given = [*primals, *deferred.zeros()]
        results, linear, stacked = jax.linearize(
            lambda *moving: with_stacked(*spread(moves, moving, given)),
            *only(moves, given),
            has_aux=True,
        )
        return results, linear(*only(moves, [*tangents, *deferred.tangents(stacked, tangents)]))

    return loop(*operands) if deferred.products else with_stacked(*operands)[0]


def _is_worth_keeping(primitive: Any, *_: Any, **__: Any) -> bool:
    """Each residual takes a launch to stack, while work that XLA fuses is free to do again."""
    return primitive.name not in FUSED_BY_XLA
