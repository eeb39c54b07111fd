"""What only the fused kernels have: tilings, what they keep, and what they refuse."""

import dataclasses

import jax
import numpy as np
import pytest

import jax_cudnn as jc
from jax_cudnn import _extension
from jax_cudnn._recurrence import Layer, device
from jax_cudnn._rnn import cells
from jax_cudnn._rnn.as_recurrence import matmul_shapes
from jax_cudnn._rnn.cudnn.kernels import reserve_words
from jax_cudnn._rnn.problem import Problem
from jax_cudnn._rnn.widening import widened
from tests.checks import (
    assert_close,
    assert_identical,
    check_against_reference,
    on_cpu_in_float64,
    reference,
    with_gradients,
)
from tests.rnn.cases import BOTH, MODES, Case, on_fused, random_case

DTYPES = ("float32", "bfloat16", "float16")
SAMPLE_TILINGS = [
    f"cluster_{sizes}"
    for sizes in (
        *("1x32x8", "1x64x4", "1x64x8", "4x32x4", "1x128x4", "2x64x16", "8x32x4"),
        *("4x64x4", "4x64x8", "4x64x16", "16x32x4", "16x32x8", "16x32x16"),
    )
]


def tilings_of(case):
    is_exact = case.options.get("precision") == "highest"
    if _extension.why_unavailable():
        return {}
    sizes = widened(case.sizes, device.UNIT_ALIGNMENT)
    cell = cells.WITH_ONE_STATE.get(case.mode) or cells.lstm(is_projected=bool(case.proj_size))
    cell = dataclasses.replace(cell, is_exact=cell.is_exact or is_exact)
    shapes = matmul_shapes(cell, sizes)
    return device.tilings(Layer.of(cell, np.dtype(case.dtype), sizes.hidden_size, shapes))


WITH_ONE_MATMUL = [each for each in cells.WITH_ONE_STATE.values() if len(each.matmuls) == 1]
# The clusters for a cell of 4 gates, and so for each of those, and their largest sizes.
TILINGS = {name: n for name, n in tilings_of(Case(hidden=4)).items() if name.startswith("cluster")}


def units_of(tiling):
    if tiling not in TILINGS:
        pytest.skip("this GPU has no such cluster")
    return TILINGS[tiling]


def with_resets(case):
    return case.but(resets=np.random.default_rng(case.seed).random(case.step_shape) < 0.2)


@on_fused
@pytest.mark.parametrize("seed", range(24))
def test_random_problem(implementation, seed):
    random_fused_case(seed).check(implementation)


def random_fused_case(seed):
    """Without the kinks, which only the exact dtypes can be compared across."""
    case = random_case(seed)
    options = {name: value for name, value in case.options.items() if name != "cell_clip"}
    mode = "tanh" if case.mode == "relu" else case.mode
    sizes = {"hidden": max(case.hidden, 4), "inputs": max(case.inputs, 3)}
    sizes["proj_size"] = case.proj_size and max(case.proj_size, 4)
    case = dataclasses.replace(case, mode=mode, dtype=DTYPES[seed % 3], options=options, **sizes)
    return with_resets(case) if seed % 4 else case


@pytest.mark.gpu
@pytest.mark.parametrize("tiling", SAMPLE_TILINGS)
@pytest.mark.parametrize("mode", MODES[:3])
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_kind_of_cluster(dtype, mode, tiling):
    check_tiling(dtype, mode, tiling, has_flags=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "tiling"), list(enumerate(TILINGS)))
