"""Emitted cells, compiled for the CPU and compared with JAX."""

import ctypes
import shutil
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn as jc
from jax_cudnn._recurrence.emit import emit_cell
from jax_cudnn._rnn import cells
from jax_cudnn._rnn.problem import Problem
from tests.checks import normal
from tests.rnn.cases import Case

HARNESS = """
#include <bit>
#include <cmath>
#define JC_CELL
float FromBits(unsigned bits) { return std::bit_cast<float>(bits); }
template <typename T> T Select(bool condition, T a, T b) { return condition ? a : b; }
float Abs(float x) { return std::abs(x); }
float Exp(float x) { return std::exp(x); }
float Log1p(float x) { return std::log1p(x); }
float Sigmoid(float x) { return 1 / (1 + std::exp(-x)); }
float Tanh(float x) { return std::tanh(x); }
%s
struct Unit {
  Cell::Sums sums;
  Cell::State old, dstate, state;
  Cell::Sums dsums;
  Cell::State dold;
};
extern "C" void run(Unit* units, int count) {
  for (Unit* unit = units; unit < units + count; ++unit) {
    Cell::Slopes slopes;
    Cell::Step(unit->sums, unit->old, unit->state);
    Cell::Linearize(unit->sums, unit->old, slopes);
    Cell::Transpose(slopes, unit->dstate, unit->dsums, unit->dold);
  }
}
"""


def built_in(mode, cell_clip=None, clip_nan=False):
    sizes = Case(mode).sizes
    problem = Problem(sizes, mode, None, None, None, True, cell_clip, clip_nan, 0.0, False)

    def step(sums, old):
        return cells.step(problem, sums, old[-1])

    return step, cells.SUM_COUNTS[sizes.cell], len(sizes.state_sizes)


@jax.custom_vjp
def spike(v):
    return jnp.float32(v > 1)


spike.defvjp(lambda v: (spike(v), v), lambda v, ds: (ds / (1 + abs(v - 1)) ** 2,))


def spiking(sums, old):
    v = 0.9 * old[1] + sums[0] - jax.lax.stop_gradient(old[0])
    return spike(v), v


def stabilised(sums, old):
    top = jnp.maximum(sums[0] + old[1], sums[1])
    return jnp.exp(sums[1] - top) * jax.nn.softplus(jnp.minimum(old[0], 1)), top


CELLS = {
    **{mode: built_in(mode) for mode in ("lstm", "gru", "tanh", "relu")},
    "clipped": built_in("lstm", (-0.5, np.inf)),
    "clipped, with NaN": built_in("lstm", (-0.5, 1.0), clip_nan=True),
    "spiking": (spiking, 1, 2),
    "stabilised": (stabilised, 2, 2),
}


@pytest.mark.skipif(shutil.which("c++") is None, reason="there is no C++ compiler")
@pytest.mark.parametrize(("step", "sums", "states"), CELLS.values(), ids=CELLS)
def test_values_and_gradients(tmp_path, step, sums, states):
    (tmp_path / "cell.cc").write_text(HARNESS % emit_cell(step, sums, states))
    command = ["c++", "-std=c++20", "-shared", "-fPIC", "cell.cc", "-o", "cell.so"]
    subprocess.run(command, cwd=tmp_path, check=True)

    # Ordinary values, and then ones that meet kinks, ties and NaN.
    operand_count = sums + 2 * states
    special = np.random.default_rng(0).choice(
        np.float32([0, 1, -0.5, -2, np.nan]), (400, operand_count)
    )
    operands = np.concatenate([normal(0, (200, operand_count)), special])
    units = np.ascontiguousarray(np.pad(operands, ((0, 0), (0, operand_count))))
    ctypes.CDLL(str(tmp_path / "cell.so")).run(units.ctypes.data_as(ctypes.c_void_p), len(units))

    def in_jax(row):
        state, pullback = jax.vjp(step, tuple(row[:sums]), tuple(row[sums:-states]))
        return jnp.stack(jax.tree.leaves((state, pullback(tuple(row[-states:])))))

    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.vmap(in_jax)(operands)
    np.testing.assert_allclose(units[:, operand_count:], expected, rtol=1e-5, atol=4e-6)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (jnp.sin, "the operation sin"),
        (lambda x: (x * jnp.arange(3.0)).sum(), "iota|scalars"),
        (lambda x: jnp.float32(jnp.float16(x)), "scalars, got float16"),
        (lambda x: x**9, "the operation integer_pow"),
        (lambda x: jax.lax.exp(x, accuracy=jax.lax.AccuracyMode.HIGHEST), "exp with accuracy"),
    ],
)
def test_what_is_not_understood_is_refused(function, message):
    with pytest.raises(jc.UnsupportedError, match=message):
        emit_cell(lambda sums, old: (function(sums[0]),), 1, 1)


def test_no_name_of_the_user_s_reaches_the_code():
    def secret(sums, old):
        return (jnp.tanh(sums[0]),)

    assert "secret" not in emit_cell(jax.jit(secret), 1, 1)
