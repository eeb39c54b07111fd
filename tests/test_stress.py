"""The stress tools' problems and verdicts, mostly on the stand-in."""

import jax
import numpy as np
import pytest

from stress import linear, steps, sweep
from stress.jobs import EXCUSED, excuses_too_many
from stress.judge import ORDINARY, Problem, Trial, judge
from stress.soak import programs
from tests.tiled.conftest import _running

on_the_stand_in = pytest.mark.parametrize("implementation", ["default"], indirect=True)


@on_the_stand_in
@pytest.mark.parametrize("turn", range(3, 10))
def test_a_problem_of_each_kind(implementation, turn):
    assert sweep.check(2000 + turn) == ("passed", "")


@on_the_stand_in
@pytest.mark.parametrize("n", range(3))
def test_the_soak_s_programs_match_their_answers(implementation, n):
    program = programs.numbered(n)
    program.check()
    with pytest.raises(AssertionError, match="relative error"):
        program._replace(expected=program.expected * 1.01).check()


@on_the_stand_in
@pytest.mark.parametrize("number", [2001, 2008, 2015, 2080])
def test_a_linear_recurrence_of_each_kind(implementation, number):
    assert linear.check(number) == ("passed", "")


@pytest.mark.gpu
@pytest.mark.parametrize("number", range(3000, 3016))
def test_linear_recurrences_on_the_kernels(number):
    assert linear.check(number, most_states=20_000) == ("passed", "")


@pytest.mark.parametrize("number", [12, 13, 22, 15], ids=steps.kind_of)
def test_a_whole_step_of_each_kind(number):
    with _running("on-host"):
        assert steps.check(number) == ("passed", "")


@pytest.mark.filterwarnings("ignore:jax_cudnn.accelerate speeds up none")
def test_a_whole_step_that_is_declined_fails(monkeypatch):
    monkeypatch.setattr("jax_cudnn._generic.kernel.MOST_ARRAYS", 0)
    with _running("stand-in"):
        verdict, report = steps.check(12)
    assert verdict == "failed" and "it runs as" in report


def verdict_on(ours, plain=(0, 0), name="fused", x=(3.0, 1.0), trial="extreme"):
    """Two results, each `x[0] - x[1]`, with these relative errors below float64."""

    def run(implementation, x):
        errors = (0, 0) if x.dtype == np.float64 else plain if implementation == "xla" else ours
        exact = x[0] - x[1]
        return [exact + jax.lax.stop_gradient(exact * error) for error in errors]

    return judge(Problem("made up", run, [Trial(trial, (np.float32(x),))], "tf32"), name)[0]


@on_the_stand_in
@pytest.mark.parametrize(
    ("arguments", "verdict"),
    [
        ({"ours": (0.003, 0)}, "passed"),
        ({"ours": (0.01, 0)}, "failed"),
        ({"ours": (0.01, 0), "plain": (0.008, 0)}, "beyond the dtype"),
        ({"ours": (0.01, 0), "plain": (0, 0.008)}, "failed"),
        ({"ours": (0.01, 0.01), "plain": (0, 0.008)}, "failed"),
        ({"ours": (0.1, 0), "plain": (0.008, 0)}, "failed"),
        ({"ours": (0.1, 0), "plain": (1, 0)}, "failed"),
        ({"ours": (np.nan, 0), "plain": (np.nan, 0)}, "failed"),
        ({"ours": (0, 0), "plain": (0.008, 0), "name": "xla"}, "failed"),
        ({"ours": (0.01, 0), "x": (101, 100)}, "beyond the dtype"),
        ({"ours": (0.01, 0), "x": (101, 100), "trial": ORDINARY}, "failed"),
        ({"ours": (0.5, 0), "x": (10_001, 10_000)}, "failed"),
    ],
)
def test_a_miss_is_excused_only_by_its_own_array_s_rounding(implementation, arguments, verdict):
    assert verdict_on(**arguments) == verdict


@on_the_stand_in
@pytest.mark.parametrize(
    ("errors", "verdict"),
    [
        ((0.09, 0), EXCUSED),  # one rounding of the first one's terms is 201 / 2048
        ((0.11, 0), "failed"),
        ((0, 0.01), "failed"),  # the second has no large terms of its own
        ((np.nan, 0), "failed"),
    ],
)
def test_one_rounding_of_an_element_s_terms_is_excused(implementation, errors, verdict):
    def run(name, x):
        return x[:, 0] - x[:, 1] + (np.float32(errors) if name == "fused" else 0)

    names = "['results']", "['inference']"
    terms = dict.fromkeys(names, lambda operands, _: np.abs(operands[0]).sum(1))
    trial = Trial(ORDINARY, (np.float32([[101, 100], [1, 0]]),))
    assert judge(Problem("made up", run, [trial], "tf32", terms=terms), "fused")[0] == verdict


@on_the_stand_in
def test_a_gradient_whose_terms_cancel(implementation):
    verdict, report = sweep.check(2438)
    assert verdict == EXCUSED and "roundings of its terms" in report


@on_the_stand_in
@pytest.mark.parametrize(
    ("count", "most", "is_too_many"), [(4, 2, False), (9, 1, True), (2, 1, False)]
)
def test_the_number_of_excuses_is_limited(implementation, capsys, count, most, is_too_many):
    verdicts = {7: EXCUSED, 3: EXCUSED, 4: "passed", 5: "passed"}
    assert excuses_too_many(verdicts, most, count) == is_too_many
    assert capsys.readouterr().out.endswith(": 3 7\n")
