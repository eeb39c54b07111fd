"""The ways of running an RNN that only `implementation=None` takes."""

import dataclasses

import jax
import numpy as np
import pytest

import jax_cudnn as jc
from jax_cudnn._select import rnns
from tests import stand_in
from tests.checks import assert_close, reference, with_gradients
from tests.rnn.cases import BOTH, Case, random_case
from tests.rnn.test_fused import with_resets

on_default = pytest.mark.parametrize(
    "implementation", ["default", pytest.param(None, marks=pytest.mark.gpu)], indirect=True
)


@pytest.fixture
def prefer(monkeypatch):
    return lambda name: monkeypatch.setattr(rnns, "fastest_first", lambda *_: [name])


@on_default
@pytest.mark.parametrize("seed", range(16))
def test_the_loop_on_a_random_problem(implementation, prefer, seed):
    prefer("loop")
    case = random_case(seed)
    (with_resets(case) if seed % 3 else case).check(implementation)


@on_default
def test_the_loop_with_a_projection_to_second_order(implementation, prefer):
    prefer("loop")
    case = Case(directions=BOTH, proj_size=3).but(
        lengths=np.array([6, 0, 4]), cell_clip=(-0.4, 0.6)
    )

    def tangents(name):
        return lambda *a: jax.jvp(lambda *b: with_resets(case).run(name, *b), a, a)

    operands = case.operands()
    assert_close(
        with_gradients(tangents(implementation))(*operands), reference(tangents("xla"), *operands)
    )


@on_default
def test_no_nan_crosses_a_reset_or_padding_in_the_loop(implementation, prefer):
    prefer("loop")
    case = Case().but(
        resets=np.broadcast_to(np.arange(6) == 0, (3, 6)), lengths=np.array([6, 2, 4])
    )
    weights, x, state = case.operands()
    poisoned = np.where(np.arange(6)[:, None] < case.options["lengths"][:, None, None], x, np.nan)
    step = with_gradients(lambda *a: case.run(implementation, *a))
    assert_close(
        step(weights, poisoned, jax.tree.map(lambda a: a * np.nan, state)), step(weights, x, state)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["lstm", "gru", "tanh"])
@pytest.mark.parametrize("scans_forward", [False, True])
def test_a_kernel_and_a_scan_read_what_the_other_kept(monkeypatch, prefer, mode, scans_forward):
    prefer("fused")
    which = "Forward" if scans_forward else "Backward"
    monkeypatch.setattr(f"jax_cudnn._recurrence.passes.{which}.runs_as_reference", lambda *_: True)
    case = Case(mode, inputs=9 + scans_forward, hidden=12 + 4 * scans_forward, directions=BOTH)
    with_resets(case).but(precision=None, lengths=np.array([6, 0, 4])).check(None)


def total(case, name):
    return lambda weights, x: (case.run(name, weights, x)[0] ** 2).sum()


@on_default
@pytest.mark.parametrize("axes", [(None, 0), (0, None), (0, 0)], ids=str)
def test_a_vmap_that_jit_hid_from_the_choice_does_not_loop_over_cudnn(implementation, prefer, axes):
    prefer("cudnn")
    case = Case(layers=2, proj_size=3)
    operands = [
        jax.tree.map(lambda a, axis=axis: a if axis is None else np.stack([a, -a, a / 2] * 3), each)
        for each, axis in zip(case.operands(), axes, strict=False)
    ]

    def mapped(name):
        return jax.jit(jax.vmap(jax.jit(jax.value_and_grad(total(case, name), (0, 1))), axes))

    stand_in.calls.clear()
    program = mapped(implementation).lower(*operands)
    assert "cudnn_rnn" not in program.as_text() and not stand_in.calls
    assert_close(program.compile()(*operands), mapped("xla")(*operands), 1e-4)


@on_default
def test_one_example_s_pullback_works_outside_its_vmap(implementation, prefer):
    prefer("cudnn")
    case = Case()
    weights, x, _ = case.operands()
    forward = jax.jit(lambda x: jax.vjp(total(case, implementation), weights, x)[1])
    pullback = jax.tree.map(lambda each: each[2], jax.vmap(forward)(x))
    assert_close(pullback(np.float32(1)), jax.grad(total(case, "xla"), (0, 1))(weights, x[2]), 1e-4)


def test_per_example_gradients_of_the_input_alone_are_one_batch(implementation):
    case = Case()
    weights, x, _ = case.operands()
    actual = jax.jit(jax.vmap(jax.grad(total(case, implementation), 1), (None, 0)))(weights, x)
    if stand_in.calls and implementation == "cudnn":
        assert {shapes[1][1] for handler, shapes in stand_in.calls if "rnn" in handler} == {3}
    assert_close(actual, jax.grad(total(case, "xla"), 1)(weights, x), 1e-4)


def test_a_batch_that_cudnn_would_overflow_on_runs_in_parts(implementation, monkeypatch):
    monkeypatch.setattr("jax_cudnn._rnn.cudnn.kernels.largest_batch", lambda *_: 3)
    case = Case(steps=5, batch=(8,), hidden=7, layers=2, directions=BOTH)
    stand_in.calls.clear()
    case.check(implementation)
    assert {shapes[1][1] for _, shapes in stand_in.calls} in (set(), {2, 3})


@pytest.mark.parametrize("implementation", ["stand-in"], indirect=True)
def test_cudnn_never_sums_a_gradient_over_too_many_positions(implementation):
    case = Case("tanh", inputs=1, hidden=1, has_state=False)
    weights, x = case.operands()[0], jax.ShapeDtypeStruct((2**20, 1024, 1), "float32")
    jax.jit(jax.grad(total(case, implementation))).lower(weights, x)
    assert {shapes[1] for _, shapes in stand_in.calls} == {(1024, 2**16, 1)}


@pytest.mark.parametrize("dtype", ["int32", "uint8", "float32"])
def test_any_number_but_zero_is_true(dtype):
    case, flags = Case(), np.random.default_rng(0).integers(0, 3, (2, 3, 6))
    numbers = dict(zip(("mask", "resets"), flags.astype(dtype), strict=True))
    booleans = {name: each != 0 for name, each in numbers.items()}
    assert_close(*(case.run(None, *case.operands(), **each) for each in (numbers, booleans)), 0)


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (Case().but(resets=np.zeros((3, 6), bool)), "resets"),
        (dataclasses.replace(Case(), proj_size=8), "narrower"),
    ],
)
@pytest.mark.parametrize("implementation", ["xla", "default"], indirect=True)
def test_the_standard_algorithm_is_dropped_with_a_warning(implementation, case, reason):
    with pytest.warns(RuntimeWarning, match=f"algorithm='standard'.*{reason}"):
        actual = case.run(None, *case.operands(), tuning=jc.Tuning(algorithm="standard"))
    assert_close(actual, case.run("xla", *case.operands()))
