"""Runs a stack at larger sizes that suit the hardware better."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn._rnn.problem import Inputs, Outputs, Problem
from jax_cudnn._rnn.weights import Architecture, Layer, architecture_of
from jax_cudnn._shapes import resize_units


def widened(sizes: Architecture, multiple: int) -> Architecture:
    hidden, projected = (n and n + -n % multiple for n in (sizes.hidden_size, sizes.proj_size))
    return dataclasses.replace(sizes, hidden_size=hidden or 0, proj_size=projected)


def run_widened(
    run: Callable[[Problem, Sequence[Layer], Inputs], Outputs],
    multiple: int,
    problem: Problem,
    layers: Sequence[Layer],
    inputs: Inputs,
) -> Outputs:
    """Adds units to a stack without dropout. Each copies another, and shares its weights out.

    Units with weights of 0 would turn an infinite input into NaN.
    """
    old = architecture_of(layers)
    new = widened(old, multiple)
    if new == old:
        return run(dataclasses.replace(problem, architecture=old), layers, inputs)
    hidden, out = (old.hidden_size, new.hidden_size), (old.out_size, new.out_size)

    def widen(layer: int, name: str, array: jax.Array) -> jax.Array:
        if name == "w_hr":
            return _copied(_shared_out(array, *hidden), *out, axis=0)
        reads_output = name == "w_hh" or (name == "w_ih" and layer > 0)
        return _copied(_shared_out(array, *out) if reads_output else array, *hidden, axis=0)

    wide = [
        {
            direction: {name: widen(n, name, array) for name, array in parameters.items()}
            for direction, parameters in layer.items()
        }
        for n, layer in enumerate(layers)
    ]
    problem = dataclasses.replace(problem, architecture=architecture_of(wide))
    state = tuple(map(_copied, inputs.state, old.state_sizes, new.state_sizes))
    y, state = run(problem, wide, inputs._replace(state=state))
    state = tuple(map(resize_units, state, new.state_sizes, old.state_sizes))
    return Outputs(resize_units(y, new.out_size, old.out_size), state)


def _copied(array: jax.Array, old: int, new: int, axis: int = -1) -> jax.Array:
    """Lengthens each run of `old` units along an axis to `new`, by starting over."""
    if old == new:
        return array
    axis %= array.ndim
    before, after, runs = array.shape[:axis], array.shape[axis + 1 :], array.shape[axis] // old
    split = array.reshape(*before, runs, old, *after)
    rest = jax.lax.slice_in_dim(split, 0, new % old, axis=axis + 1)
    copies = jnp.concatenate([split] * (new // old) + [rest], axis + 1)
    return copies.reshape(*before, runs * new, *after)


def _shared_out(matrix: jax.Array, old: int, new: int) -> jax.Array:
    """Shares a matrix's columns out among `_copied` units.

    A half is exact, and only the tiniest layers have thirds.
    """
    counts = np.resize(np.bincount(np.arange(new) % old), (1, matrix.shape[1]))
    return _copied(matrix / counts.astype(matrix.dtype), old, new)
