"""Emitted cells, compiled for the CPU and compared with JAX."""

import ctypes
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jax_cudnn as jc
from jax_cudnn._recurrence import Cell, Point
from jax_cudnn._recurrence.codegen.emit import emit_cell
from jax_cudnn._rnn import cells
from tests.checks import normal, on_cpu_in_float64
from tests.recurrence.on_host import compiled, needs_compiler

HARNESS = """
%s
struct Unit {
  float sums[Cell::kSums], old[Cell::kStates], dstate[Cell::kStates], state[Cell::kStates];
  float dsums[Cell::kSums], dold[Cell::kStates];
};
extern "C" void run(Unit* units, int count) {
  for (Unit* unit = units; unit < units + count; ++unit) {
    Cell::Point at = {};
    Cell::Stepped dto = {};
    for (int n = 0; n < Cell::kSums; ++n) at.sums[n] = unit->sums[n];
    for (int n = 0; n < Cell::kStates; ++n)
      at.old[n] = unit->old[n], dto.state[n] = unit->dstate[n];
    Cell::Stepped to = Cell::Step(at);
    // Each operand is checked as a term of the first state.
    for (int s = 0; s < Cell::kStages; ++s)
      to.state[0] += to.operands[s], dto.operands[s] = dto.state[0];
    Cell::Slopes slopes;
    Cell::Held held;
    Cell::Linearize(at, slopes);
    Cell::Point dat = Cell::Transpose(slopes, dto, held);
    Cell::TransposeFirst(held, dto, dat);
    for (int n = 0; n < Cell::kSums; ++n) unit->dsums[n] = dat.sums[n];
    for (int n = 0; n < Cell::kStates; ++n)
      unit->state[n] = to.state[n], unit->dold[n] = dat.old[n];
  }
}
"""


def cell_of(step, sums=1, states=1, name="test"):
    def with_output(at, _):
        state = step(at.sums, at.old)
        return state, state[:1]

    return Cell(name, with_output, sums, (), (0.0,) * states)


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
    **cells.WITH_ONE_STATE,
    "lstm": cells.lstm(),
    "clipped": cells.lstm((-0.5, np.inf)),
    "clipped, with NaN": cells.lstm((-0.5, 1.0), True),
    "projected": cells.lstm(is_projected=True),
    "spiking": cell_of(spiking, 1, 2),
    "stabilised": cell_of(stabilised, 2, 2),
}

pytestmark = needs_compiler


def in_cpp(cell, rows):
    """From rows of the sums, old states and their gradients, to the states and all gradients."""
    units = np.ascontiguousarray(np.pad(rows, ((0, 0), (0, rows.shape[1]))))
    library = compiled(HARNESS % emit_cell(cell).source)
    library.run(units.ctypes.data_as(ctypes.c_void_p), len(units))
    return units[:, rows.shape[1] :]


def in_jax(cell, rows):
    sums, states = cell.sum_count, cell.state_count

    def step(*point):
        operands, (first, *others), _ = cell.stepped(Point(*point))
        return sum(jax.tree.leaves(operands), first), *others

    def one(row):
        state, pullback = jax.vjp(step, tuple(row[:sums]), tuple(row[sums:-states]))
        return jnp.stack(jax.tree.leaves((state, pullback(tuple(row[-states:])))))

    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(jax.vmap(one))(rows)


@pytest.mark.parametrize("cell", CELLS.values(), ids=CELLS)
def test_values_and_gradients(cell):
    # Ordinary values, and then ones that meet kinks, ties and NaN.
    count = cell.sum_count + 2 * cell.state_count
    special = np.random.default_rng(0).choice(np.float32([0, 1, -0.5, -2, np.nan]), (400, count))
    rows = np.concatenate([normal(0, (200, count)), special])
    np.testing.assert_allclose(in_cpp(cell, rows), in_jax(cell, rows), 1e-5, 4e-6)


@pytest.mark.parametrize("function", [jax.nn.sigmoid, jax.jit(lambda x: jnp.tanh(x / 2))])
def test_slopes_keep_their_digits_in_the_tails(function):
    cell = cell_of(lambda sums, _: (function(sums[0]),))
    sums = np.float32([*range(-20, 21, 4), -1e30, 1e30, -np.inf, np.inf])
    rows = np.stack([sums, np.ones_like(sums), np.ones_like(sums)], axis=1)
    with on_cpu_in_float64():
        expected = in_jax(cell, np.float64(rows))
    np.testing.assert_allclose(in_cpp(cell, rows), expected, rtol=1e-5, atol=1e-15)


@pytest.mark.parametrize(("name", "count"), [("lstm", 6), ("gru", 5), ("tanh", 1)])
def test_a_waiting_thread_holds_one_slope_for_each_gradient_that_it_finds(name, count):
    assert emit_cell(CELLS[name]).source.count("= ComputeNow(") == count


def test_settings_of_jax_s_change_nothing():
    cell = cells.lstm((-1.0, 2.0))
    with jax.enable_x64(), jax.disable_jit(), jax.numpy_dtype_promotion("strict"):
        assert "Sigmoid" in emit_cell.__wrapped__(dataclasses.replace(cell)).source


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("name", CELLS)
def test_nor_does_a_mesh(name, kind):
    sources = []

    def emit_anew():
        sources.append(emit_cell.__wrapped__(dataclasses.replace(CELLS[name])))

    emit_anew()
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices("cpu")[:2])):
        emit_anew()
        jax.shard_map(emit_anew, in_specs=(), out_specs=None)()
    assert sources == sources[:1] * 3


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (jax.lax.lgamma, "the operation lgamma"),
        (lambda x: (x * jnp.arange(3.0)).sum(), "iota|scalars"),
        (lambda x: jnp.float32(x.astype(jnp.float8_e5m2)), "values of type float8"),
        (lambda x: jnp.float32(jnp.int32(x) // 2), "on ints"),
        (lambda x: jax.lax.exp(x, accuracy=jax.lax.AccuracyMode.HIGHEST), "exp with accuracy"),
    ],
)
def test_what_is_not_understood_is_refused(function, message):
    with pytest.raises(jc.UnsupportedError, match=message):
        emit_cell(cell_of(lambda sums, old: (function(sums[0]),)))


def test_no_name_of_the_user_s_reaches_the_code():
    def secret(sums, old):
        return (jnp.tanh(sums[0]),)

    assert "secret" not in emit_cell(cell_of(jax.jit(secret), name="secret")).source
