import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn as jc
from tests.interop.support import HIDDEN, INPUT, assert_same, some_weights

DEEP = {"num_layers": 2, "bidirectional": True}


def test_the_layout_is_that_of_jax_experimental_rnn():
    rnn = pytest.importorskip("jax.experimental.rnn")
    weights = some_weights(**DEEP)
    unpacked = rnn.unpack_lstm_weights(jc.interop.to_flat(weights), INPUT, HIDDEN, 2, True)
    cells = [weights[f"layer_{n}"][d] for n in range(2) for d in ("forward", "reverse")]
    for name, arrays in zip(("w_ih", "w_hh", "b_ih", "b_hh"), unpacked, strict=True):
        assert_same([cell[name] for cell in cells], list(arrays.values()))


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float64])
@pytest.mark.parametrize(("cell", "options"), [("lstm", DEEP | {"proj_size": 2}), ("gru", {})])
def test_a_round_trip_is_exact(cell, options, dtype):
    weights = jax.tree.map(lambda a: a.astype(dtype), some_weights(cell, **options))
    flat = jc.interop.to_flat(weights)
    assert_same(jc.interop.from_flat(flat, cell, INPUT, HIDDEN, **options), weights)


def test_both_work_under_jit_and_grad():
    weights = some_weights("gru", **DEEP)
    split = functools.partial(
        jc.interop.from_flat, cell="gru", input_size=INPUT, hidden_size=HIDDEN, **DEEP
    )
    flat = jax.jit(jc.interop.to_flat)(weights)
    assert_same(jax.jit(split)(flat), weights)
    gradient = jax.jit(jax.grad(lambda f: (jc.interop.to_flat(split(f)) ** 2).sum() / 2))(flat)
    assert_same(gradient, flat)


def test_zeros_stand_for_absent_biases():
    flat = jc.interop.to_flat(some_weights("rnn", bias=False, dtype=jnp.bfloat16))
    assert_same(flat[HIDDEN * (INPUT + HIDDEN) :], np.zeros(2 * HIDDEN, jnp.bfloat16))


def test_a_buffer_of_the_wrong_size_is_refused():
    with pytest.raises(ValueError, match=r"shape \(36,\) for cell='rnn'.* got \(35,\)"):
        jc.interop.from_flat(np.zeros(35, np.float32), "rnn", INPUT, HIDDEN)
