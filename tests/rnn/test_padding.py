"""`lengths`, `mask` and `resets`."""

import itertools

import jax
import numpy as np
import pytest

import jax_cudnn as jc
from tests.checks import assert_close, assert_identical, with_gradients
from tests.rnn.cases import BOTH, MODES, ON_FUSED, Case, on_all, run_alone

with_resets = pytest.mark.parametrize("implementation", ["xla", *ON_FUSED], indirect=True)


def assert_equals_each_alone(case, implementation, valid):
    weights, x, state = case.operands()
    y, final = jax.device_get(case.run(implementation, weights, x, state))
    assert not y[~valid].any()
    for row, steps in enumerate(valid):
        actual = y[row][steps], jax.tree.map(lambda array, row=row: array[:, row], final)
        assert_close(
            actual, run_alone(case, weights, x, state, row, steps), case.tolerance(implementation)
        )


@pytest.mark.parametrize("lengths", [[5, 0, 3], [0, 0, 0], [2, 4, 1]])
@pytest.mark.parametrize("mode", MODES)
@on_all
def test_lengths(implementation, mode, lengths):
    dtype = "float16" if (mode, implementation) == ("relu", "fused") else "float32"
    case = Case(mode, steps=5, directions=BOTH, dtype=dtype, options={"lengths": np.array(lengths)})
    (y, final), (_, dx, _) = jax.device_get(case.check(implementation))
    padding = np.arange(5) >= np.array(lengths)[:, None]
    assert not y[padding].any() and not dx[padding].any()
    unstarted = jax.tree.map(lambda a: a[:, padding[:, 0]], (final, case.operands()[2]))
    assert_identical(*unstarted)


@on_all
def test_unsorted_lengths_equal_each_sequence_alone(implementation):
    lengths = np.random.default_rng(0).choice([1, 4, 6], 16)
    case = Case(batch=(16,), layers=2, directions=BOTH, options={"lengths": lengths})
    assert_equals_each_alone(case, implementation, np.arange(6) < lengths[:, None])


@pytest.mark.parametrize("mode", ["lstm", "gru"])
@on_all
def test_left_padding_and_gaps_equal_each_sequence_alone(implementation, mode):
    mask = np.array([[0, 0, 1, 1, 1, 1], [1, 0, 1, 1, 0, 1], [0, 0, 0, 0, 0, 1]], bool)
    case = Case(mode, layers=2, directions=BOTH, options={"mask": mask})
    assert_equals_each_alone(case, implementation, mask)


@pytest.mark.parametrize("filler", [np.nan, np.inf])
@on_all
def test_what_lies_in_the_padding_reaches_nothing(implementation, filler):
    lengths = np.array([6, 2, 4])
    case = Case(layers=2, directions=BOTH, options={"lengths": lengths})
    weights, x, state = case.operands()
    longer = np.pad(x, ((0, 0), (0, 5), (0, 0)))
    longer[np.arange(11) >= lengths[:, None]] = filler

    def first_steps(*operands):
        y, final = case.run(implementation, *operands)
        return y[:, :6], final

    results, (dweights, dx, dstate) = with_gradients(first_steps)(weights, longer, state)
    expected = with_gradients(first_steps)(weights, x, state)
    assert_close((results, (dweights, dx[:, :6], dstate)), expected, case.tolerance(implementation))
    assert not dx[:, 6:].any()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@on_all
def test_a_relu_state_does_not_overflow_in_the_padding(implementation, dtype):
    if (dtype, implementation) == ("float32", "fused"):
        dtype = "bfloat16"
    case = Case("relu", steps=500, directions=BOTH, dtype=dtype, options={"lengths": [2, 2, 2]})
    weights, x, state = case.operands()
    for parameters in weights["layer_0"].values():
        parameters["w_hh"] = np.full_like(parameters["w_hh"], 1.5)

    def first_steps(weights, x):
        y, final = case.run(implementation, weights, x, state)
        return y[:, :2], final

    results, (dweights, dx) = with_gradients(first_steps)(weights, x)
    expected = with_gradients(first_steps)(weights, x[:, :2])
    assert_close((results, (dweights, dx[:, :2])), expected, dtype)


@on_all
def test_traced_lengths_are_clamped(implementation):
    case = Case(directions=BOTH)
    run = jax.jit(lambda lengths: case.run(implementation, *case.operands(), lengths=lengths))
    assert_identical(run(np.array([-3, 99, 2], np.int8)), run(np.array([0, 6, 2], np.int8)))


@pytest.mark.parametrize("mode", ["lstm", "gru"])
@with_resets
def test_resets_separate_packed_sequences(implementation, mode):
    resets = np.array([[0, 0, 1, 0, 1, 0, 0], [1, 0, 0, 0, 0, 1, 1], [0, 1, 0, 1, 1, 0, 0]], bool)
    mask = np.array([[1, 1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1, 0], [0, 1, 0, 0, 1, 1, 1]], bool)
    case = Case(mode, steps=7, directions=BOTH)
    weights, x, state = case.operands()
    y, final = jax.device_get(case.run(implementation, weights, x, state, resets=resets, mask=mask))
    for row in range(3):
        steps = np.flatnonzero(mask[row])
        starts = [0, *(i for i in np.flatnonzero(resets[row, steps]) if i), len(steps)]
        for start, end in itertools.pairwise(starts):
            keeps = np.array([start == 0 and not resets[row, steps[0]], end == len(steps)])
            own_state = jax.tree.map(lambda a, keeps=keeps: a * keeps[:, None, None], state)
            alone, last = run_alone(case, weights, x, own_state, row, steps[start:end])
            assert_close(y[row, steps[start:end]], alone, case.tolerance(implementation))
            for actual, expected in zip(*map(jax.tree.leaves, (final, last)), strict=True):
                for direction in np.flatnonzero([end == len(steps), start == 0]):
                    assert_close(
                        actual[direction, row], expected[direction], case.tolerance(implementation)
                    )


@with_resets
def test_no_gradient_or_nan_crosses_a_reset(implementation):
    case = Case(directions=BOTH, options={"resets": np.tile(np.arange(6) == 3, (3, 1))})
    weights, x, _ = case.operands()
    for own, other in itertools.permutations([slice(0, 3), slice(3, 6)]):
        poisoned = x.copy()
        poisoned[:, other] = np.nan
        episode = with_gradients(lambda x, own=own: case.run(implementation, weights, x)[0][:, own])
        (y, (dx,)), (clean_y, (clean_dx,)) = episode(poisoned), episode(x)
        assert_identical((y, dx[:, own]), (clean_y, clean_dx[:, own]))
        assert not clean_dx[:, other].any()


@on_all
def test_a_nan_state_that_is_never_used_reaches_no_gradient(implementation):
    case = Case("gru", options={"mask": np.array([[0] * 6, [0, 1, 1, 1, 1, 1], [1] * 6], bool)})
    weights, x, h = case.operands()
    h[:, 0] = np.nan
    if implementation != "cudnn":
        case, h[:, 1] = case.but(resets=np.tile(np.arange(6) == 1, (3, 1))), np.nan
    results = with_gradients(lambda *a: case.run(implementation, *a)[0])(weights, x, h)
    assert all(np.isfinite(each).all() for each in jax.tree.leaves(results))


def test_cudnn_refuses_resets():
    case = Case(options={"resets": np.zeros((3, 6), bool)})
    with pytest.raises(jc.UnsupportedError, match="resets"):
        case.run("cudnn", *case.operands())
