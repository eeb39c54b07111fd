"""The derivative of a call of fused loops, on the kernels wherever they give JAX's own."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import ad

from jax_cudnn._jax import jaxprs
from jax_cudnn._scan.call import Call, with_all_results
from jax_cudnn._scan.loop import Flags
from jax_cudnn._select.decision import Schedule
from jax_cudnn._select.scans import Chunking
from jax_cudnn._transforms import derivatives
from jax_cudnn._transforms.derivatives import hold_others, only, spread
from jax_cudnn._transforms.kernel import Arrays, Function
from jax_cudnn._transforms.shortcut import shortcut


def differentiate(
    call: Call, schedule: Schedule, program: Any, primals: Arrays, tangents: Sequence[Any]
) -> Any:
    members, moves = call.members, tuple(map(derivatives.moves, tangents))
    has_tangent, function = members.with_tangents(moves), call.fused(members.plan(moves), schedule)
    needs_operands = members.needs_operands(moves)
    # A second derivative must then not reach the kernels.
    fixed = list(map(_without_tangent, primals)) if needs_operands else primals
    moving_results = with_all_results(function, moves, fixed, has_tangent)
    try:
        _, linear, results = jax.linearize(moving_results, *only(moves, fixed), has_aux=True)
    except NotImplementedError:  # Before JAX 0.12, some "hijax" primitives have only a `vjp`.
        linear, results, needs_operands = None, function(*primals), True
    if needs_operands:
        results = _with_slopes_as_written(call, moves, primals, results)
    types = [jax.typeof(result).to_tangent_aval() for result in results]
    residuals, tree = jax.tree.flatten((linear, primals if needs_operands else None))
    derivative = _Derivative(tree, tuple(only(has_tangent, types)), call, schedule, moves)
    found = derivative.bind(residuals, only(moves, tangents), program) if any(has_tangent) else ()
    return results, spread(has_tangent, found, list(map(ad.Zero, types)))


def _without_tangent(array: jax.Array) -> jax.Array:
    return jax.lax.stop_gradient(array) if jaxprs.is_float(jax.typeof(array)) else array


def _with_slopes_as_written(call: Call, moves: Flags, primals: Arrays, results: Arrays) -> Arrays:
    """Gives the results the slopes of the scans as written.

    A second derivative needs those: it meets the bodies of the rules that the first has applied.
    """

    def with_slopes(part: slice) -> Arrays:
        count = len(results[part])

        def differentiated(*operands: jax.Array) -> Arrays:
            function = hold_others(call.as_written, moves, primals := operands[count:])
            return jax.vjp(
                lambda *moving: ((), function(*moving)[part]), *only(moves, primals), has_aux=True
            )[2]

        return shortcut(lambda *a: list(a[:count]), differentiated, [*results[part], *primals])

    if not (join := call.members.loop.body.source.join):
        return with_slopes(slice(None))
    # Some of an associative scan's outputs are often unread, and must not be kept alive by others.
    first = join.size + 1
    return [
        *results[:first],
        *(with_slopes(slice(n, n + 1))[0] for n in range(first, len(results))),
    ]


@dataclasses.dataclass(frozen=True, eq=False)
class _Derivative(derivatives.Derivative):
    """Its residuals are the kernels' linear function, and the operands if it may start over."""

    call: Call
    schedule: Schedule
    moves: Flags

    def push_forward(self, residuals: Any, tangents: Arrays) -> Arrays:
        linear, primals = residuals
        if primals is None:
            return linear(*tangents)
        has_tangent = self.call.members.with_tangents(self.moves)
        function = self._restricted(self.call.as_written, primals, has_tangent)
        return jax.jvp(function, only(self.moves, primals), list(tangents))[1]

    def pull_back(
        self, residuals: Any, cotangents: Sequence[Any], types: Sequence[Any]
    ) -> list[Any]:
        members = self.call.members
        is_given = tuple(not isinstance(cotangent, ad.Zero) for cotangent in cotangents)
        is_used = tuple(map(bool, spread(members.with_tangents(self.moves), is_given)))
        plan = members.plan(self.moves, is_used)
        operands, tree = jax.tree.flatten((*residuals, only(is_given, cotangents)))

        def start_over(function: Function, *operands: jax.Array) -> Arrays:
            _, primals, given = jax.tree.unflatten(tree, operands)
            restricted = self._restricted(function, primals, is_used)
            return list(jax.vjp(restricted, *only(self.moves, primals))[1](given))

        def on_kernels(*operands: jax.Array) -> Arrays:
            linear, primals, given = jax.tree.unflatten(tree, operands)
            if primals is None or (linear and plan == members.plan(self.moves)):
                like = map(derivatives.zeros, types)
                return jax.linear_transpose(lambda *t: only(is_given, linear(*t)), *like)(given)
            return self.call.attempt(
                lambda: start_over(self.call.fused(plan, self.schedule), *operands),
                lambda function: start_over(function, *operands),
            )

        as_written = functools.partial(start_over, self.call.as_written)
        slopes = on_kernels if residuals[1] is None else as_written
        with jax.enable_x64(self.call.has_x64):
            gradients = shortcut(on_kernels, slopes, operands, Chunking(self.call.unseen_copies))
        is_reached = only(self.moves, members.with_gradients(is_used))
        return spread(tuple(is_reached), list(itertools.compress(gradients, is_reached)))

    def _restricted(self, function: Function, primals: Arrays, wanted: Flags) -> Function:
        """Restricts a function to the operands that move and the wanted results."""
        return lambda *moving: only(wanted, hold_others(function, self.moves, primals)(*moving))
