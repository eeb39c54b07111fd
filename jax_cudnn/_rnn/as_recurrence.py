"""States a layer as a recurrence, with the input's matmul before it left to XLA.

The axes are t steps, b sequences, d directions, i inputs, and g the units of all gates.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jax_cudnn import _recurrence
from jax_cudnn._arguments import accumulator_dtype
from jax_cudnn._recurrence import RESET, SKIP, Cell, Fixed, MatmulShape, Operands, Runner
from jax_cudnn._recurrence.cell import added
from jax_cudnn._rnn import xla
from jax_cudnn._rnn.cells import by_matmul
from jax_cudnn._rnn.problem import Inputs, Outputs, Problem
from jax_cudnn._rnn.weights import (
    BIASES,
    Architecture,
    Layer,
    architecture_of,
)
from jax_cudnn._shapes import move_in_place, resize_units

_NARROW_GATE_UNITS = 64
_INPUT_ALIGNMENT = 16
# From [t, b, i] and [d, g, i] to [t, b, d, g], or the same with the batch first.
_matmul = functools.partial(jax.lax.dot_general, dimension_numbers=(((2,), (2,)), ((), ())))


def matmul_shapes(cell: Cell, sizes: Architecture) -> tuple[MatmulShape, ...]:
    widths = (sizes.out_size, sizes.hidden_size), (sizes.hidden_size, sizes.out_size)
    return tuple(MatmulShape(len(stage.sums), *widths[k]) for k, stage in enumerate(cell.matmuls))


def run_layer(runner: Runner, problem: Problem, layer: Layer, inputs: Inputs) -> Outputs:
    sizes, wide = architecture_of([layer]), accumulator_dtype(problem.dtype)
    shapes, hidden = sizes.shapes(0), sizes.hidden_size
    time_axis = int(problem.is_batch_first)
    recurrence = _recurrence.Problem(
        cell=problem.cell,
        dtype=problem.dtype,
        precision=problem.precision,
        hidden=hidden,
        shapes=matmul_shapes(problem.cell, sizes),
        is_reversed=tuple(direction == "reverse" for direction in layer),
        has_skips=inputs.valid is not None,
        has_resets=inputs.resets is not None,
        runner=runner,
        tiling=problem.tuning.algorithm,
        implementation_is_named=problem.implementation_is_named,
        inner_batch=time_axis,
    )

    def stacked(name: str) -> jax.Array:
        dtype = wide if name in BIASES else problem.dtype
        absent = jnp.zeros(shapes[name], dtype)
        return jnp.stack(
            [parameters.get(name, absent).astype(dtype) for parameters in layer.values()]
        )

    cell, (input_bias, state_bias) = problem.cell, map(stacked, BIASES)
    sums = added([None] * cell.sum_count, range(cell.input_gates), input_bias)
    for stage, bias in zip(cell.matmuls, by_matmul(cell, state_bias, axis=1), strict=True):
        sums = sums if bias is None else added(sums, stage.sums, bias)
    biases = jnp.concatenate([jnp.zeros_like(sums[0]) if a is None else a for a in sums], axis=-1)
    has_biases = any(name in parameters for parameters in layer.values() for name in BIASES)
    x = move_in_place(inputs.x, 0, time_axis)
    if recurrence.input_dtype == wide or not has_biases:
        from_input = _from_input(recurrence, x, stacked("w_ih"), None)
    else:
        from_input, biases = _matmul_after_biases(recurrence, x, stacked("w_ih"), biases)
    flags = [_flags(inputs, direction) for direction in layer] if recurrence.has_flags else None
    projection = stacked("w_hr") if "w_hr" in shapes else None
    matrices = tuple(by_matmul(cell, stacked("w_hh"), projection, axis=1))
    fixed = Fixed(matrices, flags and jnp.stack(flags, axis=-1))
    state = tuple(resize_units(a.astype(wide), a.shape[-1], hidden) for a in inputs.state)
    operands = Operands(None, (move_in_place(from_input, time_axis, 0),), fixed, biases, state)
    results = _recurrence.run(recurrence, jax.tree.map(lambda array: array[None], operands))
    (y,), state = jax.tree.map(lambda array: array[0], results)
    state = tuple(a[..., :units] for a, units in zip(state, sizes.state_sizes, strict=True))
    return Outputs(jax.lax.collapse(y[..., : sizes.out_size], 2), state)


def _matmul_after_biases(
    problem: _recurrence.Problem, x: jax.Array, w: jax.Array, biases: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Moves the biases into the matmul, before it is rounded, since the two may cancel.

    What is left of them still takes their gradient, which the backward pass sums for nothing.
    """
    gate_units, narrow = w.shape[1], jnp.finfo(w.dtype)
    # This is not a cast, which XLA may skip. The two parts would then not add up.
    moved = jax.lax.reduce_precision(
        jax.lax.stop_gradient(biases[:, :gate_units]), narrow.nexp, narrow.nmant
    )
    moved = jnp.where(jnp.isfinite(moved), moved, 0)
    rest = biases - jnp.pad(moved, ((0, 0), (0, biases.shape[1] - gate_units)))
    return _from_input(problem, x, w, moved.astype(w.dtype)), rest


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _from_input(
    problem: _recurrence.Problem, x: jax.Array, w: jax.Array, constant: jax.Array | None
) -> jax.Array:
    """`x @ w.T + constant`, rounded once. Its derivatives need no such care."""
    if constant is not None:
        # It becomes the weight of an input that is always 1. XLA would add it in a pass of its own.
        padding = 1 + -(x.shape[-1] + 1) % _INPUT_ALIGNMENT
        column = jnp.pad(constant[..., None], ((0, 0), (0, 0), (0, padding - 1)))
        x = jnp.pad(x, ((0, 0), (0, 0), (0, padding)), constant_values=1)
        w = jnp.concatenate([w, column], axis=-1)
    # With so few results a matmul is bound by memory, so all of float32's digits are free.
    is_narrow = x.dtype == jnp.float32 and w.shape[1] <= _NARROW_GATE_UNITS
    precision = jax.lax.Precision.HIGHEST if is_narrow else problem.precision
    return _matmul(x, w, precision=precision, preferred_element_type=problem.input_dtype)


@functools.partial(_from_input.defjvp, symbolic_zeros=True)
def _from_input_jvp(problem: _recurrence.Problem, primals: Any, tangents: Any) -> Any:
    (x, w, _), (dx, dw, _), result = primals, tangents, _from_input(problem, *primals)
    terms = [
        _matmul(*pair, precision=problem.precision)
        for pair in ((dx, w), (x, dw))
        if not any(isinstance(operand, SymbolicZero) for operand in pair)
    ]
    return result, functools.reduce(jnp.add, terms or [jnp.zeros_like(result)]).astype(result.dtype)


def _flags(inputs: Inputs, direction: str) -> jax.Array:
    flags, resets = jnp.zeros(inputs.x.shape[:2], jnp.uint8), inputs.resets
    if resets is not None:
        if direction == "reverse":
            resets = xla.resets_in_reverse(resets, inputs.valid)
        flags = resets.astype(jnp.uint8) * RESET
    return flags if inputs.valid is None else jnp.where(inputs.valid, flags, SKIP)
