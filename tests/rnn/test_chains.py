"""Layers that run side by side, and the kernel that finds matrices' gradients."""

import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jax_cudnn as jc
from jax_cudnn import _extension
from jax_cudnn._recurrence import device, matrices
from jax_cudnn._select.thresholds import Gradients
from tests.checks import (
    assert_close,
    assert_identical,
    check_against_reference,
    reference,
    run_python,
    with_gradients,
)
from tests.rnn.cases import BOTH, Case, on_fused
from tests.rnn.test_fused import with_resets
from tests.test_kernel_names import entry_points
from tests.transforms.test_lowering import handlers_in
from tests.transforms.test_residuals import kept_sizes

pytestmark = pytest.mark.skipif(
    _extension.why_unavailable() is not None, reason="the extension is not installed"
)
STACK = Case("lstm", 150, (5,), 24, 40, layers=3)


@pytest.fixture
def on_hopper():
    if not device.all_are_hopper():
        pytest.skip("only Hopper has these kernels")


def handlers(case, export=False):
    step = with_gradients(functools.partial(case.run, "fused"))
    if export:
        options = {"platforms": ["cuda"], "disabled_checks": jc.export_checks()}
        return handlers_in(jax.export.export(step, **options)(*case.operands()).mlir_module())
    return handlers_in(step.trace(*case.operands()).lower(lowering_platforms=("cuda",)).as_text())


def with_lengths(case):
    return case.but(lengths=np.random.default_rng(0).integers(0, case.steps + 1, case.batch))


CHAINS = {
    "plain": STACK,
    "time first": Case("gru", 131, (33,), 16, 128, layers=2).but(time_major=True),
    "one sequence": Case("gru", 700, (), 32, 64, layers=4, dtype="float16"),
    "reversed": dataclasses.replace(STACK, directions=BOTH[1:], dtype="bfloat16"),
    "odd input": Case("lstm", 100, (7,), 5, 100, layers=2, has_state=False),
    "dropout": with_lengths(with_resets(STACK)).but(dropout=0.25),
    "16-bit dropout": Case("gru", 97, (20,), 8, 200, 2, dtype="bfloat16").but(dropout=0.5),
    "a lone sum": Case("tanh", 120, (3,), 16, 136, layers=3, dtype="bfloat16"),
    "no biases": Case("lstm", 90, (40,), 8, 256, layers=3, biases=(), dtype="float16"),
    "two matmuls": Case("gru", 90, (6,), 16, 72, layers=2).but(reset_after=False),
    "more than fit": with_lengths(Case("lstm", 100, (32,), 8, 512, layers=3)),
    "deep": Case("gru", 200, (4,), 24, 24, layers=9).but(dropout=0.1),
}


@pytest.mark.long
@on_fused
@pytest.mark.parametrize("name", CHAINS)
def test_values_and_gradients(implementation, name):
    CHAINS[name].check(implementation)


@pytest.mark.parametrize("name", CHAINS)
def test_both_passes_run_side_by_side(on_hopper, name):
    assert handlers(CHAINS[name])["fused_chain"] >= 2


@pytest.mark.parametrize(
    "case",
    [
        STACK.but(precision="highest"),
        dataclasses.replace(STACK, steps=6),
        dataclasses.replace(STACK, batch=(4096,)),
        dataclasses.replace(STACK, directions=BOTH),
        dataclasses.replace(STACK, hidden=36, dtype="bfloat16"),
    ],
    ids=["highest", "short", "large batch", "both ways", "odd width"],
)
def test_layers_run_in_turn_where_they_must_or_gain_nothing(case):
    assert "fused_chain" not in handlers(case)


def test_an_exported_program_runs_on_any_gpu():
    assert set(handlers(CHAINS["time first"], export=True)) == {"fused_forward", "fused_backward"}


def test_a_gpu_without_wgmma_has_neither_kernel(monkeypatch):
    limits = [_extension.load().fused.Limits(**device.GPUS["A100"])]
    monkeypatch.setattr(device, "limits_or_h100", lambda: limits)
    case = dataclasses.replace(CHAINS["time first"], steps=132)
    assert set(handlers(case)) == {"fused_forward", "fused_backward"}


