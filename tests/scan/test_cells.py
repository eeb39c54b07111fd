"""Each kind of cell against `jax.lax.scan` in float64, and loops that are none."""

import functools

import jax
import pytest

import jax_cudnn as jc
from stress.cells import random_loop
from tests import stand_in
from tests.accelerate.support import kernels_of
from tests.checks import assert_close
from tests.scan.bodies import CELLS, NOT_CELLS, fused


@pytest.mark.parametrize("name", CELLS)
def test_values_and_gradients(name, tolerance):
    infer, operands, expected = CELLS[name].check(tolerance, reverse=len(name) % 2 == 1)
    assert_close(infer(*operands), expected, tolerance)


@pytest.mark.parametrize("seed", range(12))
def test_random_cells(seed, tolerance):
    random_loop(seed).check(tolerance, steps=5, reverse=seed % 3 == 0)


def test_random_loops_that_are_no_cells_are_right_too(tolerance):
    for seed in range(12):
        random_loop(seed, is_twisted=True).check(tolerance, steps=5)


REFUSED = [name for name, (_, reason) in NOT_CELLS.items() if reason]


@pytest.mark.parametrize("name", [name for name in NOT_CELLS if name not in REFUSED])
def test_what_is_no_plain_cell_is_fused_all_the_same(name, tolerance):
    ours, operands, _ = NOT_CELLS[name][0].check(tolerance)
    assert kernels_of(ours, *operands)


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_cause_and_the_line(name):
    loop, reason = NOT_CELLS[name]
    with pytest.raises(jc.UnsupportedError, match=rf"({reason}).*bodies.py:\d+"):
        jax.eval_shape(functools.partial(loop.run, fused), *loop.operands())


@pytest.mark.parametrize("implementation", ["default"], indirect=True)
@pytest.mark.parametrize("name", REFUSED)
def test_the_default_is_then_jax_s_own_scan(name, implementation):
    loop, _ = NOT_CELLS[name]
    ours, plain = (
        jax.make_jaxpr(functools.partial(loop.run, scan, unroll=3))(*loop.operands())
        for scan in (jc.lax.scan, jax.lax.scan)
    )
    assert str(ours) == str(plain)


@pytest.mark.parametrize("name", list(CELLS)[::3])
def test_the_scans_that_stand_in_for_the_kernels(name):
    with stand_in.installed():
        CELLS[name].check(1e-4)
