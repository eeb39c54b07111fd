"""Loops in segments of time, and under the user's `jax.checkpoint`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import jax_cudnn as jc
from benchmarks.loops.programs import LOOPS
from jax_cudnn._dispatch import defaults_to_cpu
from jax_cudnn._select.decision import Decision, Schedule
from jax_cudnn._select.thresholds import Scan
from tests.accelerate.support import is_upgraded, kernels_of
from tests.checks import assert_close, normal, with_gradients
from tests.scan.bodies import both, clip_gradient

R, H, XS = normal(0, (8, 8), scale=0.3), normal(1, (3, 8)), normal(2, (11, 3, 8))


@pytest.fixture
def in_threes(monkeypatch):
    def decide(_, moves=None):
        return Decision("fused", "", Schedule(3, recomputes=moves is not None))

    monkeypatch.setattr("jax_cudnn._scan.primitive.decide", decide)


def noisy(reverse, r, h, xs):
    """It has a key, a counter, a delay, a clipped gradient and a readout."""

    def step(carry, x):
        key, count, before, h = carry
        key, now = jax.random.split(key)
        drive = x + before + jax.random.normal(now, x.shape) / (1 + count)
        h = jnp.tanh(clip_gradient(h @ r + drive))
        return (key, count + 1, x, h), (h, jax.nn.logsumexp(h @ r.T) * count)

    (_, count, _, h), ys = lax.scan(step, (jax.random.key(0), 0, h, h), xs, reverse=reverse)
    return h * count, ys


@pytest.mark.parametrize("steps", [9, 11])
@pytest.mark.parametrize("reverse", [False, True])
def test_values_and_gradients(steps, reverse, in_threes, tolerance):
    f, operands = functools.partial(noisy, reverse), (R, H, XS[:steps])
    cells = (
        k
        for k in kernels_of(jc.accelerate(f), *operands)
        if hasattr(k.params["kernel"].problem, "cell")
    )
    assert {k.invars[0].aval.shape[1] for k in cells} in ({3}, {2, 3})
    expected = with_gradients(f)(*operands)
    assert_close(with_gradients(jc.accelerate(f))(*operands), expected, tolerance)
    assert_close(jax.jit(jc.accelerate(f))(*operands), expected[0], tolerance)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda r: jax.jvp(f, (r,), (R,)),
        lambda f: lambda r: jax.vmap(jax.grad(f))(jnp.stack([r, r.T])),
        lambda f: jax.grad(lambda r: (jax.grad(f)(r) ** 2).sum()),
    ],
)
def test_transformations(transform, in_threes, tolerance):
    def f(r):
        return lax.scan(lambda h, x: both(jnp.tanh(h @ r + x)), H, XS)[1].sum()

    assert_close(*(jax.jit(transform(side))(R) for side in (jc.accelerate(f), f)), tolerance)


def test_a_state_that_no_gradient_reaches_gives_no_nan(in_threes, tolerance):
    def f(r):
        def step(carry, x):
            h = jnp.tanh(carry[0] @ r + x)
            return (h, jnp.sqrt(carry[1] * h**2)), None

        h, metric = lax.scan(step, (H, 0 * H), XS)[0]
        return h.sum(), metric

    ours, plain = (jax.jit(jax.grad(side, has_aux=True))(R) for side in (jc.accelerate(f), f))
    assert np.isfinite(ours[0]).all()
    assert_close(ours, plain, tolerance)


def test_an_eager_loop_compiles_once(in_threes, as_on_a_gpu, caplog):
    def step(h, x):
        return both(jnp.tanh(h @ R + x))

    first = jc.lax.scan(step, H, XS)
    with jax.log_compiles():
        assert_close(jc.lax.scan(step, H, XS), first)
    assert not [message for message in caplog.messages if "Compiling" in message]


def test_eager_calls_under_different_vmaps_keep_apart(in_threes, as_on_a_gpu):
    def step(h, x):
        return both(jnp.tanh(h @ R + x))

    xs = normal(4, (11, 3, 3, 8))
    for axis in (1, 2):
        ours, plain = (
            jax.vmap(functools.partial(s, step, H), axis) for s in (jc.lax.scan, lax.scan)
        )
        assert_close(ours(xs), plain(xs), 2e-4)


@pytest.mark.parametrize("units", [7, 8])
def test_a_jacobian_s_rows_run_in_chunks(units, tolerance, monkeypatch):
    def f(r):
        return lax.scan(lambda h, x: (jnp.tanh(h @ r + x), None), H, XS)[0][0, :units]

    ours = jax.jacrev(jc.accelerate(f))
    monkeypatch.setattr(Scan, "SPARE_BYTES", 6000)
    assert max(kernel.invars[-1].aval.shape[2] for kernel in kernels_of(ours, R)) < 3 * units
    assert len(kernels_of(ours, R)) >= 2
    assert_close(jax.jit(ours)(R), jax.jacrev(f)(R), tolerance)


def residual_widths(policy):
    """The last axes of what is kept for each step, of a loop with a wide readout."""
    out = normal(3, (8, 50))

    def f(r):
        @functools.partial(jax.checkpoint, policy=policy)
        def step(h, x):
            h = jnp.tanh(h @ r + x)
            return h, jnp.sin(checkpoint_name(jnp.exp(h @ out)[:, :20], "narrow")).sum()

        return lax.scan(step, H, XS)[1].sum()

    assert kernels_of(jc.accelerate(f), R)
    assert_close(*(jax.jit(jax.grad(side))(R) for side in (jc.accelerate(f), f)), 2e-4)
    residuals = jax.eval_shape(lambda r: jax.vjp(jc.accelerate(f), r)[1], R)
    return {leaf.shape[-1] for leaf in jax.tree.leaves(residuals) if leaf.shape[:2] == (11, 3)}


@pytest.mark.skipif(is_upgraded("remat"), reason="JAX then applies policies in another way")
@pytest.mark.parametrize(
    ("policy", "widths"),
    [
        (None, set()),
        (jax.checkpoint_policies.save_only_these_names("narrow"), {20}),
        (jax.checkpoint_policies.dots_saveable, {50}),
    ],
)
def test_a_checkpoint_keeps_only_what_its_policy_saves(policy, widths, as_on_a_gpu):
    assert residual_widths(policy) - {8} == widths


def scratch_bytes(program, accelerate):
    compiled = jax.jit(program.step(accelerate)).lower(*program.arguments).compile()
    return compiled.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("name", ["reservoir_gram", "mamba_inference", "remat_readout"])
def test_what_is_hoisted_takes_bounded_memory(name, tolerance, always_ours):
    if name == "remat_readout" and defaults_to_cpu():
        pytest.skip("XLA fuses a softmax's gradient less on a CPU")
    program = LOOPS[name].program()
    assert kernels_of(program.step(jc.accelerate), *program.arguments)
    ours, plain = (scratch_bytes(program, side) for side in (jc.accelerate, lambda f: f))
    assert ours <= 1.5 * plain + (256 << 20)
