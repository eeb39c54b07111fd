"""More shapes than cuDNN's plans and graphs are kept for, on threads."""

import concurrent.futures
import functools
from typing import Any

import jax
import numpy as np

import jax_cudnn as jc
from jax_cudnn import _extension
from stress.soak.training import STANDARD, WIDTH, random_weights
from stress.soak.usage import MIB, check_level, memory_in_use

THREADS, REPEATED = 8, 16


def one_shape(weights: Any, n: int) -> jax.Array:
    """Plans of its own for an RNN, its graph and a convolution."""

    @jax.jit
    def run(weights: Any, x: jax.Array) -> jax.Array:
        y, _ = jc.lstm(weights, x, implementation="cudnn", tuning=STANDARD, time_major=True)
        w = weights["layer_0"]["forward"]["w_ih"].reshape(2, 64, WIDTH)
        return jc.conv(y, w, implementation="cudnn", tuning=jc.Tuning(deterministic=True))

    x = np.random.default_rng(n).standard_normal((4 + n % 5, 1 + n // 5, WIDTH), np.float32)
    return run(weights, x)


def run(count: int) -> None:
    rng = np.random.default_rng(0)
    weights, x = random_weights(rng, 32), rng.standard_normal((3, 40, WIDTH), np.float32)
    lstm = functools.partial(jc.lstm, x=x, implementation="cudnn")
    y, pullback = jax.vjp(lambda weights: lstm(weights)[0], weights)
    of_shape = functools.partial(one_shape, weights)
    alone = jax.device_get((pullback(y), [of_shape(n) for n in range(REPEATED)]))

    # Largest first, so that the arena is at its full size from the start.
    shapes, full = list(reversed(range(count))), count * 3 // 5
    with concurrent.futures.ThreadPoolExecutor(THREADS) as pool:
        for part in (shapes[:full], shapes[full:]):
            jax.clear_caches()  # JAX's own caches would hide ours
            earlier = memory_in_use()
            last = jax.device_get(list(pool.map(of_shape, part)))[::-1][:REPEATED]
            print(f"{len(part)} shapes ran", flush=True)
    # By now the forward pass's plan is long evicted.
    jax.tree.map(np.testing.assert_array_equal, (pullback(y), last), alone)
    jax.clear_caches()
    check_level(f"over the last {count - full} of {count} shapes, on {THREADS} threads", earlier)
    print(f"the arena and graphs hold {_extension.load().arena_bytes() / MIB:.0f} MiB")
