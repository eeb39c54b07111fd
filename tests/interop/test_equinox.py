import jax
import jax.numpy as jnp
import pytest

import jax_cudnn as jc
from tests.interop.support import HIDDEN, INPUT, X, assert_close

eqx = pytest.importorskip("equinox")


def scan(cell, x, reverse):
    is_lstm = isinstance(cell, eqx.nn.LSTMCell)

    def step(state, x):
        state = cell(x, state)
        return state, state[0] if is_lstm else state

    zeros = jnp.zeros(HIDDEN)
    return jax.lax.scan(step, (zeros, zeros) if is_lstm else zeros, x, reverse=reverse)[1]


@pytest.mark.parametrize(("cell", "use_bias"), [("lstm", True), ("gru", True), ("gru", False)])
def test_a_bidirectional_stack(cell, use_bias):
    keys = iter(jax.random.split(jax.random.key(0), 4))
    make = getattr(eqx.nn, f"{cell.upper()}Cell")
    stack = [
        {d: make(size, HIDDEN, use_bias, key=next(keys)) for d in ("forward", "reverse")}
        for size in (INPUT, 2 * HIDDEN)
    ]
    y = X[0]
    for layer in stack:
        y = jnp.hstack([scan(each, y, d == "reverse") for d, each in layer.items()])
    assert_close(getattr(jc, cell)(jc.interop.from_equinox(stack), X[0])[0], y)


def test_what_is_no_stack_is_refused():
    cell = eqx.nn.GRUCell(HIDDEN, HIDDEN, key=jax.random.key(0))
    wider = eqx.nn.GRUCell(HIDDEN, 2 * HIDDEN, key=jax.random.key(0))
    for source, error, message in [
        ([], ValueError, "source is empty"),
        ([cell, wider], ValueError, r"source\[1\]\.weight_ih gives w_ih the shape \(24, 4\)"),
        ([cell, {"reverse": cell}], ValueError, r"directions \['reverse'\]"),
        ({"forward": [cell, cell], "reverse": [cell, cell]}, ValueError, "a single layer"),
        ([cell, eqx.nn.Identity()], TypeError, r"source\[1\] must be .*Identity"),
    ]:
        with pytest.raises(error, match=message):
            jc.interop.from_equinox(source)
