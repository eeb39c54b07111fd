"""Fills the GPU, and checks that calls still run. Run it alone on its GPU."""

import ctypes
import functools
import os

import jax
import numpy as np

import jax_cudnn as jc
from jax_cudnn import _extension

LEFT_FREE = 64 * 2**20


def free_device_bytes() -> int:
    _extension.load()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    status = ctypes.CDLL("libcudart.so.13").cudaMemGetInfo(ctypes.byref(free), ctypes.byref(total))
    assert status == 0, f"cudaMemGetInfo gave {status}"
    return free.value


def main() -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true"
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.05"
    weights = jc.init_weights(jax.random.key(0), "lstm", 64, 256)
    x = np.random.default_rng(0).standard_normal((256, 100, 64), np.float32)

    tuning = jc.Tuning(algorithm="standard")
    lstm = functools.partial(jc.lstm, weights, implementation="cudnn", tuning=tuning)

    @jax.jit
    def gradient(x: jax.Array) -> jax.Array:
        return jax.grad(lambda x: lstm(x)[0].sum())(x)

    jax.block_until_ready(gradient(x[:128]))  # loads cuDNN's kernels, which takes memory too
    jc.set_arena_limit(0)
    jax.block_until_ready(gradient(x[:128]))
    jc.set_arena_limit(2**31)
    compiled, runtime, ballast = (
        gradient.lower(x).compile(),
        ctypes.CDLL("libcudart.so.13"),
        ctypes.c_void_p(),
    )
    size = ctypes.c_size_t(free_device_bytes() - LEFT_FREE)
    assert runtime.cudaMalloc(ctypes.byref(ballast), size) == 0
    crowded = jax.device_get(compiled(x))
    assert _extension.load().arena_bytes() == 0, "the arena should have given way"

    runtime.cudaFree(ballast)
    jc.set_arena_limit(2**31 - 1)  # a new limit makes it try again
    np.testing.assert_array_equal(compiled(x), crowded)
    before = free_device_bytes()
    held = _extension.load().arena_bytes()
    assert held > 0, "with room again, the arena should be back"
    jc.set_arena_limit(0)
    jax.block_until_ready(compiled(x))
    print(f"with {LEFT_FREE >> 20} MiB free, the call ran without an arena and gave the same bits")
    print(
        f"an arena counted as {held >> 20} MiB gave back {free_device_bytes() - before >> 20} MiB"
    )


if __name__ == "__main__":
    main()