def test_every_tiling(n, tiling):
    check_tiling(DTYPES[n % 3], MODES[n // 3 % 3], tiling, has_flags=n % 2)


def check_tiling(dtype, mode, tiling, has_flags):
    # A tiling meets its full size, a last block that is not full, and blocks with no units.
    hidden = units_of(tiling)
    hidden -= (0, 4, hidden // 3)[(DTYPES.index(dtype) + MODES.index(mode)) % 3]
    case = Case(mode, 7, (19,), 8, hidden, directions=BOTH, dtype=dtype)
    case = case.but(tuning=jc.Tuning(algorithm=tiling))
    (with_resets(case).but(lengths=np.arange(19) % 8) if has_flags else case).check("fused")


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "tiling"), list(enumerate(SAMPLE_TILINGS)))
def test_each_kind_of_cluster_clips(n, tiling):
    hidden = units_of(tiling)
    # Every c is far inside or outside the bounds, so that rounding moves none across.
    options = {"tuning": jc.Tuning(algorithm=tiling), "cell_clip": (-9.0, 0.5)}
    case = Case("lstm", 5, (19,), 8, hidden, dtype=DTYPES[n % 3], has_state=False, options=options)
    weights, x, _ = case.operands()
    i, _, g, _ = weights["layer_0"]["forward"]["b_ih"].reshape(4, hidden)
    i[:], g[::2], g[1::2] = 6, 6, -6
    check_against_reference(case.run, (weights, x), "fused", case.tolerance("fused"))


@on_fused
@pytest.mark.parametrize("dtype", DTYPES)
def test_relu(implementation, dtype):
    # Whole numbers keep the sums exact, and the half keeps them off the kink.
    case = Case("relu", steps=3, inputs=2, hidden=4, dtype=dtype, biases=("b_ih",), has_state=False)
    weights, x, _ = jax.tree.map(np.sign, case.operands())
    parameters = weights["layer_0"]["forward"]
    parameters["b_ih"], parameters["w_hh"] = parameters["b_ih"] / 2, parameters["w_hh"] * 2
    operands = jax.tree.map(lambda array: array.astype(x.dtype), (weights, x))
    actual = with_gradients(lambda *a: case.run(implementation, *a))(*operands)
    assert_close(
        actual, reference(lambda *a: case.run("xla", *a), *operands), case.tolerance("fused")
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("mode", "dtype", "tiling"),
    [
        ("lstm", "float32", "cluster_16x32x8"),
        ("gru", "bfloat16", "cluster_4x64x16"),
        ("tanh", "float16", "cluster_1x32x16"),
        ("lstm", "float32", "cluster_1x64x8"),
    ],
)
def test_each_example_of_a_cluster_gets_its_own_gradients(mode, dtype, tiling):
    units_of(tiling)
    case = Case(mode, 5, (19,), 4, 32, directions=BOTH, dtype=dtype, has_state=False)
    case = case.but(tuning=jc.Tuning(algorithm=tiling))

    def per_example(name, weights, x):
        gradient = jax.grad(lambda *a: (case.run(name, *a)[0] ** 2).sum())
        return jax.jit(jax.vmap(gradient, (None, 0)))(weights, x)

    operands = case.operands()[:2]
    with on_cpu_in_float64():
        expected = jax.device_get(per_example("xla", *jax.tree.map(np.float64, operands)))
    assert_close(per_example("fused", *operands), expected, case.tolerance("fused"))


@pytest.mark.gpu
def test_results_repeat_bit_for_bit_over_several_waves():
    case = Case(steps=30, batch=(300,), hidden=400, directions=BOTH)
    step = with_gradients(lambda *operands: case.run("fused", *operands))
    first, *others = (step(*case.operands()) for _ in range(3))
    assert_identical(others, [first, first])
    expected = with_gradients(lambda *operands: case.run("cudnn", *operands))(*case.operands())
    assert_close(first, expected, "tf32")


@pytest.mark.parametrize(
    ("mode", "layers"), [*((mode, 1) for mode in MODES[:3]), ("lstm", 3), ("gru", 3)]
)
@pytest.mark.parametrize("hidden", [100, 128, 300, 520, 2048])
def test_what_is_kept_is_within_a_fifth_of_cudnn_s_reserve(mode, layers, hidden):
    case = Case(mode, steps=500, batch=(64,), hidden=hidden, layers=layers, has_state=False)
    weights, x, _ = case.operands()
    y, pullback = jax.eval_shape(
        lambda *a: jax.vjp(lambda *b: case.run("fused", *b)[0], *a), weights, x
    )
    kept = sum(a.size for a in jax.tree.leaves(pullback) if a.size >= y.size)
    kept -= y.size * (mode == "tanh")  # cuDNN keeps y instead of the sums, beside its reserve
    problem = Problem(case.sizes, mode, x.dtype, None, None, True, None, False, 0.0, False)
    assert 0 < kept <= 1.2 * 64 * reserve_words(problem, 500)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case(dtype="float64"), "no float64"),
        (Case().but(precision="BF16_BF16_F32"), "can't honour"),
        (Case().but(tuning=jc.Tuning(algorithm="standard")), "is cuDNN's"),
    ],
)
def test_refusals_give_the_reason(x64, case, message):
    with pytest.raises(jc.UnsupportedError, match=message):
        case.run("fused", *case.operands())


@pytest.mark.skipif(not TILINGS, reason="the extension is not installed")
@pytest.mark.parametrize("tiling", ["cluster_bogus", "cluster_1x32x8"])
def test_a_tiling_must_exist_and_hold_the_hidden_size(tiling):
    case = Case(hidden=64).but(tuning=jc.Tuning(algorithm=tiling))
    with pytest.raises(jc.UnsupportedError, match=f"smallest tilings.*got '{tiling}'"):
        case.run("fused", *case.operands())


@pytest.mark.skipif(not TILINGS, reason="the extension is not installed")
@pytest.mark.parametrize("hidden", [2400, 100_000])
def test_a_layer_too_wide_for_the_chip_is_refused_with_the_limit(hidden):
    weights = jax.eval_shape(lambda: jc.init_weights(jax.random.key(0), "lstm", 1, hidden))
    with pytest.raises(jc.UnsupportedError, match=r"hidden size up to \d+"):
        jax.eval_shape(lambda w: jc.lstm(w, np.ones((2, 1)), implementation="fused"), weights)
