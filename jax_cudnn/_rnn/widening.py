"""Runs a stack at a larger hidden size that suits the hardware better."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jax_cudnn._rnn.problem import Inputs, Outputs, Problem
from jax_cudnn._rnn.weights import Layer, architecture_of


def run_widened(
    run: Callable[[Problem, Sequence[Layer], Inputs], Outputs],
    hidden: int,
    problem: Problem,
    layers: Sequence[Layer],
    inputs: Inputs,
) -> Outputs:
    """Adds idle units to an unprojected stack without dropout. Their weights are all zero."""
    sizes = architecture_of(layers)
    if hidden == sizes.hidden_size:
        return run(dataclasses.replace(problem, architecture=sizes), layers, inputs)

    def resize_units(array: jax.Array, old: int, new: int, axis: int = -1) -> jax.Array:
        axis %= array.ndim
        before, after, blocks = (
            array.shape[:axis],
            array.shape[axis + 1 :],
            array.shape[axis] // old,
        )
        split = array.reshape(*before, blocks, old, *after)
        widths = [(0, (new - old) * (i == axis + 1), 0) for i in range(split.ndim)]
        resized = jax.lax.pad(split, jnp.zeros((), array.dtype), widths)
        return resized.reshape(*before, blocks * new, *after)

    def widen(array: jax.Array, axis: int = -1) -> jax.Array:
        return resize_units(array, sizes.hidden_size, hidden, axis)

    def widen_parameter(layer: int, name: str, array: jax.Array) -> jax.Array:
        reads_units = name == "w_hh" or (name == "w_ih" and layer > 0)
        return widen(widen(array) if reads_units else array, axis=0)

    wide = [
        {
            direction: {name: widen_parameter(n, name, array) for name, array in each.items()}
            for direction, each in layer.items()
        }
        for n, layer in enumerate(layers)
    ]
    problem = dataclasses.replace(problem, architecture=architecture_of(wide))
    outputs = run(problem, wide, inputs._replace(state=tuple(map(widen, inputs.state))))
    return jax.tree.map(lambda each: resize_units(each, hidden, sizes.hidden_size), outputs)
