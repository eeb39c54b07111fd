"""What only the fused kernels have: tilings, scaling in float32, and their bounds on error."""

import dataclasses

import jax
import numpy as np
import pytest

import jax_cudnn as jc
from jax_cudnn import _extension
from jax_cudnn._rnn.kernels import reserve_words
from jax_cudnn._rnn.problem import Problem
from tests.checks import (
    assert_close,
    assert_identical,
    check_against_reference,
    reference,
    with_gradients,
)
from tests.rnn.cases import BOTH, MODES, Case, on_fused, random_case

DTYPES = ("float32", "bfloat16", "float16")
_ALL_TILINGS = [] if _extension.why_unavailable() else _extension.load().fused_tilings()
TILINGS = [(hidden, name) for name, hidden, *_ in _ALL_TILINGS]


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
    sizes = {"hidden": max(case.hidden, 4), "inputs": max(case.inputs, 3), "proj_size": None}
    case = dataclasses.replace(case, mode=mode, dtype=DTYPES[seed % 3], options=options, **sizes)
    return with_resets(case) if seed % 4 else case


@pytest.mark.gpu
@pytest.mark.parametrize(("hidden", "tiling"), TILINGS)
@pytest.mark.parametrize("mode", MODES[:3])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_kernel(dtype, mode, hidden, tiling):
    # Each tiling meets its full size, a last block that is not full, and blocks with no units.
    hidden -= (0, 4, hidden // 3)[(DTYPES.index(dtype) + MODES.index(mode)) % 3]
    options = {"tuning": jc.Tuning(algorithm=tiling), "lengths": np.arange(19) % 8}
    case = Case(mode, 7, (19,), 8, hidden, directions=BOTH, dtype=dtype, options=options)
    with_resets(case).check("fused")


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "hidden", "tiling"), [(n, *each) for n, each in enumerate(TILINGS)])
def test_every_tiling_clips(n, hidden, tiling):
    # Every c is far inside or outside the bounds, so that rounding moves none across.
    options = {"tuning": jc.Tuning(algorithm=tiling), "cell_clip": (-9.0, 0.5)}
    case = Case("lstm", 5, (19,), 8, hidden, dtype=DTYPES[n % 3], has_state=False, options=options)
    weights, x, _ = case.operands()
    i, _, g, _ = weights["layer_0"]["forward"]["b_ih"].reshape(4, hidden)
    i[:], g[::2], g[1::2] = 6, 6, -6
    check_against_reference(case.run, (weights, x), "fused", case.tolerance("fused"))


def errors(case, implementation, expected, scale):
    """The relative error of each result and gradient, with all cotangents times `scale`."""
    actual = with_gradients(lambda *a: case.run(implementation, *a), scale)(*case.operands())
    actual = actual[0], jax.tree.map(lambda array: np.float64(array) / scale, actual[1])
    pairs = zip(*map(jax.tree.leaves, (actual, expected)), strict=True)
    return np.array([np.linalg.norm(np.float64(a) - b) / np.linalg.norm(b) for a, b in pairs])


@pytest.mark.gpu
@pytest.mark.parametrize(("steps", "hidden"), [(2048, 64), (50, 256)])
@pytest.mark.parametrize("mode", MODES[:3])
@pytest.mark.parametrize("dtype", DTYPES)
def test_errors_are_within_twice_those_of_cudnn(dtype, mode, steps, hidden):
    # The standard algorithm is cuDNN's TF32 path, and the one that stays in bfloat16.
    case = Case(mode, steps, (32,), 64, hidden, dtype=dtype, options={"precision": None})
    on_cudnn = case.but(tuning=jc.Tuning(algorithm="standard"))
    expected = reference(lambda *operands: case.run("xla", *operands), *case.operands())
    # About 1e-12 and 1e12, as powers of two, so that bfloat16 holds the cotangents exactly.
    for scale in (1.0,) if dtype == "float16" else (1.0, 2.0**-40, 2.0**40):
        ours, theirs = (
            errors(case, "fused", expected, scale),
            errors(on_cudnn, "cudnn", expected, scale),
        )
        print(f"{dtype} {mode} {steps} {scale}: at most {max(ours / theirs):.2f} of cuDNN's error")
        np.testing.assert_array_less(ours, 2 * theirs)


