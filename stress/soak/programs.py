"""Small programs that each need a compiled kernel of their own, with their answers in NumPy."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn as jc
from tests.checks import assert_close

# None magnifies an error, and each is quick to compile.
LINKS = (abs, lambda a: 0.5 - a, lambda a: a * (1 - a / 4) / 2, lambda a: 1 / (1 + a * a))


class Program(NamedTuple):
    function: Callable[..., jax.Array]
    operands: tuple[np.ndarray, ...]
    expected: np.ndarray

    def check(self) -> np.ndarray:
        # A new function each time, or JAX would keep the program and ask for no kernel.
        result = np.asarray(jax.jit(lambda *arrays: self.function(*arrays))(*self.operands))
        assert_close(result, self.expected, "tf32")
        return result


def numbered(n: int) -> Program:
    return depthwise(n) if n % 2 else cell(n, has_product=n % 8 == 0)


def cell(n: int, has_product: bool, hidden: int | None = None) -> Program:
    """The digits of `n // 2` spell its chain of functions, so no two cells share a kernel."""
    rng, hidden = np.random.default_rng(n), hidden or 8 + 4 * (n % 7)
    chain = [LINKS[int(digit)] for digit in np.base_repr(n // 2, len(LINKS))]
    matrix = rng.standard_normal((hidden, hidden), "f") / (2 * hidden**0.5)
    x = rng.standard_normal((5 + n % 3, 1 + n % 11, hidden), "f")

    def advance(library: Any, matrix: Any, h: Any, x: Any) -> Any:
        value = library.tanh(x + (h @ matrix if has_product else h))
        for link in chain:
            value = link(value)
        return 0.5 * h + value

    def function(matrix: jax.Array, h: jax.Array, x: jax.Array) -> jax.Array:
        def step(h: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
            return (advance(jnp, matrix, h, x),) * 2

        return jc.lax.scan(step, h, x, implementation="fused")[1]

    states = [np.zeros(x.shape[1:])]
    for each in x:
        states.append(advance(np, matrix, states[-1], each))
    return Program(function, (matrix, np.zeros_like(x[0]), x), np.stack(states[1:]))


def depthwise(n: int) -> Program:
    """Its channels are compiled in."""
    rng, channels, taps, length = np.random.default_rng(n), 2 + n // 2, 2 + n % 3, 9 + n % 5
    x, w = (rng.standard_normal((*sizes, channels), "f") for sizes in ((2, length), (taps, 1)))

    def function(x: jax.Array, w: jax.Array) -> jax.Array:
        return jc.conv(x, w, padding="VALID", groups=channels, implementation="fused")

    expected = sum(np.float64(x[:, k : length - taps + 1 + k]) * w[k] for k in range(taps))
    return Program(function, (x, w), expected)
