"""Runs a stack at larger sizes that suit the hardware better."""

import dataclasses
from collections.abc import Callable, Sequence

import jax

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
    """Adds idle units to a stack without dropout. Their weights are all zero."""
    old = architecture_of(layers)
    new = widened(old, multiple)
    if new == old:
        return run(dataclasses.replace(problem, architecture=old), layers, inputs)
    hidden, out = (old.hidden_size, new.hidden_size), (old.out_size, new.out_size)

    def widen(layer: int, name: str, array: jax.Array) -> jax.Array:
        if name == "w_hr":
            return resize_units(resize_units(array, *hidden), *out, axis=0)
        reads_output = name == "w_hh" or (name == "w_ih" and layer > 0)
        return resize_units(resize_units(array, *out) if reads_output else array, *hidden, axis=0)

    wide = [
        {
            direction: {name: widen(n, name, array) for name, array in each.items()}
            for direction, each in layer.items()
        }
        for n, layer in enumerate(layers)
    ]
    problem = dataclasses.replace(problem, architecture=architecture_of(wide))
    state = tuple(map(resize_units, inputs.state, old.state_sizes, new.state_sizes))
    y, state = run(problem, wide, inputs._replace(state=state))
    state = tuple(map(resize_units, state, new.state_sizes, old.state_sizes))
    return Outputs(resize_units(y, new.out_size, old.out_size), state)
