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
TILINGS = [(32, 1, 8), (64, 1, 8), (128, 4, 8), (128, 1, 8), (256, 8, 8), (256, 4, 8)]
TILINGS += [(256, 4, 16), (512, 16, 8), (512, 16, 16)]  # hidden size, blocks, sequences
BLOCKS = 96  # most of an H100


def run(options: argparse.Namespace) -> dict[str, Any]:
    _extension.load()
    table = measure(
        Entry(
            f"hidden {hidden}, cluster_{blocks}x{sequences}, batch {clusters * sequences}",
            f"{dtype} {name}",
            _step(name, dtype, hidden, f"cluster_{blocks}x{sequences}", clusters * sequences),
        )
        for hidden, blocks, sequences in TILINGS
        for clusters in (1, BLOCKS // blocks)
        for dtype in ("bfloat16", "float32")
        for name in ("inference", "forward", "backward")
    )
    report.print_table("fused LSTM, µs a step", table)
    return table


def _step(name: str, dtype: str, hidden: int, tiling: str, batch: int) -> JaxStep:
    units, state = (1, STEPS, batch, 1, hidden), jnp.zeros((1, 1, batch, hidden))
    y, gates = _sequence(units, dtype), _sequence((*units, 4), dtype)
    shape = (1, 1, hidden, hidden, 4) if name == "backward" else (1, 1, hidden, 4, hidden)
    weights = data.normal(shape, "bfloat16" if dtype == "bfloat16" else "float16", 0.02)
    scale, flags = jnp.ones((1, 1)), jnp.zeros(units[:-1], jnp.uint8)
    if name == "backward":
        results = (gates, jax.ShapeDtypeStruct((*state.shape, 4), jnp.float32), state, state)
        operands: tuple[Any, ...] = (gates, y, weights, scale, flags, y, state, state)
    else:
        kept = (gates, y, y) if name == "forward" else (jnp.zeros(0),) * 3
        results = (y, state, state, *kept)
        operands = (gates, weights, scale, jnp.zeros((1, 1, hidden, 4)), flags, state, state)
    call = functools.partial(
        _extension.call,
        "fused_backward" if name == "backward" else "fused_forward",
        results,
        mode="lstm",
        starts_reversed=False,
        clip_low=np.float32(-np.inf),
        clip_high=np.float32(np.inf),
        clip_nan=False,
        tiling=tiling,
    )
    return JaxStep(call, operands, tuple)


@functools.cache
def _sequence(shape: tuple[int, ...], dtype: str) -> jax.Array:
    return jnp.tile(
        data.normal((1, 8, *shape[2:]), dtype, 0.3), (1, STEPS // 8) + (1,) * (len(shape) - 2)
    )
