"""The suite of loops that could lose needs a GPU to run, so these check all that doesn't."""

import jax
import pytest
from jax.extend.core import jaxprs_in_params

from benchmarks.loops import print_half, promises
from benchmarks.loops.program import HALVES
from benchmarks.loops.programs import LOOPS
from benchmarks.loops.promises import MIB

STOCK = {"ms": 1.0, "scratch_bytes": 100 * MIB, "longer_scratch_bytes": 100 * MIB, "compile_s": 2.0}


def steps_in(jaxpr):
    """Every scan's length, and its product with those of the scans inside it."""
    found = set()
    for equation in jaxpr.eqns:
        inner = {n for each in jaxprs_in_params(equation.params) for n in steps_in(each)}
        if equation.primitive.name == "scan":
            inner = {equation.params["length"] * n for n in {1, *inner}}
        found |= inner
    return found


@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_a_program_traces_with_the_steps_that_it_is_given(loop):
    for steps in (loop.steps, 3):
        program = loop.program(steps)
        assert all(isinstance(a, jax.ShapeDtypeStruct) for a in jax.tree.leaves(program.arguments))
        assert steps in steps_in(jax.make_jaxpr(program.step())(*program.arguments).jaxpr)


@pytest.mark.parametrize("half", HALVES)
def test_a_half_has_every_kind_of_loop(half):
    loops = [each for each in LOOPS.values() if each.half == half]
    assert len(loops) >= max(15, 0.45 * len(LOOPS))
    assert {each.kind for each in loops} == {each.kind for each in LOOPS.values()}
    assert {each.program().mode for each in loops} == {"inference", "training"}
    assert any(each.steps > 100 and all(each.steps % n for n in range(2, 101)) for each in loops)


@pytest.mark.parametrize(
    ("name", "expected"), [("monte_carlo", True), ("gae_unrolled", False), ("remat_lstm", False)]
)
def test_only_inference_with_fixed_results_is_tried_longer(name, expected):
    assert LOOPS[name].needs_no_more_memory_when_longer() == expected


@pytest.mark.parametrize(
    ("change", "broken"),
    [
        ({"ms": 1.14, "compile_s": 7.9}, set()),
        ({"scratch_bytes": 405 * MIB, "longer_scratch_bytes": 405 * MIB}, set()),
        ({"ms": 1.16}, {"time"}),
        ({"compile_s": 8.1}, {"compiling"}),
        ({"scratch_bytes": 407 * MIB}, {"memory"}),
        ({"longer_scratch_bytes": 200 * MIB}, {"level"}),
        ({"longer_scratch_bytes": 407 * MIB}, {"memory", "level"}),
    ],
)
def test_each_bound_is_judged_alone(change, broken):
    verdicts = promises.kept(STOCK, STOCK | change)
    assert {name for name, holds in verdicts.items() if not holds} == broken


def test_a_loop_that_failed_counts_as_broken(capsys):
    good = {"stock": STOCK, "accelerated": STOCK, "kept": promises.kept(STOCK, STOCK)}
    print_half("fitting", {"good": good, "hungry": {"error": "RESOURCE_EXHAUSTED"}})
    printed = capsys.readouterr().out
    assert "1 of 2 loops keep every promise" in printed
    assert "hungry failed: RESOURCE_EXHAUSTED" in printed
