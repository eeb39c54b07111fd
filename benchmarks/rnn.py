"""RNN shapes in three dtypes, for inference and for training."""

import argparse
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jax_cudnn as jc
from benchmarks import data, report
from benchmarks.rnn_peers import SHAPES, Shape, experimental_step, torch_step, tuned_scan
from benchmarks.timing import Entry, GraphedTorchStep, is_wanted, jax_step, measure
from jax_cudnn import _extension

DTYPES = ("float32", "bfloat16", "float16")
PEERS = ("scan", "experimental", "torch", "graphed")
OURS = ("fused", "cudnn")
WITH_LENGTHS = ("tagger", "speech", "ptb")

_rng = np.random.default_rng(0)


def run(options: argparse.Namespace) -> dict[str, Any]:
    names = [name for name in SHAPES if is_wanted(name, options)]
    tables = {}
    for mode in options.modes:
        table = tables[mode] = measure(
            Entry(f"{name} {dtype}", column, build(), times_first_call=column == "cudnn")
            for name in names
            for dtype in DTYPES
            for column, build in _columns(name, dtype, mode == "training").items()
            if _is_wanted_column(column, options)
        )
        report.print_table(f"RNN {mode}, ms", table)
        for implementation, dtype in itertools.product((*OURS, "None"), DTYPES):
            report.print_speedup(table, implementation, PEERS, f" {dtype}")
        for dtype in DTYPES:
            report.print_speedup(table, "fused", ["cudnn"], f" {dtype}")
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
    sizes["proj_size"] = shape.proj_size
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


def _is_wanted_column(column: str, options: argparse.Namespace) -> bool:
    if options.columns:
        return column in options.columns
    return options.peers or column.split()[0] not in PEERS


def _columns(name: str, dtype: str, training: bool) -> dict[str, Callable[[], Any]]:
    """What builds the step of each column."""
    shape = SHAPES[name]
    arrays, is_wide = operands(shape, dtype, training), shape.hidden > 512
    scan = functools.partial(tuned_scan, shape.cell)
    torch = functools.partial(torch_step, shape, dtype, training)

    def step(function: Any, *draw: Any) -> Callable[[], Any]:
        return functools.partial(jax_step, function, *arrays, *draw)

    def draw_lengths() -> tuple[jax.Array]:
        return (jax.device_put(_rng.integers(shape.steps // 2, shape.steps + 1, shape.batch)),)

    def draw_resets() -> tuple[jax.Array]:
        return (jax.device_put(_rng.random((shape.steps, shape.batch)) < 0.02),)

    columns = {}
    for each in OURS:
        columns[each] = step(ours(shape.cell, each))
        if training and name in WITH_LENGTHS:
            columns[f"{each} lengths"] = step(ours(shape.cell, each, "lengths"), draw_lengths)
    if is_wide:
        columns["xla"] = step(ours(shape.cell, "xla"))
    columns["None"] = step(ours(shape.cell, None))
    if training and name == "tagger":
        columns["vmap"] = step(jax.vmap(ours(shape.cell, None), in_axes=(None, 1), out_axes=1))
    if training and name == "rl":
        columns["fused resets"] = step(ours("gru", "fused", "resets"), draw_resets)
        columns["scan resets"] = step(scan, draw_resets)
    if shape.cell == "lstm" and dtype == "float32" and not shape.proj_size:
        columns["experimental"] = functools.partial(experimental_step, shape, *arrays)
    # PyTorch's steps are built in their turn, to spare memory.
    peers = {"torch": lambda: torch, "graphed": lambda: lambda: GraphedTorchStep(torch())}
    return columns | {"scan": step(scan)} | peers