@on_fused
def test_float32_keeps_its_range(implementation):
    """Weights and states far outside float16's range, and a gradient that fades to nearly 0."""
    case = Case("gru", steps=4, hidden=32, biases=())
    weights, x, h = case.operands()
    for weight_scale, state_scale in ((1e-7, 1e7), (1e-9, 1.0)):
        scaled = jax.tree.map(np.copy, weights)
        scaled["layer_0"]["forward"]["w_hh"] *= np.float32(weight_scale)
        operands = scaled, x, h * np.float32(state_scale)
        actual = with_gradients(lambda *a: case.run(implementation, *a))(*operands)
        assert_close(actual, reference(lambda *a: case.run("xla", *a), *operands), "tf32")

    case = Case("tanh", steps=8, hidden=32)
    operands = case.operands()
    operands[0]["layer_0"]["forward"]["w_hh"] *= np.float32(0.01)
    _, (*_, dh) = with_gradients(lambda *a: case.run(implementation, *a)[1])(*operands)
    _, (*_, expected) = reference(lambda *a: case.run("xla", *a)[1], *operands)
    assert 0 < abs(expected).max() < 1e-12
    assert_close(dh, expected, "tf32")


@on_fused
@pytest.mark.parametrize("mode", MODES[:3])
def test_a_reset_forgets_a_huge_state(implementation, mode):
    case = Case(mode, hidden=32).but(resets=np.broadcast_to(np.arange(6) == 0, (3, 6)))
    weights, x, state = case.operands()
    huge = jax.tree.map(lambda array: array * np.float32(1e20), state)
    assert_close(*(case.run(implementation, weights, x, each) for each in (huge, state)))


@on_fused
@pytest.mark.parametrize("mode", MODES[:2])
def test_gradients_fade_through_a_gate_that_bfloat16_would_round_to_1(implementation, mode):
    case = Case(mode, steps=400, hidden=16, dtype="bfloat16", biases=("b_ih",))
    weights, x, state = case.operands()
    parameters = weights["layer_0"]["forward"]
    parameters["w_ih"][:] = parameters["w_hh"][:] = 0
    parameters["b_ih"][16:32] = 6.5  # the LSTM's f, and the GRU's z

    def memory(implementation):
        return lambda *operands: jax.tree.leaves(case.run(implementation, *operands)[1])[-1]

    _, (*_, actual) = with_gradients(memory(implementation))(weights, x, state)
    _, (*_, expected) = reference(memory("xla"), weights, x, state)
    assert_close(actual, expected, "bfloat16")


@on_fused
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_relu(implementation, dtype):
    # Whole numbers keep the sums exact, and the half keeps them off the kink.
    case = Case("relu", steps=3, inputs=2, hidden=4, dtype=dtype, biases=("b_ih",), has_state=False)
    weights, x, _ = jax.tree.map(np.sign, case.operands())
    parameters = weights["layer_0"]["forward"]
    parameters["b_ih"], parameters["w_hh"] = parameters["b_ih"] / 2, parameters["w_hh"] * 2
    operands = jax.tree.map(lambda array: array.astype(x.dtype), (weights, x))
    actual = with_gradients(lambda *a: case.run(implementation, *a))(*operands)
    assert_close(actual, reference(lambda *a: case.run("xla", *a), *operands), dtype)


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
@pytest.mark.parametrize("hidden", [100, 128, 300])
def test_what_is_kept_is_within_a_fifth_of_cudnn_s_reserve(mode, layers, hidden):
    case = Case(mode, steps=500, batch=(64,), hidden=hidden, layers=layers, has_state=False)
    weights, x, _ = case.operands()
    y, pullback = jax.eval_shape(
        lambda *a: jax.vjp(lambda *b: case.run("fused", *b)[0], *a), weights, x
    )
    kept = sum(a.size for a in jax.tree.leaves(pullback) if a.size >= y.size)
    kept -= y.size * (mode == "tanh")  # cuDNN too needs y, beside its reserve
    problem = Problem(case.sizes, mode, x.dtype, None, None, True, None, False, 0.0, False)
    assert 0 < kept <= 1.2 * 64 * reserve_words(problem, 500)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case(hidden=513), "hidden size up to"),
        (Case(proj_size=4), "no projection"),
        (Case(dtype="float64"), "no float64"),
        (Case().but(precision="highest"), "not 'highest'"),
        (Case("relu"), "bounded state"),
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
    with pytest.raises(jc.UnsupportedError, match=f"cluster_1x64x4.*got '{tiling}'"):
        case.run("fused", *case.operands())
