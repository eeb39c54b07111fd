"""Random convolutions."""

import functools

import jax
import numpy as np
import pytest

import jax_cudnn as jc
from tests.checks import DTYPES, assert_close, check_against_reference, normal

on_default = pytest.mark.parametrize(
    "implementation", ["default", pytest.param(None, marks=pytest.mark.gpu)], indirect=True
)


def drop_in(name, tuning=None, **options):
    """The drop-in as a function of the implementation, with `jax.lax` itself as `"xla"`."""

    def run(implementation, x, w):
        if implementation == "xla" and x.dtype == np.float64:
            return getattr(jax.lax, name)(x, w, **options)
        return getattr(jc.lax, name)(x, w, implementation=implementation, tuning=tuning, **options)

    return run


def check(function, shapes, implementation, dtype="float32", **options):
    """Checks `jc.conv` or `jc.conv_transpose` on random operands of these shapes."""
    operands = [normal(n, shape, dtype) for n, shape in enumerate(shapes)]
    run = functools.partial(function, **{"precision": "highest"} | options)
    tolerance = "tf32" if options.get("precision", 0) is None and dtype == "float32" else dtype
    return check_against_reference(
        lambda name, *arrays: run(*arrays, implementation=name), operands, implementation, tolerance
    )


def assert_close_with_nans(actual, expected, tolerance):
    """NaN must be in the same places."""
    trees = [jax.tree.map(np.float64, tree) for tree in (actual, expected)]
    jax.tree.map(np.testing.assert_array_equal, *jax.tree.map(np.isnan, trees))
    assert_close(*jax.tree.map(lambda a: np.where(np.isnan(a), 0, a), trees), tolerance)


def check_random_problem(seed, implementation):
    run, operands = random_problem(seed)
    check_against_reference(run, operands, implementation, operands[0].dtype.name)


def random_problem(seed):
    """A function of the implementation, `x` and `w`; and those two."""
    rng = np.random.default_rng(seed)
    dtype, rank, groups = DTYPES[seed % 4], rng.integers(1, 4), rng.choice([1, 1, 2, 5])
    inputs, outputs = rng.choice([1, 3, 8, 16], 2)

    def each_axis(*choices):
        return rng.choice(choices, rank).tolist()

    spatial = "XYZ"[:rank]
    scrambled = ["".join(rng.permutation(list(spatial + ends))) for ends in ("NC", "OI", "NC")]
    layouts = [
        (f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
        (f"N{spatial}C", scrambled[1], f"N{spatial}C"),
        (f"NC{spatial}", f"OI{spatial}", f"NC{spatial}"),
        tuple(scrambled),
    ][rng.integers(4)]
    x_sizes = dict(zip(spatial, each_axis(5, 6, 9), strict=True), N=rng.choice([1, 4]))
    w_sizes = dict(zip(spatial, each_axis(1, 2, 3, 4), strict=True), I=inputs, O=outputs * groups)
    x = normal(rng, [x_sizes.get(name, inputs * groups) for name in layouts[0]], dtype)
    w = normal(rng, [w_sizes[name] for name in layouts[1]], dtype)
    is_transposed = rng.random() < 0.4
    run = drop_in(
        "conv_general_dilated",
        window_strides=each_axis(1, 1, 1, 1, 2) if is_transposed else each_axis(1, 2, 3),
        padding=list(zip(each_axis(-1, 0, 1, 2, 5), each_axis(-1, 0, 1, 2, 5), strict=True)),
        lhs_dilation=each_axis(1, 2, 2, 3) if is_transposed else None,
        rhs_dilation=each_axis(1, 1, 1, 2),
        dimension_numbers=layouts,
        feature_group_count=int(groups),
        precision="highest",
    )
    return run, (x, w)
