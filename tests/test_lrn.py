"""`local_response_norm` against its formula and PyTorch."""

import numpy as np
import pytest

import jax_cudnn as jc
from tests.checks import DTYPES, assert_close, check_against_reference, normal

CONSTANTS = {"alpha": 0.5, "beta": 0.625, "k": 1.5}


def check(shape, size, dtype, implementation):
    def run(name, x):
        return jc.local_response_norm(x, size, implementation=name, **CONSTANTS)

    return check_against_reference(run, (normal(0, shape, dtype, 2),), implementation, dtype)[0]


def check_random_problem(seed, implementation):
    rng = np.random.default_rng(seed)
    shape = (*rng.integers(1, 9, rng.integers(3)), rng.integers(3, 70))
    check(shape, rng.integers(1, 17), DTYPES[seed % 4], implementation)


@pytest.mark.parametrize("seed", range(4))
def test_random_problem(implementation, seed):
    check_random_problem(seed, implementation)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [4, 5])
def test_the_formula(implementation, size, dtype):
    y, x = (
        check((2, 3, 4, 9), size, dtype, implementation),
        np.float64(normal(0, (2, 3, 4, 9), dtype, 2)),
    )
    windows = [x[..., max(c - (size - 1) // 2, 0) : c + size // 2 + 1] for c in range(9)]
    total = np.stack([(each**2).sum(-1) for each in windows], axis=-1)
    assert_close(y, x / (1.5 + 0.5 / size * total) ** 0.625, dtype)


@pytest.mark.parametrize(
    ("shape", "size"),
    [((7,), 1), ((3, 2), 16), ((2, 1), 2), ((0, 5), 3), ((70_000, 3), 3), ((1, 70_000, 3), 3)],
)
def test_shapes(implementation, shape, size):
    assert check(shape, size, "float32", implementation).shape == shape


@pytest.mark.parametrize("size", [33, 66, 135, 199, 1000])
def test_a_wide_window(size):
    x = np.float64(normal(0, (2, 100)))
    apart = np.arange(100)[:, None] - np.arange(100)
    total = x**2 @ ((-((size - 1) // 2) <= apart) & (apart <= size // 2))
    y = jc.local_response_norm(np.float32(x), size, **CONSTANTS)
    assert_close(y, x / (1.5 + 0.5 / size * total) ** 0.625)


@pytest.mark.parametrize("dtype", DTYPES[:3])
def test_a_large_value_spoils_no_later_channel(implementation, dtype):
    x = normal(0, (3, 96), dtype)
    x[:, 4] = 20_000

    def run(name, x):
        return jc.local_response_norm(x, implementation=name, **CONSTANTS)

    check_against_reference(run, (x,), implementation, dtype)


@pytest.mark.parametrize("size", [4, 5])
def test_pytorch_whose_even_windows_lean_the_other_way(implementation, size):
    torch = pytest.importorskip("torch")
    x = normal(0, (2, 3, 9))
    mirrored = torch.tensor(x).flip(-1).swapaxes(1, 2)
    expected = torch.nn.functional.local_response_norm(mirrored, size, **CONSTANTS)
    y = jc.local_response_norm(x, size, implementation=implementation, **CONSTANTS)
    assert_close(y, expected.swapaxes(1, 2).flip(-1).numpy())


@pytest.mark.parametrize("arguments", [{"size": 17}, {"k": 0}, {"beta": 0.001}])
def test_what_cudnn_refuses(arguments):
    x = normal(0, (2, 20))
    with pytest.raises(jc.UnsupportedError, match=next(iter(arguments))):
        jc.local_response_norm(x, implementation="cudnn", **arguments)
    assert np.isfinite(jc.local_response_norm(x, **arguments)).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": 1.0}, "x must be"),
        ({"x": np.ones(3, int)}, "dtype of x"),
        ({"size": 0}, "size must be at least 1"),
        ({"alpha": np.nan}, "alpha must be a static, finite number"),
    ],
)
def test_bad_argument(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jc.local_response_norm(**{"x": np.ones(3)} | arguments)
