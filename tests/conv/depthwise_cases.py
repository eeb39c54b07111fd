"""Random depthwise convolutions, with random tilings."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn as jc
from jax_cudnn._conv.fused.work import PASSES
from tests.checks import DTYPES, on_cpu_in_float64

WINDOWS = {1: (1, 2, 3, 4, 5, 9, 31), 2: (1, 2, 3, 3, 4, 7)}


def random_problem(seed):
    """A function of the implementation, `x` and `w`; those two; and where to put a NaN."""
    rng = np.random.default_rng([seed, 2])
    dtype, rank = jnp.dtype(DTYPES[seed % 3]), int(rng.integers(1, 3))
    channels, multiplier = rng.choice([1, 3, 6, 8, 20, 72]), rng.choice([1, 1, 1, 1, 2, 3, 8])

    def each_axis(*choices):
        return rng.choice(choices, rank).tolist()

    window, dilation = each_axis(*WINDOWS[rank]), each_axis(1, 1, 1, 2, 3, 4)
    is_transposed, paddings = rng.random() < 0.3, (-1, 0, 0, 1, 2, 3, 9)
    padding = list(zip(each_axis(*paddings), each_axis(*paddings), strict=True))
    sizes = [
        max(d * (k - 1) - sum(pair), 1) + int(rng.integers(2, 24 // rank))
        for k, d, pair in zip(window, dilation, padding, strict=True)
    ]
    spatial = "XY"[:rank]
    layouts = [(f"N{spatial}C", f"{spatial}IO"), (f"NC{spatial}", f"OI{spatial}")]
    x_layout, w_layout = layouts[rng.random() < 0.2]
    x_sizes = dict(zip(spatial, sizes, strict=True), N=rng.choice([1, 3]), C=channels)
    w_sizes = dict(zip(spatial, window, strict=True), I=1, O=channels * multiplier)
    options = {
        "window_strides": each_axis(1, 1, 1, 2) if is_transposed else each_axis(1, 1, 2, 2, 3, 4),
        "padding": padding,
        "lhs_dilation": each_axis(1, 2, 2, 3) if is_transposed else None,
        "rhs_dilation": dilation,
        "dimension_numbers": (x_layout, w_layout, x_layout),
        "feature_group_count": int(channels),
    }
    name = rng.choice(PASSES[: 3 + (multiplier == 1)])
    fields = {"rows": 3, "columns": 5, "lanes": 9, "teams": 5, "vector": 1}
    named = [f"{k}={rng.integers(most) + 1}" for k, most in fields.items() if rng.random() < 0.5]
    tuning = jc.Tuning(algorithm=f"{name}:{','.join(named)}" if seed % 2 else None)

    def run(implementation, x, w):
        if implementation == "xla":
            return jax.lax.conv_general_dilated(x, w, **options)
        chosen = {"implementation": implementation, "tuning": tuning}
        return jc.lax.conv_general_dilated(x, w, **options, **chosen)

    shapes = [x_sizes[n] for n in x_layout], [w_sizes[n] for n in w_layout]
    # `jax.lax` has no one rule for NaN in the other kinds' weight gradients.
    spoilable = (0, 0, 1, -1 if multiplier == 1 else 0, None, None, None)
    nan_in = None if is_transposed or channels == 1 else spoilable[seed % 7]
    return run, [rng.integers(-3, 4, shape).astype(dtype) for shape in shapes], nan_in


def check_exactly(run, operands, implementation, nan_in=None):
    """Whole numbers sum exactly in float32, so only the result's own rounding is left.

    `nan_in` is 0 for x, 1 for w, or -1 for dy.
    """
    y, rng = (
        jax.eval_shape(lambda *arrays: run("xla", *arrays), *operands),
        np.random.default_rng(0),
    )
    arrays = [*map(np.copy, operands), rng.integers(-3, 4, y.shape).astype(y.dtype)]
    if nan_in is not None:
        arrays[nan_in].flat[[-1, rng.integers(arrays[nan_in].size)]] = np.nan

    @functools.partial(jax.jit, static_argnums=0)
    def step(name, *arrays):
        y, pullback = jax.vjp(lambda *operands: run(name, *operands), *arrays[:-1])
        return y, *pullback(arrays[-1])

    actual = jax.device_get(step(implementation, *arrays))
    # In float64, XLA's CPU back end is very slow, and lets a NaN into the other groups too.
    wide = np.float32
    with on_cpu_in_float64():
        expected = jax.device_get(step("xla", *map(wide, arrays)))
    for n, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        assert got.dtype == y.dtype
        np.testing.assert_array_equal(wide(got), wide(wanted.astype(y.dtype)), f"result {n}")


def check_random_problem(seed, implementation):
    run, operands, nan_in = random_problem(seed)
    check_exactly(run, operands, implementation, nan_in)
