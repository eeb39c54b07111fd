"""What only cuDNN has: algorithms, plans and graph replay."""

import concurrent.futures
import dataclasses

import jax
import numpy as np
import pytest

import jax_cudnn as jc
from jax_cudnn import _extension
from jax_cudnn._rnn.cudnn.kernels import ALGORITHMS
from tests.checks import assert_close, assert_identical, reference, with_gradients
from tests.rnn.cases import BOTH, MODES, Case

pytestmark = pytest.mark.gpu

STANDARD = jc.Tuning(algorithm="standard")


def compiled(case):
    return with_gradients(lambda *operands: case.run("cudnn", *operands))


def plans_for(case):
    return [plan for plan in jc.plans() if f" input={case.inputs} " in plan.problem]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("mode", MODES)
def test_named_algorithm(mode, algorithm):
    case = Case(mode, steps=9, batch=(4,), inputs=23, hidden=32, layers=2, directions=BOTH)
    case.but(tuning=jc.Tuning(algorithm=algorithm)).check("cudnn")
    assert plans_for(case)[-1].algorithm == algorithm


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_named_algorithm_with_lengths_and_clipping(algorithm):
    options = {"lengths": [6, 1, 3], "cell_clip": (-0.5, 0.5)}
    case = Case(hidden=32, directions=BOTH, options=options)
    case.but(tuning=jc.Tuning(algorithm=algorithm)).check("cudnn")


def test_the_search_takes_the_fastest_and_times_once():
    case = Case(steps=80, inputs=29, hidden=64).but(precision=None)
    for _ in range(2):
        jax.block_until_ready(compiled(case)(*case.operands()))
    (plan,) = plans_for(case)
    assert len(plan.candidates) == 3
    assert plan.algorithm == min(plan.candidates, key=plan.candidates.get)


@pytest.mark.parametrize("tuning", [jc.Tuning(search="heuristic"), jc.Tuning(deterministic=True)])
def test_other_searches_time_nothing(tuning):
    case = Case(steps=20, inputs=31, hidden=64, options={"tuning": tuning, "precision": None})
    case.check("cudnn")
    assert [plan.candidates for plan in plans_for(case)[-2:]] == [{}, {}]


def test_highest_precision_avoids_the_approximate_tanh():
    case = Case(steps=20, inputs=37, hidden=32)
    expected = reference(lambda *operands: case.run("xla", *operands), *case.operands())
    assert_close(compiled(case)(*case.operands())[0], expected[0], 2e-6)
    assert plans_for(case)[-1].algorithm == "standard"


def test_new_lengths_need_no_new_plan():
    case = Case(inputs=130, directions=BOTH)
    run = jax.jit(lambda lengths: case.run("cudnn", *case.operands(), lengths=lengths))
    jax.block_until_ready(run(np.array([6, 6, 6])))
    before = jc.plans()
    jax.block_until_ready(run(np.array([1, 0, 4])))
    assert jc.plans() == before


def test_replays_match_plain_launches_at_new_addresses():
    case = Case(steps=12, hidden=24, layers=2, directions=BOTH, options={"tuning": STANDARD})
    step, batches = compiled(case), [dataclasses.replace(case, seed=n).operands() for n in range(4)]
    replayed = jax.block_until_ready([step(*batch) for batch in batches])
    assert 0 < _extension.load().arena_bytes() <= 2 << 30
    jc.set_arena_limit(0)
    try:
        plain = jax.block_until_ready([step(*batch) for batch in batches])
        assert _extension.load().arena_bytes() == 0
    finally:
        jc.set_arena_limit(2 << 30)
    assert_identical(replayed, plain)


def test_eight_threads_get_what_they_get_alone():
    cases = [
        Case(MODES[n % 4], steps=8 + n, hidden=16 + 40 * (n // 4), seed=n).but(tuning=STANDARD)
        for n in range(8)
    ]

    def repeat(case):
        step, operands = compiled(case), case.operands()
        return jax.device_get([step(*operands) for _ in range(20)])

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        together = list(pool.map(repeat, cases))
    for case, results in zip(cases, together, strict=True):
        assert_identical(results, [compiled(case)(*case.operands())] * 20)


@pytest.mark.parametrize(
    ("tuning", "message"),
    [
        (jc.Tuning(algorithm="persist_small_h"), "cudnn.* failed: CUDNN_STATUS.*hidden=704"),
        (jc.Tuning(workspace_limit=0), "workspace_limit is 0 bytes.*hidden=704"),
    ],
)
def test_a_failure_is_an_exception_and_the_process_goes_on(tuning, message):
    case = Case(hidden=704, options={"tuning": tuning})
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"(?s){message}"):
        jax.block_until_ready(case.run("cudnn", *case.operands()))
    Case().check("cudnn")
