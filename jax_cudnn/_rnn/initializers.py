"""Fresh weights and states."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from jax_cudnn._arguments import (
    accumulator_dtype,
    as_count,
    as_flag,
    as_float_dtype,
    as_real_array,
    check_elements,
    is_integer,
)
from jax_cudnn._rnn.weights import (
    BIASES,
    GATES,
    MATRICES,
    Parameters,
    Weights,
    architecture_from_sizes,
    as_weights,
    read_weights,
)
from jax_cudnn._shapes import is_symbolic

# Which of the input's, the recurrent and the bias's initializers draws each parameter.
INITIALIZER_OF = {"w_ih": 0, "w_hh": 1, "w_hr": 1, "b_ih": 2, "b_hh": 2}


def checked_initializer(
    name: str, initializer: Any, unbox: Callable[[Any], Any] = lambda drawn: drawn
) -> Any:
    """Wraps an initializer, if any, so that its errors give the argument's name."""
    expected = (
        f"{name} must be an initializer, from (key, shape, dtype) to an array of that shape, such "
        "as jax.nn.initializers.orthogonal() with its brackets"
    )

    def checked(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
        try:
            drawn = unbox(initializer(key, shape, dtype))
        except (TypeError, ValueError) as error:
            if isinstance(error, _BadInitializer):
                raise
            raise _BadInitializer(f"{expected}; for shape {shape} it raised: {error}") from error
        if getattr(drawn, "shape", None) != shape:
            got = getattr(drawn, "shape", f"a {type(drawn).__name__}")
            raise _BadInitializer(f"{expected}; for shape {shape} it gave {got}")
        return drawn

    return None if initializer is None else checked


class _BadInitializer(TypeError, ValueError):
    """It has both types, so it is still caught wherever the initializer's own error would be."""


def init_weights(
    key: jax.Array,
    cell: str,
    input_size: int,
    hidden_size: int,
    *,
    num_layers: int = 1,
    bidirectional: bool = False,
    proj_size: int | None = None,
    bias: bool = True,
    forget_bias: float | None = None,
    input_init: Initializer | None = None,
    recurrent_init: Initializer | None = None,
    bias_init: Initializer | None = None,
    dtype: DTypeLike = jnp.float32,
) -> Weights:
    """Draws the weights of a stack of recurrent layers, uniform in ±1/√hidden by default.

    Args:
        key: A `jax.random` key.
        cell: `"lstm"`, `"gru"` or `"rnn"`.
        input_size: The features of `x`.
        hidden_size: The units in each layer and direction.
        num_layers: The height of the stack.
        bidirectional: Whether each layer also has a reverse direction.
        proj_size: The size that an LSTM projects `h` to.
        bias: Whether to include `b_ih` and `b_hh`.
        forget_bias: What the two biases of an LSTM's forget gate sum to.
        input_init: From `jax.nn.initializers`, applied per gate to an `[in, hidden]` matrix.
        recurrent_init: The same as `input_init`, for `w_hh` and `w_hr`.
        bias_init: The same as `input_init`, for each bias.
        dtype: The dtype of every array.

    Returns:
        Nested dicts: `weights["layer_0"]["forward"]["w_ih"]`, and so on.
    """
    architecture = architecture_from_sizes(
        cell, input_size, hidden_size, num_layers, bidirectional, proj_size
    )
    dtype, bias = as_float_dtype(dtype), as_flag("bias", bias)
    if forget_bias is not None:
        if not (cell == "lstm" and bias):
            raise ValueError(f"forget_bias needs an LSTM with biases, got {cell=} and {bias=}")
        as_real_array("forget_bias", forget_bias)
    given = {"input_init": input_init, "recurrent_init": recurrent_init, "bias_init": bias_init}
    initializers = [checked_initializer(*item) for item in given.items()]

    def uniform(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
        return jax.random.uniform(key, shape, dtype, -(hidden_size**-0.5), hidden_size**-0.5)

    def draw(key: jax.Array, name: str, shape: tuple[int, ...]) -> jax.Array:
        initializer: Any = initializers[INITIALIZER_OF[name]] or uniform
        gates = 1 if name == "w_hr" else GATES[cell]
        gate_shape = (*shape[1:], shape[0] // gates)
        # Some initializers, such as `orthogonal`, have no 16-bit form.
        wide = accumulator_dtype(dtype)
        blocks = [
            initializer(gate_key, gate_shape, wide).T for gate_key in jax.random.split(key, gates)
        ]
        if forget_bias is not None and name in BIASES:
            blocks[1] = jnp.full_like(blocks[1], forget_bias if name == "b_ih" else 0)
        return jnp.concatenate(blocks).astype(dtype)

    def draw_direction(layer: int, direction: int) -> Parameters:
        own_key = jax.random.fold_in(key, 2 * layer + direction)
        keys = dict(zip(MATRICES + BIASES, jax.random.split(own_key, 5), strict=True))
        return {
            name: draw(keys[name], name, shape)
            for name, shape in architecture.shapes(layer).items()
            if bias or name in MATRICES
        }

    return as_weights(
        [
            {name: draw_direction(layer, n) for n, name in enumerate(architecture.directions)}
            for layer in range(num_layers)
        ]
    )


def init_state(weights: Any, batch_shape: Any = (), dtype: DTypeLike | None = None) -> Any:
    """A state of zeros, to start a scan's carry: `(h, c)` for an LSTM and `h` otherwise.

    Args:
        weights: As from `init_weights`.
        batch_shape: The batch axes of `x`, or an integer for one.
        dtype: By default, that of the weights.
    """
    architecture, layers = read_weights(weights)
    if is_integer(batch_shape) or is_symbolic(batch_shape):
        batch_shape = (batch_shape,)
    if not isinstance(batch_shape, Sequence):
        raise TypeError(f"batch_shape must be an integer or a tuple of them, got {batch_shape!r}")
    sizes = tuple(n if is_symbolic(n) else as_count("batch_shape", n, 0, None) for n in batch_shape)
    check_elements("batch_shape", architecture.state_shapes(sizes)[-1])
    if dtype is None:
        dtype = layers[0][architecture.directions[0]]["w_hh"].dtype
    dtype = as_float_dtype(dtype)
    state = tuple(jnp.zeros(shape, dtype) for shape in architecture.state_shapes(sizes))
    return state if architecture.cell == "lstm" else state[0]
