"""Runs many steps and many shapes in one process, and checks that memory levels off."""

import argparse
import concurrent.futures
import ctypes
import functools
import gc
import os
import subprocess
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_cudnn as jc
from jax_cudnn import _extension
from stress.memory import free_device_bytes

MIB = 2**20
ALLOWED_GROWTH_MIB = 64
WEIGHTS = jax.device_get(jc.init_weights(jax.random.key(0), "lstm", 16, 32, bidirectional=True))
STANDARD = jc.Tuning(algorithm="standard")


def device_mib() -> float:
    """This process's own use if the driver tells it, or else the whole GPU's less a constant."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    by_process = dict(
        line.split(", ") for line in subprocess.check_output(query, text=True).splitlines()
    )
    own = by_process.get(str(os.getpid()), "")
    return float(own) if own.isdigit() else -free_device_bytes() / MIB


def memory_in_use() -> np.ndarray:
    """MiB on the host and on the device."""
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return np.array([pages * os.sysconf("SC_PAGE_SIZE") / MIB, device_mib()])


def check_level(what: str, earlier: np.ndarray) -> None:
    host, device = memory_in_use() - earlier
    print(f"{what}: host {host:+.0f} MiB, device {device:+.0f} MiB", flush=True)
    assert max(host, device) < ALLOWED_GROWTH_MIB, "memory keeps growing"


def train(steps: int) -> None:
    def loss(weights: Any, x: jax.Array, lengths: jax.Array) -> jax.Array:
        x = jc.conv(x, weights["conv"], activation="relu", implementation="cudnn")
        y = jc.lstm(weights["lstm"], x, lengths=lengths, implementation="cudnn", tuning=STANDARD)[0]
        y += jc.lstm(weights["lstm"], x, lengths=lengths)[0]
        labels, paddings = jnp.ones((8, 2), jnp.int32), jnp.arange(12) >= lengths[:, None]
        return jc.ctc_loss(y, paddings, labels, labels < 0, zero_infinity=True).mean()

    @jax.jit
    def step(weights: Any, *batch: jax.Array) -> tuple[Any, jax.Array]:
        value, gradients = jax.value_and_grad(loss)(weights, *batch)
        return optax.tree.add_scale(weights, -0.01, gradients), value

    rng = np.random.default_rng(0)
    weights = {"lstm": WEIGHTS, "conv": rng.standard_normal((3, 4, 16), np.float32)}
    for n in range(steps):
        weights, value = step(
            weights, rng.standard_normal((8, 12, 4), "f"), rng.integers(13, size=8)
        )
        if n == steps // 4:
            earlier = memory_in_use()
    assert np.isfinite(value)
    check_level(f"over the last three quarters of {steps} training steps", earlier)


def one_shape(n: int) -> Any:
    """Plans of its own for an RNN, its graph and a convolution."""

    @jax.jit
    def run(weights: Any, x: jax.Array) -> jax.Array:
        y, _ = jc.lstm(weights, x, implementation="cudnn", tuning=STANDARD, time_major=True)
        w = weights["layer_0"]["forward"]["w_ih"].reshape(2, 64, 16)
        return jc.conv(y, w, implementation="cudnn", tuning=jc.Tuning(deterministic=True))

    x = np.random.default_rng(n).standard_normal((4 + n % 5, 1 + n // 5, 16), np.float32)
    return run(WEIGHTS, x)


def many_shapes(count: int) -> None:
    x = np.random.default_rng(0).standard_normal((3, 40, 16), np.float32)
    lstm = functools.partial(jc.lstm, x=x, implementation="cudnn")
    y, pullback = jax.vjp(lambda weights: lstm(weights)[0], WEIGHTS)
    alone = jax.device_get((pullback(y), [one_shape(n) for n in range(16)]))

    # Largest first, so that the arena is at its full size from the start.
    shapes, full = list(reversed(range(count))), count * 3 // 5
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for part in (shapes[:full], shapes[full:]):
            jax.clear_caches()  # JAX's own caches would hide ours
            earlier = memory_in_use()
            last = jax.device_get(list(pool.map(one_shape, part)))[:-17:-1]
    # By now the forward pass's plan is long evicted.
    jax.tree.map(np.testing.assert_array_equal, (pullback(y), last), alone)
    jax.clear_caches()
    check_level(f"over the last {count - full} of {count} shapes, on 8 threads", earlier)
    print(f"the arena and graphs hold {_extension.load().arena_bytes() / MIB:.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m stress.soak", description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--shapes", type=int, default=500, help="the caches fill at 256")
    options = parser.parse_args()
    train(options.steps)
    many_shapes(options.shapes)


if __name__ == "__main__":
    main()
