"""What the kernels add to a cell: its exchanges, widths, dtypes and range."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn as jc
from jax_cudnn import _extension
from jax_cudnn._recurrence import device
from tests.checks import assert_close, assert_identical, normal, reference, with_gradients
from tests.rnn.test_fused import TILINGS
from tests.scan.bodies import CELLS, Loop, both, fused, of_benchmark


def with_every_stage(p, h, inputs):
    """Its first stage takes a constant and an input, so it finishes late."""
    x, scale = inputs
    u = (h * p["drop"] * scale) @ p["r"] + x
    return both(jnp.tanh(jax.nn.standardize(u) + 0.2 * u.max(-1, keepdims=True)) + 0.3 * h)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tiling", "hidden"),
    [
        ("cluster_1x64x4", 61),
        ("cluster_1x32x16", 32),
        ("cluster_3x32x8", 90),
        ("cluster_16x32x8", 500),
        ("grid_1x16x8", 300),
        ("grid_1x32x32", 70),
        (None, 1030),
    ],
)
@pytest.mark.parametrize("is_quick", [False, True])
def test_every_exchange_serves_every_stage(tiling, hidden, is_quick, monkeypatch):
    monkeypatch.setattr("jax_cudnn._scan.passes.build_cell.may_be_quick", lambda _: is_quick)
    if tiling and tiling.startswith("cluster") and tiling not in TILINGS:
        pytest.skip("this GPU has no such cluster")
    plane = [37, hidden]
    loop = Loop(with_every_stage, plane, (plane, [37, 1]), {"r": [hidden] * 2, "drop": plane})
    scan = functools.partial(fused, tuning=jc.Tuning(algorithm=tiling))
    # A winner by a hair would change with the product's rounding.
    p, h, (x, scale) = loop.operands(steps=5)
    x[..., 3] += 9
    step, operands = with_gradients(functools.partial(loop.run, scan)), (p, h, (x, scale))
    expected = reference(functools.partial(loop.run, jax.lax.scan), *operands)
    assert_close(step(*operands), expected, 8e-3)
    assert_identical(step(*operands), step(*operands))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["layer-norm", "min-gru", "resets_and_masks"])
def test_sixteen_bits(name, dtype, tolerance):
    CELLS[name].check({"bfloat16": 6e-2, "float16": 1e-2}[dtype], dtype)


def test_sums_in_float32_are_kept_so(tolerance):
    def body(p, h, x):
        u = jnp.dot(h, p["r"], preferred_element_type=jnp.promote_types(h.dtype, jnp.float32))
        return both(jnp.sin(u + x + 1000).astype(h.dtype))

    Loop(body, [3, 8], [3, 8], {"r": [8, 8]}).check(6e-2, "bfloat16")


def test_an_integer_past_32_bits_is_not_wrapped(tolerance, x64):
    loop = Loop(lambda p, h, x: both(jnp.clip(h + x, 0, 2**33)), [3, 8], [3, 8])
    loop.check(tolerance)


@pytest.mark.parametrize("steps", [1, 131])
def test_a_cell_without_a_product_has_float32_s_digits(steps, tolerance):
    loop = of_benchmark("min-gru", batch=5, hidden=70)
    loop = loop._replace(body=lambda p, h, x: both(jnp.tanh(x + p["unit"] * h)), state=[5, 70])
    loop.check(2e-5, steps=steps)


@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_an_unbounded_state_keeps_its_digits(scale, tolerance):
    def run(scan, r, h, xs):
        return scan(lambda h, x: both(jax.nn.leaky_relu(h @ r + x, 0.999) + 0.2 * h), h, xs)

    operands = (
        normal(0, (40, 40), scale=0.1),
        normal(1, (3, 40), scale=scale),
        normal(2, (9, 3, 40), scale=scale),
    )
    expected = reference(functools.partial(run, jax.lax.scan), *operands)
    assert_close(with_gradients(functools.partial(run, fused))(*operands), expected, tolerance)


@pytest.mark.parametrize(
    "loop",
    [
        *(CELLS[name] for name in ("layer-norm, of an odd width", "slstm", "no_product")),
        Loop(lambda p, h, x: both((h + x).max(-1, keepdims=True) + h), [3, 8], [3, 8]),
    ],
)
def test_a_nan_reaches_only_what_it_does_in_jax(loop, tolerance):
    p, state, xs = loop.operands()
    xs[4, 1, 0] = np.nan
    ours, plain = (
        with_gradients(functools.partial(loop.run, scan, p))(state, xs)
        for scan in (fused, jax.lax.scan)
    )
    assert_identical(*(jax.tree.map(np.isnan, each) for each in (ours, plain)))


@pytest.mark.skipif(_extension.why_unavailable() is not None, reason="there is no extension")
@pytest.mark.parametrize(
    ("name", "tiling", "target"),
    [
        ("a_softmax_and_a_minimum", "grid_1x16x16", "sm_80"),
        ("a_maximum_with_ties_and_no_product", "cluster_2x32x8", "sm_90"),
        ("every_kind_of_constant_and_input", "cluster_1x32x4", "sm_89"),
        ("min-gru", "pointwise", "sm_86"),
        ("min-gru", "chunks_8", "sm_80"),
    ],
)
def test_both_passes_compile(name, tiling, target, monkeypatch):
    extension = _extension.load()
    on = [extension.fused.Limits(**device.GPUS["H100"] | {"target": target})]
    monkeypatch.setattr(device, "gpu_limits", lambda: on)
    scan = functools.partial(fused, tuning=jc.Tuning(algorithm=tiling))
    traced = with_gradients(functools.partial(CELLS[name].run, scan)).trace(*CELLS[name].operands())
    assert "@jax_cudnn_fused_backward" in traced.lower(lowering_platforms=("cuda",)).as_text()