@on_fused
@pytest.mark.parametrize("moving", ["x", "layer_0", "layer_1", "layer_2"])
def test_only_some_gradients(implementation, moving):
    weights, x, state = STACK.operands()

    def run(name, value):
        if moving == "x":
            return STACK.run(name, weights, value, state)
        return STACK.run(name, weights | {moving: value}, x, state)

    check_against_reference(run, [weights.get(moving, x)], implementation, "tf32")


@on_fused
@pytest.mark.parametrize("moving", ["w_ih", "w_hh"])
def test_only_one_matrix_s_gradient(implementation, moving):
    case = dataclasses.replace(STACK, layers=1, dtype="float16")
    weights, x, state = case.operands()
    fixed = weights["layer_0"]["forward"]

    def run(name, matrix):
        return case.run(name, {"layer_0": {"forward": fixed | {moving: matrix}}}, x, state)

    check_against_reference(run, [fixed[moving]], implementation, "float16")


def test_a_stack_keeps_what_its_layers_would():
    weights, x, _ = STACK.operands()

    def in_turn(weights, x):
        for layer in weights.values():
            x = STACK.run("fused", {"layer_0": layer}, x)[0]
        return x

    as_one = kept_sizes(lambda *a: STACK.run("fused", *a)[0], weights, x)
    assert as_one == kept_sizes(in_turn, weights, x)


@on_fused
@pytest.mark.parametrize("transform", ["members", "examples", "jvp", "checkpoint"])
def test_transformations(implementation, transform):
    case = dataclasses.replace(STACK, layers=2, has_state=False)
    weights, x, _ = case.operands()

    def transformed(name, weights, x):
        def run(weights, x):
            return case.run(name, weights, x)[0]

        if transform == "members":
            return jax.vmap(run, (0, None))(jax.tree.map(lambda a: jnp.stack([a, -a]), weights), x)
        if transform == "examples":
            return jax.vmap(jax.grad(lambda *a: run(*a).sum()), (None, 0))(weights, x)
        if transform == "jvp":
            return jax.jvp(run, (weights, x), (weights, x))
        return jax.grad(lambda *a: jax.checkpoint(run)(*a).sum())(weights, x)

    expected = jax.jit(functools.partial(transformed, "xla"))(weights, x)
    assert_close(
        jax.jit(functools.partial(transformed, implementation))(weights, x), expected, 8e-3
    )


@pytest.mark.long
@pytest.mark.parametrize("implementation", ["fused-stand-in"], indirect=True)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch(implementation, axis_type):
    case = Case("lstm", 300, (16,), 16, 64, layers=2, has_state=False)
    weights, x, _ = case.operands()
    mesh = jax.make_mesh((2,), ("b",), (axis_type,), devices=jax.devices("cpu")[:2])

    def gradients(name):
        return jax.jit(jax.grad(lambda *a: (case.run(name, *a)[0] ** 2).sum(), (0, 1)))

    with jax.set_mesh(mesh):
        actual = gradients("fused")(
            weights, jax.device_put(x, NamedSharding(mesh, PartitionSpec("b")))
        )
    assert_close(actual, gradients("xla")(weights, x), 1e-4)


@pytest.mark.gpu
def test_a_layer_that_starts_over_with_other_scales():
    """Its state fades far below the fixed scale's range in mid-sequence, and then comes back."""
    case = Case("gru", 240, (20,), 128, 128, layers=3, biases=(), has_state=False)
    weights, x, _ = case.operands()
    x[::2, 50:200] *= np.float32(1e-12)
    step = with_gradients(functools.partial(case.run, "fused"))
    actual, expected = step(weights, x), reference(functools.partial(case.run, "xla"), weights, x)
    assert_close(actual, expected, "tf32")
    assert_close(actual[0][0][0, 190:200], expected[0][0][0, 190:200], "tf32")
    assert_identical([step(weights, x) for _ in range(5)], [actual] * 5)


@pytest.mark.gpu
def test_nan_stalls_nothing_and_stays_in_its_sequence():
    weights, x, state = STACK.operands()
    step = with_gradients(lambda x: STACK.run("fused", weights, x, state)[0])
    clean, (dclean,) = step(x)
    x[0, 20] = np.nan
    y, (dx,) = step(x)
    assert_identical((y[1:], dx[1:], y[0, :20]), (clean[1:], dclean[1:], clean[0, :20]))
    assert np.isnan(y[0, 20:]).all()


