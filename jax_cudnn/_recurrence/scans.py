"""The two passes of the kernels as scans, which write and read the same residuals.

Unlike JAX's own derivative of a scan, the backward one leaves the matrices' gradients to one large
matmul after it. Each function takes one direction of one member: sequences are
`[time, batch, features]`, and `flags` is `[time, batch]` or None.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_cudnn._arguments import accumulator_dtype
from jax_cudnn._dispatch import scan_unroll
from jax_cudnn._jax import jaxprs
from jax_cudnn._precision import matmul
from jax_cudnn._recurrence.cell import Arrays, Kind, Point, Stepped, spread
from jax_cudnn._recurrence.problem import RESET, SKIP, Problem, Residuals, StepGradients
from jax_cudnn._shapes import resize_units
from jax_cudnn._transforms.sharding import vary_alike


def forward(problem: Problem, reverse: bool, fixed: Any, sequences: Any, is_training: bool) -> Any:
    """Scans `(flags, scalars, from_input)`, given `(matrices, biases, constants, state)`.

    Returns the state, and `(outputs, residuals)`.
    """
    cell, (matrices, biases, constants, state) = problem.cell, fixed
    wide = accumulator_dtype(problem.dtype)

    def multiply(k: int, operand: jax.Array) -> jax.Array:
        _, operand_units, result_units = problem.shapes[k]
        return _matmul(problem, operand, matrices[k], operand_units, result_units)

    def run(*operands: Any) -> Any:
        row = None if biases is None else biases[None]
        function = functools.partial(cell.run, multiply=multiply, biases=row)
        # Once differentiated, a function with a rule is that rule's code to a second derivative.
        follows_rules = is_training and any(map(jaxprs.has_own_rule, cell.program.eqns))
        return jax.vjp(function, *operands)[0] if follows_rules else function(*operands)

    def step(state: Arrays, now: Any) -> tuple[Arrays, Any]:
        flags, scalars, from_input = now
        if problem.has_resets:
            state = _select(flags == RESET, cell.after_reset, state)
        # A skipped step starts from zeros, or a NaN that it holds would reach the gradients.
        old = _if_skipped(problem, flags, (0.0,) * len(state), state)
        point = Point((), old, _per_unit(scalars, old[0]), _planes(problem, constants))
        sums, new, outputs = run(from_input.astype(wide), point)
        of_units = _joined(sums[: cell.bias_count])
        totals = _joined(total[:, :1] for total in sums[cell.sum_count :])
        outputs, of_units, old = _recorded(problem, flags, (outputs, of_units, old))
        return _if_skipped(problem, flags, state, new), (outputs, Residuals(of_units, totals, old))

    return _scan(problem, step, state, sequences, reverse)


def backward(
    problem: Problem, reverse: bool, fixed: Any, sequences: Any, own_gates: Sequence[int]
) -> Any:
    """Scans `(flags, scalars, residuals, doutputs)`, given `(matrices, constants, dstate)`.

    Returns `(dstate, dconstants)`, and the `StepGradients`.
    """
    cell, (matrices, constants, dfinal) = problem.cell, fixed

    def multiply(k: int, dgates: jax.Array) -> jax.Array:
        _, operand_units, result_units = problem.shapes[k]
        return _matmul(problem, dgates, matrices[k].T, result_units, operand_units)

    def step(carry: Any, now: Any) -> tuple[Any, StepGradients]:
        (dstate, dconstants), (flags, scalars, residuals, doutputs) = carry, now
        stepped, pullback = jax.vjp(cell.stepped, point_of(problem, residuals, scalars, constants))
        doperands = list(jax.tree.map(jnp.zeros_like, stepped.operands))
        doutputs = tuple(doutput.astype(dstate[0].dtype) for doutput in doutputs)

        def gradients() -> Point:
            """Pulls back what is known. A stage's sums are done once later stages' operands are."""
            return pullback(Stepped(tuple(doperands), dstate, doutputs))[0]

        matmuls = reversed(range(len(cell.matmuls)))
        for s, stage in reversed(list(enumerate(cell.stages))):
            dsums = gradients().sums
            dresults = [dsums[n] for n in stage.sums]
            if stage.kind == Kind.MATMUL:
                doperands[s] = (multiply(next(matmuls), _joined(dresults)),)
            elif stage.kind != Kind.MAX:
                doperands[s] = tuple(spread(stage, dresults))
        dsums, dold, dscalars, more = gradients()
        if problem.has_resets:
            dold = _select(flags == RESET, (0.0,) * len(dold), dold)
        own = tuple(
            _joined(dsums[n] for n in stage.sums[-count:]) if count else None
            for stage, count in zip(cell.matmuls, own_gates, strict=True)
        )
        steps = StepGradients(_joined(dsums[: cell.input_gates]), own, _joined(dscalars))
        dconstants = jax.tree.map(jnp.add, dconstants, _joined(more))
        dold = _if_skipped(problem, flags, dstate, dold)
        return (dold, dconstants), _recorded(problem, flags, steps)

    return _scan(
        problem, step, (dfinal, jax.tree.map(jnp.zeros_like, constants)), sequences, not reverse
    )


def point_of(problem: Problem, residuals: Residuals, scalars: Any, constants: Any) -> Point:
    """Rebuilds the point at one step or all, with zeros for a state that is no residual."""
    residuals = jax.tree.map(
        lambda array: array.astype(accumulator_dtype(problem.dtype)), residuals
    )
    sums, shape = _planes(problem, residuals.sums), (*residuals.sums.shape[:-1], problem.hidden)
    zeros = jnp.zeros_like(sums[0]) if sums else jnp.zeros_like(residuals.sums, shape=shape)
    point = Point(
        sums + _per_unit(residuals.totals, zeros),
        tuple(zeros if state is None else state for state in residuals.states),
        _per_unit(scalars, zeros),
        tuple(_like(constant, zeros) for constant in _planes(problem, constants)),
    )
    return vary_alike(point)


def _planes(problem: Problem, array: jax.Array | None) -> Arrays:
    count = 0 if array is None else array.shape[-1] // problem.hidden
    return tuple(jnp.split(array, count, -1)) if array is not None and count else ()


def _per_unit(values: jax.Array | None, plane: jax.Array) -> Arrays:
    columns = () if values is None else jnp.split(values, values.shape[-1], -1)
    return tuple(_like(column, plane) for column in columns)


def _like(array: jax.Array, plane: jax.Array) -> jax.Array:
    return jnp.broadcast_to(array, plane.shape)


def _joined(planes: Iterable[jax.Array]) -> Any:
    planes = list(planes)
    return jnp.concatenate(planes, axis=-1) if planes else None


def _matmul(problem: Problem, x: jax.Array, matrix: jax.Array, takes: int, gives: int) -> jax.Array:
    """Multiplies each plane's first `takes` units, to give each plane's first `gives`."""
    x = resize_units(x, problem.hidden, takes)
    return resize_units(matmul(x, matrix, problem.dtype, problem.precision), gives, problem.hidden)


def _select(condition: jax.Array, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition[:, None], a, b), if_true, if_false)


def _if_skipped(problem: Problem, flags: Any, if_true: Any, if_false: Any) -> Any:
    return _select(flags == SKIP, if_true, if_false) if problem.has_skips else if_false


def _recorded(problem: Problem, flags: Any, values: Any) -> Any:
    return jax.tree.map(lambda a: _if_skipped(problem, flags, 0.0, a).astype(problem.dtype), values)


def _scan(problem: Problem, step: Any, state: Arrays, sequences: Any, reverse: bool) -> Any:
    # Unrolled, a step of many stages would swell a second derivative to thousands of operations.
    is_small = len(problem.cell.stages) <= 2
    unroll = scan_unroll(jax.tree.leaves(sequences)[0].shape[0]) if is_small else 1
    return jax.lax.scan(step, state, sequences, reverse=reverse, unroll=unroll)
