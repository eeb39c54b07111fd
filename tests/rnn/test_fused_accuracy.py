"""The fused kernels' bounds on error, at saturated gates and at extreme scales.

docs/limits.md states the same bounds.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn as jc
from tests.checks import assert_close, reference, with_gradients
from tests.rnn.cases import MODES, Case, on_fused
from tests.rnn.test_fused import DTYPES, SAMPLE_TILINGS, units_of


def errors(case, implementation, operands, expected, scale=1.0):
    """The relative error of each result and gradient, with all cotangents times `scale`."""
    actual = with_gradients(lambda *a: case.run(implementation, *a), scale)(*operands)
    actual = actual[0], jax.tree.map(lambda array: np.float64(array) / scale, actual[1])
    pairs = zip(*map(jax.tree.leaves, (actual, expected)), strict=True)
    return np.array([np.linalg.norm(np.float64(a) - b) / np.linalg.norm(b) for a, b in pairs])


@pytest.mark.gpu
@pytest.mark.parametrize(("steps", "hidden"), [(2048, 64), (50, 256), (20, 640)])
@pytest.mark.parametrize("mode", MODES[:3])
@pytest.mark.parametrize("dtype", DTYPES)
def test_errors_are_within_one_and_a_half_times_cudnn_s(dtype, mode, steps, hidden):
    # The standard algorithm is cuDNN's TF32 path, and the one that stays in bfloat16.
    case = Case(mode, steps, (32,), 64, hidden, dtype=dtype, options={"precision": None})
    on_cudnn = case.but(tuning=jc.Tuning(algorithm="standard"))
    expected = reference(lambda *operands: case.run("xla", *operands), *case.operands())
    # About 1e-12 and 1e12, as powers of two, so that bfloat16 holds the cotangents exactly.
    for scale in (1.0,) if dtype == "float16" else (1.0, 2.0**-40, 2.0**40):
        ours, theirs = (
            errors(case, "fused", case.operands(), expected, scale),
            errors(on_cudnn, "cudnn", case.operands(), expected, scale),
        )
        print(f"{dtype} {mode} {steps} {scale}: at most {max(ours / theirs):.2f} of cuDNN's error")
        np.testing.assert_array_less(ours, 1.5 * theirs)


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


def check_each_gate(implementation, case, operands, tolerance):
    actual = with_gradients(lambda *a: case.run(implementation, *a))(*operands)
    expected = reference(lambda *a: case.run("xla", *a), *operands)
    assert_close(actual, expected, tolerance, gate_allowance=1)


GATES = [("lstm", 0), ("lstm", 1), ("lstm", 2), ("lstm", 3), ("gru", 0), ("gru", 1), ("gru", 2)]


@pytest.mark.gpu
@pytest.mark.parametrize(("mode", "gate"), [*GATES, ("tanh", 0)])
@pytest.mark.parametrize(
    ("dtype", "biases", "tolerance"), [("float32", (-16, -10, 7), 3e-3), ("bfloat16", (7,), 3e-2)]
)
def test_a_saturated_gate_keeps_its_gradient(mode, gate, dtype, biases, tolerance):
    case = Case(mode, 20, (16,), 16, 32, dtype=dtype).but(precision=None)
    is_tanh = mode == "tanh" or gate == 2
    for bias in biases:
        operands = case.operands()
        # A tanh saturates twice as fast. At -16, float64 has too few digits to check it.
        value = bias / 2 if is_tanh and bias < 0 else bias
        operands[0]["layer_0"]["forward"]["b_ih"][32 * gate : 32 * gate + 32] = value
        check_each_gate("fused", case, operands, tolerance)


@pytest.mark.parametrize("name", ["b_ih", "b_hh"])
@pytest.mark.parametrize("mode", ["lstm", "tanh"])
@on_fused
def test_a_bias_cancels_the_input_s_mean_before_any_rounding(implementation, mode, name):
    case = Case(mode, 10, (8,), 16, 32, dtype="bfloat16", biases=(name,))
    weights, x, state = case.operands()
    parameters = weights["layer_0"]["forward"]
    parameters[name] = -30 * np.float32(parameters["w_ih"]).sum(axis=1)
    operands = weights, (np.float32(x) + 30).astype(x.dtype), state
    check_each_gate(implementation, case, operands, 1.5e-2)


@on_fused
def test_a_bias_that_cancels_the_state_s_mean_loses_no_more_than_in_plain_jax(implementation):
    case = Case("tanh", 3, (8,), 16, 32, dtype="bfloat16", biases=("b_hh",))
    weights, x, h = case.operands()
    p, h = weights["layer_0"]["forward"], (np.float32(h) + 30).astype(h.dtype)
    p["b_hh"] = (-30 * np.float32(p["w_hh"]).sum(axis=1)).astype(x.dtype)
    expected = reference(lambda *a: case.run("xla", *a)[0], weights, x, h)[0][:, 0]
    plain = jnp.tanh(jnp.dot(x[:, 0], p["w_ih"].T) + (jnp.dot(h[0], p["w_hh"].T) + p["b_hh"]))
    ours = case.run(implementation, weights, x, h)[0][:, 0]
    assert abs(np.float64(ours) - expected).max() <= 2 * abs(np.float64(plain) - expected).max()


@on_fused
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_gradient_that_cancels_is_within_one_rounding_of_its_terms(implementation, dtype):
    case = Case("lstm", 1, (), 3, 32, dtype=dtype)
    weights, x, state = case.operands()
    parameters, x = weights["layer_0"]["forward"], np.zeros_like(x)  # so w_ih moves no gate

    def exact():
        _, (dweights, dx, _) = reference(lambda *a: case.run("xla", *a), weights, x, state)
        return dweights["layer_0"]["forward"]["b_ih"], dx

    dgates, dx = exact()
    parameters["w_ih"] -= (np.outer(dgates, dx) / (dgates @ dgates)).astype(x.dtype)
    _, expected = exact()
    _, (_, actual, _) = with_gradients(lambda *a: case.run(implementation, *a))(weights, x, state)
    rounding = float(jnp.finfo(dtype).eps) / 2 * (abs(dgates) @ abs(np.float64(parameters["w_ih"])))
    np.testing.assert_array_less(abs(expected[0]), rounding)
    np.testing.assert_array_less(abs(np.float64(actual) - expected)[0], rounding)


@on_fused
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_infinite_bias_shuts_a_gate(implementation, dtype):
    case = Case(dtype=dtype)
    operands = case.operands()
    operands[0]["layer_0"]["forward"]["b_ih"][8:16] = -np.inf
    check_each_gate(implementation, case, operands, case.tolerance("fused"))


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "tiling"), list(enumerate([*SAMPLE_TILINGS, "cluster_3x32x4"])))
def test_float32_keeps_its_digits_when_all_is_tiny(n, tiling):
    case = Case(MODES[n % 3], 9, (5,), 8, units_of(tiling) - n % 2 * 4, biases=(), has_state=False)
    weights, x, _ = case.operands()
    case = case.but(tuning=jc.Tuning(algorithm=tiling))
    check_each_gate("fused", case, (weights, x * np.float32(1e-11)), 3e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["lstm", "gru", "relu"])
def test_each_sequence_and_step_has_a_scale_of_its_own(mode):
    case = Case(mode, 30, (7,), 8, 200, biases=(), has_state=False)
    weights, x, _ = case.operands()
    scales = np.float32([1, 1e-20, 1e-9, 1, 1e20 if mode == "relu" else 1, 1e-3, 1])[:, None, None]
    x *= scales
    x[-1, 1:] = 0  # it fades through the whole range of the usual scale
    weights["layer_0"]["forward"]["w_hh"] /= 2
    y = case.run("fused", weights, x)[0]
    expected = reference(lambda *a: case.run("xla", *a)[0], weights, x)[0]
    largest = abs(expected).max(axis=-1, keepdims=True)
    assert largest[-1, -1] < 1e-6
    assert_close(y[:-1] / largest[:-1], (expected / largest)[:-1], 3e-3)
    assert_close(y[-1] / largest[-1], (expected / largest)[-1], 1e-2)  # its errors compound


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES[:2])
def test_a_memory_of_10_000_steps(mode):
    case = Case(mode, 10_000, (4,), 8, 32, biases=("b_ih",)).but(precision=None)
    operands = case.operands()
    # The chrono initialisation, whose gates are within 1e-4 of 1.
    gates = operands[0]["layer_0"]["forward"]["b_ih"].reshape(-1, 32)
    gates[1] = np.log(np.random.default_rng(0).uniform(1, 9999, 32))
    gates[0] = -gates[1] if mode == "lstm" else gates[0]
    expected = reference(lambda *a: case.run("xla", *a), *operands)
    on_cudnn = case.but(tuning=jc.Tuning(algorithm="standard"))
    ours = errors(case, "fused", operands, expected)
    theirs = errors(on_cudnn, "cudnn", operands, expected)
    print(f"{mode}: {ours}, {theirs}")
    np.testing.assert_array_less(ours, 2 * theirs)
