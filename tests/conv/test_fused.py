"""The depthwise kernels. "host" compiles the same code for the CPU."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn as jc
from benchmarks.conv import ours
from benchmarks.depthwise import SHAPES
from jax_cudnn import _extension
from jax_cudnn._conv.fused import call
from jax_cudnn._conv.fused.work import Work
from jax_cudnn._conv.geometry import Axis
from tests import stand_in
from tests.checks import (
    assert_close,
    assert_identical,
    check_against_reference,
    normal,
    with_gradients,
)
from tests.conv import on_host
from tests.conv.depthwise_cases import check_exactly, check_random_problem
from tests.recurrence.on_host import needs_compiler

needs_extension = pytest.mark.skipif(
    _extension.why_unavailable() is not None, reason="the extension is not installed"
)
HOST = pytest.param("host", marks=[needs_compiler, needs_extension])
GPU = pytest.param("gpu", marks=pytest.mark.gpu)
X, W = normal(0, (2, 6, 7, 8)), normal(1, (3, 3, 1, 8))
fused = functools.partial(jc.conv, groups=8, implementation="fused")


@pytest.fixture(params=[HOST, GPU])
def kernels(request):
    with on_host.installed() if request.param == "host" else contextlib.nullcontext():
        yield "fused"


def whole_numbers(dtype, *shapes):
    rng = np.random.default_rng(0)
    return [rng.integers(-3, 4, shape).astype(jnp.dtype(dtype)) for shape in shapes]


def named(function, **options):
    return lambda name, *arrays: function(*arrays, implementation=name, **options)


@pytest.mark.parametrize("kernels", [HOST], indirect=True)
@pytest.mark.parametrize("seed", range(10))
def test_random_problem(kernels, seed):
    check_random_problem(seed, kernels)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(63))
def test_random_problem_on_a_gpu(seed):
    check_random_problem(seed, "fused")


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_the_benchmark_s_tilings(shape):
    shape = shape._replace(x=(2, *shape.x[1:]))
    operands = whole_numbers(shape.dtype, shape.x, shape.w)
    check_exactly(lambda name, x, w: ours(shape, name, w, x), operands, "fused")


@pytest.mark.parametrize(("dtype", "multiplier"), [("float32", 2), ("bfloat16", 1), ("float16", 1)])
def test_bias_residual_and_relu(kernels, dtype, multiplier):
    width = 8 * multiplier
    operands = whole_numbers(dtype, X.shape, (3, 3, 1, width), (width,), (2, 3, 7, width))

    def run(name, x, w, bias, residual):
        options = {"stride": (2, 1), "residual": residual, "activation": "relu"}
        return jc.conv(x, w, bias, groups=8, implementation=name, **options)

    check_exactly(run, operands, kernels, nan_in=0)


@pytest.mark.parametrize("spoiler", [np.nan, np.inf])
def test_a_tile_that_overhangs_carries_nothing_to_other_taps(kernels, spoiler):
    x, w = np.ones((1, 7, 2), np.float32), np.ones((3, 1, 2), np.float32)
    x[0, -1, 0] = spoiler
    tuning = jc.Tuning(algorithm="backward_weights:columns=4")
    conv = functools.partial(jc.conv, x, padding="VALID", groups=2, tuning=tuning)
    dw = jax.grad(lambda w: conv(w, implementation=kernels).sum())(w)
    np.testing.assert_array_equal(dw[:, 0], [[5, 5], [5, 5], [spoiler, 5]])


def test_a_transposed_convolution_with_a_multiplier_and_a_bias(kernels):
    operands = whole_numbers("bfloat16", (2, 9, 3), (4, 4, 3), (12,))
    options = {"stride": 2, "padding": 1, "output_padding": 1, "transpose_kernel": True}
    check_exactly(named(jc.conv_transpose, groups=3, **options), operands, kernels)


@pytest.mark.parametrize("spoiled", [0, 1], ids=["x", "w"])
def test_a_nan_in_a_transposed_convolution(kernels, spoiled):
    operands = whole_numbers("float32", (2, 9, 4), (3, 1, 4))
    operands[spoiled][1, 0, 2] = np.nan
    conv = functools.partial(jc.conv_transpose, *operands, stride=4, dilation=2, groups=4)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = conv(implementation="xla")
    np.testing.assert_array_equal(conv(implementation=kernels), expected)


@pytest.mark.gpu
def test_results_repeat_bit_for_bit():
    x, w = normal(0, (16, 40, 40, 72)), normal(1, (3, 3, 1, 72))
    conv = functools.partial(jc.conv, groups=72, precision="highest")
    first = check_against_reference(named(conv), (x, w), "fused", "float32")
    step = with_gradients(functools.partial(conv, implementation="fused"))
    for _ in range(5):
        assert_identical(step(x, w), first)


@pytest.mark.gpu
def test_a_named_tiling_is_the_plan():
    name = "backward:vector=2,rows=1,columns=3,lanes=4,teams=5,blocks=2,waves=3"
    step = with_gradients(functools.partial(fused, tuning=jc.Tuning(algorithm=name)))
    jax.block_until_ready(step(X, W))
    assert ("fused", name) in [(each.implementation, each.algorithm) for each in jc.plans()]


@pytest.mark.gpu
def test_offsets_past_32_bits():
    # Channels repeat every 3 and steps every 5, so a wrapped offset would find another value.
    steps, channels = 2**21 + 3, 1026

    @jax.jit
    def ends():
        pattern = (jnp.arange(steps)[:, None] % 5 - 2) * (jnp.arange(channels) % 3 - 1)
        x, w = pattern.astype(jnp.bfloat16)[None], jnp.ones((2, 1, channels), jnp.bfloat16)

        def step(name, x):
            conv = functools.partial(
                jc.conv, padding="CAUSAL", groups=channels, implementation=name
            )
            y, pullback = jax.vjp(conv, x, w)
            dx, dw = pullback(x.at[:, :-8].set(0))
            return y[:, -8:], dx[:, -16:], dw

        return step("fused", x), step("xla", x[:, -16:])

    assert_identical(*ends())


@pytest.mark.gpu
def test_an_exported_program_takes_any_length():
    def gradients(x, w):
        return jax.grad(lambda *a: (fused(*a, padding="VALID") ** 2).sum(), (0, 1))(x, w)

    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, h, w, 8"), X.dtype)
    program = jax.export.export(jax.jit(gradients), disabled_checks=jc.export_checks())(x, W)
    assert_close(program.call(X, W), gradients(X, W))
    assert_identical(program.call(X[:, :2], W), (0 * X[:, :2], 0 * W))


@needs_extension
@pytest.mark.parametrize(
    ("target", "name", "dtype"),
    [
        ("sm_80", "forward", "float16"),
        ("sm_86", "backward_data", "bfloat16"),
        ("sm_89", "backward_weights", "float32"),
        ("sm_90", "backward", "bfloat16"),
    ],
)
def test_the_kernels_compile(target, name, dtype):
    axis, extension = Axis(56, 3, 2, before=1), _extension.load()
    work = Work(name, axis, axis, 144, 144, jnp.dtype(dtype))
    for source in extension.depthwise.sources(call.attributes(work, jc.Tuning())):
        assert extension.jit.compile(source, target).startswith(b"\x7fELF")


@needs_extension
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"vector": 3}, "vector must be a power of two"),
        ({"teams": 1024}, "teams must be from 1 to"),
        ({"rows_stride": 0}, "a stride must be from 1"),
        ({"x_channels": 5}, "channels of x or y must divide"),
        ({"finds_dw": True}, "finds y, or else gradients"),
        ({"dtype": "float; int"}, "no float; int form"),
    ],
)
def test_a_malformed_call_is_not_compiled(change, message):
    work = Work("forward", Axis(9, 3), Axis(9, 3), 24, 24, jnp.dtype("float32"))
    with pytest.raises(ValueError, match=message):
        _extension.load().depthwise.sources(call.attributes(work, jc.Tuning()) | change)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"w": normal(1, (3, 3, 2, 8)), "groups": 4}, "a group for each input channel"),
        ({"x": X[None], "w": W[None]}, "1 or 2 spatial dimensions, got 3"),
        ({"w": normal(1, (13, 13, 1, 8))}, "window's size may be at most 128, got 169"),
        ({"stride": 9}, "strides may be at most 64, got 81"),
        ({"dilation": (1, 2**17)}, "dilation may be at most 65,536"),
        ({"dtype": "float64"}, "bfloat16 or float16, got float64"),
        ({"precision": "BF16_BF16_F32"}, "can't honour precision"),
    ],
)
def test_a_refusal_names_its_cause(changes, message, x64):
    with pytest.raises(jc.UnsupportedError, match=message):
        fused(**{"x": X, "w": W} | changes)


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        ("sideways:rows=1", "must be one of forward"),
        ("forward:height=1", "any of vector, rows"),
        ("forward:rows=0", "rows in tuning.algorithm must be from 1 to 64"),
        ("forward:vector=8", r"must be in \[1, 2, 4\] here"),
        ("forward:rows=64,columns=64", "too large to compile"),
        ("forward:lanes=64,teams=64", "lanes times teams"),
    ],
)
def test_a_bad_tiling_is_refused(algorithm, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(functools.partial(fused, tuning=jc.Tuning(algorithm=algorithm)), X, W)


@pytest.mark.parametrize("implementation", ["fused-stand-in"], indirect=True)
@pytest.mark.parametrize(
    ("window", "algorithm", "wanted", "operands"),
    [
        (3, None, (0, 1), [3]),
        (3, None, 0, [2]),
        (3, "backward_data:", (0, 1), [2, 2]),
        (5, None, (0, 1), [2, 2]),
        (5, "backward:", (0, 1), [3]),
    ],
)
def test_which_gradients_share_a_pass(implementation, window, algorithm, wanted, operands):
    conv = functools.partial(fused, tuning=jc.Tuning(algorithm=algorithm))
    gradient = jax.grad(lambda x, w: conv(x, w).sum(), wanted)
    jax.jit(gradient).lower(X[:1], normal(1, (window, window, 1, 8)))
    assert [len(given) for name, given in stand_in.calls if name.endswith("backward")] == operands


@needs_extension
@pytest.mark.parametrize(("limit", "most"), [(None, 32 * 400 * 512 * 2 // 8), (200_000, 200_000)])
def test_the_workspace_is_small(limit, most):
    x, w = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((32, 400, 512), (31, 1, 512)))
    conv = functools.partial(fused, groups=512, tuning=jc.Tuning(workspace_limit=limit))
    gradient = jax.jit(jax.grad(lambda w, x: conv(x, w).sum())).trace(w, x)
    text = gradient.lower(lowering_platforms=("cuda",)).as_text()
    (shares,) = set(re.findall(r"tensor<(\d+)x31x512xf32>", text))
    assert most / 2 < int(shares) * 31 * 512 * 4 <= most
