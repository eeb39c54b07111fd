"""Each tiling of the fused kernels alone, in microseconds a step. Use it to set `variants.cuh`."""

import argparse
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import data, report
from benchmarks.timing import Entry, JaxStep, measure
from jax_cudnn import _extension

STEPS = 1000  # so that milliseconds a launch are microseconds a step
BLOCKS = 96  # most of an H100


def run(options: argparse.Namespace) -> dict[str, Any]:
    table = measure(
        Entry(
            f"hidden {hidden}, {tiling}, batch {clusters * sequences}",
            f"{dtype} {name}",
            _step(name, dtype, hidden, tiling, clusters * sequences),
        )
        for tiling, hidden, blocks, sequences in _extension.load().fused_tilings()
        for clusters in (1, BLOCKS // blocks)
        for dtype in ("bfloat16", "float32")
        for name in ("forward", "backward")
    )
    report.print_table("fused LSTM in training, µs a step", table)
    return table


def _step(name: str, dtype: str, hidden: int, tiling: str, batch: int) -> JaxStep:
    leading, state = (1, STEPS, batch, 1), jnp.zeros((1, 1, batch, hidden))
    y, gates = (_sequence((*leading, n * hidden), dtype) for n in (1, 4))
    weights = data.normal((1, 1, 4 * hidden, hidden), dtype, 0.02)
    flags = jnp.zeros(leading, jnp.uint8)
    if name == "backward":
        dbiases = jax.ShapeDtypeStruct((1, 1, batch, 2, 4 * hidden), jnp.float32)
        results: tuple[Any, ...] = (gates, jnp.zeros((*leading, 0)), dbiases, state, state)
        operands: tuple[Any, ...] = (gates, y, weights, flags, y, state, state)
    else:
        results = (y, state, state, gates, y, y)
        operands = (gates, weights, jnp.zeros((1, 1, 2, 4 * hidden)), flags, state, state)
    call = functools.partial(
        _extension.call,
        f"fused_{name}",
        results,
        mode="lstm",
        starts_reversed=False,
        clip=False,
        clip_low=np.float32(0),
        clip_high=np.float32(0),
        clip_nan=False,
        tiling=tiling,
    )
    return JaxStep(call, operands, tuple)


@functools.cache
def _sequence(shape: tuple[int, ...], dtype: str) -> jax.Array:
    return jnp.tile(
        data.normal((1, 8, *shape[2:]), dtype, 0.3), (1, STEPS // 8) + (1,) * (len(shape) - 2)
    )
