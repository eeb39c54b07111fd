"""Runs a layer with padded steps as a dense one.

cuDNN reads lengths on the host, which would cost a wait for the device and a new plan in every
call. Instead each direction gets its own copy of the input, ordered so that it meets the valid
steps first. Padding then can't affect `y`, and the final `h` can be read from `y`. One more input
feature marks the padding and saturates the gates there, so that an LSTM carries `c` to the end, and
a ReLU state is zero where it could otherwise overflow.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_cudnn._rnn.problem import Inputs, Outputs, Problem
from jax_cudnn._rnn.weights import Layer

# The sign of the padding feature's weight on each gate.
_GATE_SIGNS = {"lstm": (-1, 1, 0, -1), "relu": (-1,)}
ALIGNMENT = 8  # tensor cores want the features in multiples of this


def run_layer(
    run_dense: Callable[[Problem, Layer, Inputs], Outputs],
    problem: Problem,
    layer: Layer,
    inputs: Inputs,
) -> Outputs:
    assert inputs.valid is not None
    # It becomes a scatter's indices in the gradient, and XLA reads past such if they're constant.
    valid = jax.lax.optimization_barrier(inputs.valid)
    # Stable sorts: the valid steps move to the front, or for the reverse direction to the back.
    orders = [jnp.argsort(valid if name == "reverse" else ~valid, axis=0) for name in layer]
    marked = _mark_padding(problem, inputs.x, valid)
    x = jnp.concatenate([_permute_steps(marked, order) for order in orders], axis=-1)
    dense_layer = {
        name: {**parameters, "w_ih": _input_weights(problem, parameters["w_ih"], marked, n, layer)}
        for n, (name, parameters) in enumerate(layer.items())
    }
    lengths = valid.sum(axis=0, dtype=jnp.int32)
    started = (lengths > 0)[None, :, None]
    state = tuple(jnp.where(started, array, 0) for array in inputs.state)
    y, (_, *c) = run_dense(problem, dense_layer, Inputs(x, state))

    outputs, finals = [], []
    for name, order, ordered in zip(layer, orders, jnp.split(y, len(layer), axis=-1), strict=True):
        outputs.append(_permute_steps(ordered, jnp.argsort(order, axis=0)))
        last = y.shape[0] - lengths if name == "reverse" else lengths - 1
        finals.append(jnp.take_along_axis(ordered, last[None, :, None], axis=0, mode="clip"))
    pairs = zip((jnp.concatenate(finals), *c), inputs.state, strict=True)
    return Outputs(
        jnp.where(valid[..., None], jnp.concatenate(outputs, axis=-1), 0),
        tuple(jnp.where(started, final, initial) for final, initial in pairs),
    )


def _mark_padding(problem: Problem, x: jax.Array, valid: jax.Array) -> jax.Array:
    if problem.mode in _GATE_SIGNS:
        x = jnp.concatenate([x, (~valid[..., None]).astype(x.dtype)], axis=-1)
    return jnp.pad(x, ((0, 0), (0, 0), (0, -x.shape[-1] % ALIGNMENT)))


def _input_weights(
    problem: Problem, w_ih: jax.Array, marked: jax.Array, position: int, layer: Layer
) -> jax.Array:
    """`w_ih` for the direction at `position`: zero on the other direction's copy of the input."""
    w_ih = w_ih.astype(problem.dtype)
    if signs := _GATE_SIGNS.get(problem.mode):
        saturating = 2.0 ** min(jnp.finfo(problem.dtype).maxexp - 2, 100)
        column = jnp.repeat(jnp.array(signs, problem.dtype) * saturating, len(w_ih) // len(signs))
        w_ih = jnp.concatenate([w_ih, column[:, None]], axis=1)
    before = position * marked.shape[-1]
    after = len(layer) * marked.shape[-1] - before - w_ih.shape[1]
    return jnp.pad(w_ih, ((0, 0), (before, after)))


def _permute_steps(x: jax.Array, order: jax.Array) -> jax.Array:
    def permute(sequence: jax.Array, steps: jax.Array) -> jax.Array:
        return sequence.at[steps].get(
            unique_indices=True, mode="promise_in_bounds", wrap_negative_indices=False
        )

    return jax.vmap(permute, in_axes=1, out_axes=1)(x, order)
