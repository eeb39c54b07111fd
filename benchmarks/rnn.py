"""Ten RNN shapes in float32 and bfloat16, for inference and for training."""

import argparse
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jax_cudnn as jc
from benchmarks import data, report
from benchmarks.rnn_peers import SHAPES, Shape, experimental_step, torch_step, tuned_scan
from benchmarks.timing import Entry, is_wanted, jax_step, measure
from jax_cudnn import _extension

DTYPES = ("float32", "bfloat16")
PEERS = ("scan", "experimental", "torch")
OURS = ("fused", "cudnn")
WITH_LENGTHS = ("tagger", "speech", "ptb")

_rng = np.random.default_rng(0)


def run(options: argparse.Namespace) -> dict[str, Any]:
    names = [name for name in SHAPES if is_wanted(name, options)]
    tables = {}
    for mode in options.modes:
        table = tables[mode] = measure(
            entry
            for name in names
            for dtype in DTYPES
            for entry in _entries(name, dtype, mode == "training", options.peers)
        )
        report.print_table(f"RNN {mode}, ms", table)
        for implementation, dtype in itertools.product(OURS, DTYPES):
            report.print_speedup(table, implementation, PEERS, dtype)
        for dtype in DTYPES:
            report.print_speedup(table, "fused", ["cudnn"], dtype)
        report.print_speedup(table, "cudnn", ["experimental"])
        report.print_speedup(table, "fused resets", ["scan resets"])
        report.print_speedup(table, "None", (*OURS, "xla"))
        report.print_slowest_first_call(table, "cudnn")
    held = _extension.load().arena_bytes()
    print(f"held outside XLA's pool: {held / 2**20:.0f} MiB")
    return tables | {"arena_bytes": held}


def operands(shape: Shape, dtype: str, training: bool) -> tuple[Any, jax.Array, jax.Array | None]:
    """The weights, `x`, and for training `dy`."""
    weights, *sequences = _types(shape, dtype, training)
    return data.like(weights, (3 * shape.hidden) ** -0.5), *data.like(sequences, 1.0)


@functools.cache
def _types(shape: Shape, dtype: str, training: bool = False) -> tuple[Any, ...]:
    sizes = {"num_layers": shape.layers, "bidirectional": shape.bidirectional, "dtype": dtype}
    weights = jax.eval_shape(
        lambda: jc.init_weights(jax.random.key(0), shape.cell, shape.inputs, shape.hidden, **sizes)
    )
    x, dy = (
        jax.ShapeDtypeStruct((shape.steps, shape.batch, n), dtype)
        for n in (shape.inputs, shape.outputs)
    )
    return weights, x, dy if training else None


def ours(cell: str, implementation: str | None, extra: str | None = None) -> Any:
    """`(weights, x, [extra]) -> y`, where `extra` names a further traced argument."""

    def function(weights: Any, x: jax.Array, *rest: jax.Array) -> jax.Array:
        more = {extra: rest[0]} if extra else {}
        return getattr(jc, cell)(
            weights, x, time_major=True, implementation=implementation, **more
        )[0]

    return function


def _entries(name: str, dtype: str, training: bool, peers: bool) -> Iterator[Entry]:
    shape, row = SHAPES[name], f"{name} {dtype}"
    arrays = operands(shape, dtype, training)

    def draw_lengths() -> tuple[jax.Array]:
        return (jax.device_put(_rng.integers(shape.steps // 2, shape.steps + 1, shape.batch)),)

    def draw_resets() -> tuple[jax.Array]:
        return (jax.device_put(_rng.random((shape.steps, shape.batch)) < 0.02),)

    for implementation in OURS[shape.hidden > 512 :]:
        step = jax_step(ours(shape.cell, implementation), *arrays)
        yield Entry(row, implementation, step, times_first_call=implementation == "cudnn")
        if training and name in WITH_LENGTHS:
            step = jax_step(ours(shape.cell, implementation, "lengths"), *arrays, draw_lengths)
            yield Entry(row, f"{implementation} lengths", step)
    if shape.hidden > 512:
        yield Entry(row, "xla", jax_step(ours(shape.cell, "xla"), *arrays))
    yield Entry(row, "None", jax_step(ours(shape.cell, None), *arrays))
    if training and name == "tagger":
        mapped = jax.vmap(ours(shape.cell, None), in_axes=(None, 1), out_axes=1)
        yield Entry(row, "vmap", jax_step(mapped, *arrays))
    if training and name == "rl":
        yield Entry(
            row, "fused resets", jax_step(ours("gru", "fused", "resets"), *arrays, draw_resets)
        )
        if peers:
            scan = functools.partial(tuned_scan, "gru")
            yield Entry(row, "scan resets", jax_step(scan, *arrays, draw_resets))
    if peers:
        yield Entry(row, "scan", jax_step(functools.partial(tuned_scan, shape.cell), *arrays))
        if shape.cell == "lstm" and dtype == "float32":
            yield Entry(row, "experimental", experimental_step(shape, *arrays))
        yield Entry(row, "torch", functools.partial(torch_step, shape, dtype, training))
