"""RNNs as a `lax.scan`: the definition of the operation, and the path for every platform."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_cudnn._arguments import accumulator_dtype
from jax_cudnn._dispatch import scan_unroll
from jax_cudnn._precision import matmul
from jax_cudnn._recurrence import Point
from jax_cudnn._rnn.cells import by_matmul
from jax_cudnn._rnn.problem import (
    Inputs,
    Outputs,
    Problem,
    State,
    direction_by_direction,
    layer_by_layer,
)
from jax_cudnn._rnn.weights import Layer, Parameters


def refusals(problem: Problem) -> Iterator[str]:
    return iter(())


class Operations(NamedTuple):
    scan: Callable[..., Any] = jax.lax.scan
    matmul: Callable[..., jax.Array] = matmul


_PLAIN = Operations()


def run(
    problem: Problem, layers: Sequence[Layer], inputs: Inputs, uses: Operations = _PLAIN
) -> Outputs:
    def run_layer(problem: Problem, layer: Layer, inputs: Inputs) -> Outputs:
        def run_direction(direction: str, inputs: Inputs) -> Outputs:
            return _scan(uses, problem, layer[direction], inputs, direction == "reverse")

        return direction_by_direction(run_direction, layer, inputs)

    return layer_by_layer(run_layer, problem, layers, inputs)


def _scan(
    uses: Operations, problem: Problem, parameters: Parameters, inputs: Inputs, reverse: bool
) -> Outputs:
    wide = accumulator_dtype(problem.dtype)
    # The scan sums a gradient in the dtype of the array that it closes over.
    parameters = {name: array.astype(wide) for name, array in parameters.items()}
    resets = inputs.resets
    if reverse and resets is not None:
        resets = resets_in_reverse(resets, inputs.valid)

    def affine(x: jax.Array, matrix: jax.Array, bias: jax.Array | None) -> jax.Array:
        result = uses.matmul(x, matrix, problem.dtype, problem.precision)
        return result if bias is None else result + jnp.broadcast_to(bias, result.shape)

    def step(state: State, now: tuple[Any, ...]) -> tuple[State, jax.Array]:
        from_input, valid, reset = now
        if reset is not None:
            state = _select(reset, problem.clip_state(_zeros_like(state)), state)
        # A skipped step starts from zeros, or a NaN that it holds would reach the gradients.
        start = state if valid is None else _select(valid, state, _zeros_like(state))
        new_state = _cell(problem, affine, parameters, from_input, start)
        y = new_state[0].astype(problem.dtype)
        if valid is None:
            return new_state, y
        return _select(valid, new_state, state), jnp.where(valid[:, None], y, 0)

    from_inputs = affine(inputs.x, parameters["w_ih"], parameters.get("b_ih"))
    state, y = uses.scan(
        step,
        tuple(array[0].astype(wide) for array in inputs.state),
        (from_inputs, inputs.valid, resets),
        reverse=reverse,
        unroll=scan_unroll(inputs.x.shape[0]),
    )
    return Outputs(y, tuple(array[None] for array in state))


def _cell(
    problem: Problem,
    affine: Callable[..., jax.Array],
    parameters: Parameters,
    from_input: jax.Array,
    state: State,
) -> State:
    cell, bias = problem.cell, parameters.get("b_hh")
    matrices = by_matmul(cell, parameters["w_hh"], parameters.get("w_hr"))
    biases = [None] * len(matrices) if bias is None else by_matmul(cell, bias)

    def multiply(k: int, operand: jax.Array) -> jax.Array:
        return affine(operand, matrices[k], biases[k])

    return cell.run(from_input, Point((), state), multiply)[1]


def _zeros_like(state: State) -> State:
    return tuple(map(jnp.zeros_like, state))


def _select(condition: jax.Array, if_true: State, if_false: State) -> State:
    return jax.tree.map(lambda a, b: jnp.where(condition[:, None], a, b), if_true, if_false)


def resets_in_reverse(resets: jax.Array, valid: jax.Array | None) -> jax.Array:
    """The steps before which the reverse direction starts anew: each episode's last."""
    later = jnp.concatenate([resets[1:], jnp.zeros_like(resets[:1])])
    if valid is None:
        return later
    steps = jax.lax.broadcasted_iota(jnp.int32, valid.shape, 0)
    # For each step, the one just before the next valid step.
    ends = jnp.where(jnp.roll(valid, -1, axis=0), steps, valid.shape[0] - 1)
    return valid & jnp.take_along_axis(later, jax.lax.cummin(ends, reverse=True), axis=0)
