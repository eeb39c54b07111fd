"""`jax.vjp` keeps only what the backward pass reads."""

import jax
import pytest

import jax_cudnn as jc
from tests.checks import normal
from tests.rnn.cases import Case


def kept_sizes(function, *operands):
    pullback = jax.eval_shape(lambda *a: jax.vjp(function, *a)[1], *operands)
    return sorted(each.size for each in jax.tree.leaves(pullback))


@pytest.mark.parametrize(
    ("moving", "kept"), [("x", "w"), ("w", "x"), ("bias", None), ("residual", None)]
)
def test_convolution(moving, kept):
    shapes = {"x": (2, 9, 8), "w": (3, 8, 16), "bias": (16,), "residual": (2, 9, 16)}
    arrays = {name: normal(0, shape) for name, shape in shapes.items()}

    def layer(value):
        return jc.conv(**arrays | {moving: value}, implementation="cudnn")

    assert kept_sizes(layer, arrays[moving]) == ([arrays[kept].size] if kept else [])


@pytest.mark.parametrize("mode", ["lstm", "gru", "tanh"])
def test_a_frozen_fused_layer_keeps_neither_x_nor_its_biases(mode):
    case = Case(mode, steps=7, batch=(3,), inputs=5, hidden=8)
    weights, x, state = case.operands()
    parameters, steps = weights["layer_0"]["forward"], 7 * 3
    for_each_step = [steps * 8] + [steps * 32] * (mode != "tanh")  # a state, or one gate's sums
    expected = [parameters["w_ih"].size, parameters["w_hh"].size, *for_each_step]
    assert kept_sizes(lambda x: case.run("fused", weights, x, state)[0], x) == sorted(expected)
