"""Large layers move fewer bytes: they multiply a narrow input themselves, and share gradients."""

import dataclasses
import functools
import re

import jax
import numpy as np
import pytest

import jax_cudnn as jc
from jax_cudnn import _extension
from tests.checks import assert_close, assert_identical, reference, with_gradients
from tests.rnn.cases import BOTH, Case, on_fused
from tests.rnn.test_grid import padded
from tests.rnn.test_stints import check_with_faint_sequences, overfull

pytestmark = pytest.mark.skipif(
    _extension.why_unavailable() is not None, reason="the extension is not installed"
)


def for_cuda(function, *operands):
    return jax.jit(function).trace(*operands).lower(lowering_platforms=("cuda",)).as_text()


def feeds_in(function, *operands):
    return len(re.findall(r"\bfeed_inputs = [1-9]", for_cuda(function, *operands)))


def gradient_planes(function, *operands):
    """How many values the one backward pass writes for each unit at each step."""
    (call,) = re.findall("fused_backward.*", for_cuda(function, *operands))
    (hidden,) = re.findall(r"hidden = (\d+)", call)
    widths = re.findall(r"<(?:\d+x){4,}(\d+)x", call.rpartition("->")[2])
    return sum(map(int, widths)) // int(hidden)


def tiled(tiling, *arguments, **fields):
    return Case(*arguments, **fields).but(tuning=jc.Tuning(algorithm=f"cluster_{tiling}"))


FED = {
    "one input": tiled("1x32x4", "lstm", 9, (5,), 1, 20),
    "exact, two groups": tiled("2x64x16", "gru", 9, (21,), 11, 100, directions=BOTH),
    "tf32": tiled("4x64x8", "lstm", 9, (11,), 32, 256).but(time_major=True),
    "part of a run": padded(tiled("1x128x4", "lstm", 9, (19,), 37, 128, directions=BOTH)),
    "wide cluster": padded(tiled("12x32x8", "gru", 9, (9,), 72, 372, dtype="bfloat16")),
    "bfloat16": tiled("2x64x16", "lstm", 9, (35,), 64, 128, directions=BOTH, dtype="bfloat16"),
    "float16": tiled("3x32x4", "gru", 9, (6,), 3, 72, directions=BOTH[1:], dtype="float16"),
    "a lone sum": tiled("1x128x4", "tanh", 9, (3,), 20, 96, dtype="bfloat16", biases=()),
    "projected": tiled("2x32x8", "lstm", 9, (10,), 24, 64, proj_size=24),
    "dropout": Case("gru", 9, (2, 3), 7, 40, layers=2).but(dropout=0.25),
    "one pass": padded(Case("gru", 23, (91,), 20, 200, directions=BOTH)),
    "one pass in 16 bits": Case("gru", 23, (91,), 20, 200, dtype="bfloat16"),
    "one step": Case("lstm", 1, (3,), 24, 40),
}


@on_fused
@pytest.mark.parametrize("name", FED)
def test_values_and_gradients(implementation, as_if_large, name):
    case = FED[name]
    case.check(implementation)


@pytest.mark.parametrize("name", FED)
def test_each_layer_is_fed(as_if_large, name):
    case = FED[name]
    assert feeds_in(functools.partial(case.run, "fused"), *case.operands()) == case.layers


@pytest.mark.parametrize(("batch", "hidden", "planes"), [(8, 128, 6), (512, 128, 4), (512, 512, 6)])
def test_a_gru_writes_shared_gradients_once_where_memory_bounds_it(batch, hidden, planes):
    case = Case("gru", 128, (batch,), 4, hidden, has_state=False)
    step = with_gradients(functools.partial(case.run, "fused"))
    assert gradient_planes(step, *case.operands()) == planes


@pytest.mark.gpu
def test_stints_repeat_bit_for_bit(as_if_large):
    case = padded(tiled("4x32x4", "lstm", 101, (overfull("cluster_4x32x4"),), 24, 100))
    step = with_gradients(functools.partial(case.run, "fused"))
    assert_identical(case.check("fused"), step(*case.operands()))
    assert any(plan.problem.endswith("inputs=24 in stints") for plan in jc.plans())


@on_fused
def test_each_member_has_its_own_matrix(implementation, as_if_large):
    case = Case("lstm", 9, (5,), 20, 40, directions=BOTH, has_state=False)
    members = [dataclasses.replace(case, seed=n).operands()[:2] for n in range(3)]
    operands = jax.tree.map(lambda *arrays: np.stack(arrays), *members)
    ours, plain = (jax.vmap(functools.partial(case.run, n)) for n in (implementation, "xla"))
    assert_close(with_gradients(ours)(*operands), reference(plain, *operands), "tf32")


@pytest.mark.gpu
@pytest.mark.parametrize(("inputs", "tolerance"), [(6, 2e-5), (40, "tf32")])
def test_inputs_of_any_scale_keep_their_digits(as_if_large, inputs, tolerance):
    """Each input has a scale of its own, which its weights undo. The sums stay small."""
    case = Case("tanh", 4, (5,), inputs, 96, biases=(), has_state=False)
    weights, x, _ = case.operands()
    scales, own = np.logspace(-20, 20, inputs, dtype=np.float32), weights["layer_0"]["forward"]
    own |= {"w_ih": 1e-5 * own["w_ih"] / scales, "w_hh": 0 * own["w_hh"]}
    y, _ = case.run("fused", weights, x * scales)
    assert_close(y, np.tanh(np.float64(x * scales) @ np.float64(own["w_ih"]).T), tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("inputs", [5, 37])
def test_nan_and_infinity_reach_what_they_do_on_xla(as_if_large, dtype, inputs):
    case = Case("gru", 9, (6,), inputs, 40, dtype=dtype).but(lengths=np.array([9, 9, 9, 4, 9, 9]))
    weights, x, state = case.operands()
    x[0, 3, 1], x[2, 5, -1], x[3, 4:] = np.nan, np.inf, np.nan
    ours, plain = (case.run(name, weights, x, state)[0] for name in ("fused", "xla"))
    np.testing.assert_array_equal(np.isnan(ours), np.isnan(plain))
    assert_close(*map(jax.numpy.nan_to_num, (ours, plain)), case.tolerance("fused"))


@pytest.mark.gpu
def test_a_pass_that_starts_over_with_other_scales(as_if_large):
    check_with_faint_sequences(Case("gru", 20, (11,), 20, 72, biases=(), has_state=False))


@pytest.mark.parametrize("directions", [BOTH, BOTH[:1]])
def test_a_symbolic_number_of_inputs_is_left_to_xla(directions):
    case = Case("gru", 9, (4,), 20, 24, directions=directions, has_state=False)
    (inputs,) = jax.export.symbolic_shape("inputs")
    types = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct([inputs if n == 20 else n for n in a.shape], a.dtype),
        case.operands()[:2],
    )
    options = {"platforms": ["cuda"], "disabled_checks": jc.export_checks()}
    exported = jax.export.export(jax.jit(functools.partial(case.run, "fused")), **options)(*types)
    assert re.findall(r"feed_inputs = (\d+)", exported.mlir_module()) == ["0"]