@pytest.mark.gpu
def test_a_gpu_with_room_for_only_some_of_the_kernels(on_hopper):
    """The solver takes it for ten times its size."""
    program = """
from jax_cudnn._recurrence import device
from tests.rnn.test_chains import Case, handlers
limits = device.GPUS["H100"]
device.GPUS["huge"] = limits | {"resident_clusters": [10 * n for n in limits["resident_clusters"]]}
device.pretend("huge")
case = Case("gru", 100, (64,), 16, 256, layers=4)
case.check("fused")
print(handlers(case)["fused_chain"])
"""
    assert run_python("-c", program).split() == ["2"]


@on_fused
@pytest.mark.parametrize(
    ("mode", "dtype", "inputs", "hidden", "directions", "tiling"),
    [
        ("lstm", "float32", 20, 100, BOTH, None),
        ("gru", "float32", 300, 136, BOTH[:1], None),
        ("lstm", "float32", 7, 64, BOTH[:1], None),
        ("lstm", "float32", 132, 72, BOTH, matrices.Tiling(128, 704)),
        ("lstm", "float32", 16, 52, BOTH[:1], matrices.Tiling(128, 2112)),
        ("gru", "float32", 64, 200, BOTH[1:], matrices.Tiling(64, 32)),
        ("tanh", "float32", 44, 260, BOTH[:1], matrices.Tiling(32, 160)),
        ("lstm", "bfloat16", 4, 100, BOTH, None),
        ("gru", "float16", 101, 136, BOTH[:1], None),
        ("gru", "bfloat16", 24, 72, BOTH[:1], matrices.Tiling(64, 64)),
        ("lstm", "float16", 132, 72, BOTH, matrices.Tiling(128, 704)),
        ("lstm", "bfloat16", 16, 52, BOTH[:1], matrices.Tiling(128, 2112)),
        ("tanh", "bfloat16", 44, 264, BOTH[1:], matrices.Tiling(32, 160)),
    ],
)
def test_the_matrices_gradients(
    implementation, on_hopper, monkeypatch, mode, dtype, inputs, hidden, directions, tiling
):
    case = Case(mode, 23, (91,), inputs, hidden, directions=directions, dtype=dtype)
    case = case.but(time_major=hidden > 99)
    monkeypatch.setattr(Gradients, "FEWEST_16_BIT_VALUES", 0)
    if tiling:
        monkeypatch.setattr(matrices.OnePass, "tiling", lambda *_: tiling)
    step = with_gradients(functools.partial(case.run, implementation))
    assert_identical(case.check(implementation), step(*case.operands()))
    with mock.patch.object(_extension, "call", wraps=_extension.call) as call:
        jax.clear_caches()
        jax.eval_shape(step, *case.operands())
    assert "fused_gradients" in [each.args[0] for each in call.call_args_list]


@pytest.mark.gpu
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_they_keep_float32_s_range(scale):
    case = Case("lstm", 30, (80,), 16, 64, has_state=False)
    weights, x, _ = case.operands()
    _, actual = with_gradients(functools.partial(case.run, "fused"), scale)(weights, x)
    _, expected = reference(functools.partial(case.run, "xla"), weights, x)
    assert_close(actual, jax.tree.map(lambda each: scale * each, expected), "tf32")


@pytest.mark.parametrize(
    "case",
    [STACK.but(precision="highest"), Case(), Case("lstm", 90, (40,), 512, 512, dtype="float16")],
)
def test_xla_takes_the_gradients_that_are_exact_or_small_or_wide_in_16_bits(case):
    assert "fused_gradients" not in handlers(case)


def test_all_their_kernels_compile(on_hopper, monkeypatch):
    sources = set()
    monkeypatch.setattr(device, "gpu_limits", lambda: [device._h100()])
    monkeypatch.setattr(device, "compile_ahead", lambda own, *_: sources.update(own))
    for name in ("time first", "16-bit dropout"):
        case = CHAINS[name]
        handlers(dataclasses.replace(case, steps=case.steps + 2))
    jax.clear_caches()  # of a lowering that compiled nothing
    names = {name for each in sources for name in entry_points(compiled(each))}
    passes = "forward_cluster", "backward_cluster", "bridge", "gradients"
    assert names == {f"recurrence_{name}" for name in passes}


def compiled(source):
    return _extension.load().jit.compile(source, "sm_90a")
