"""Six depthwise convolutions, beside their floor and with many calls in each program."""

import argparse
import functools
import math
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jax_cudnn as jc
from benchmarks import report
from benchmarks.conv import (
    Shape,
    in_lax,
    many_calls,
    operand_sets,
    ours,
    per_call,
    sample_of,
    torch_step,
)
from benchmarks.timing import Entry, GraphedTorchStep, JaxStep, is_wanted, measure

SHAPES = {
    "segmenter": Shape((16, 65, 65, 728), 728, 3, "float32", dilation=2, groups=728),
    "separator": Shape((32, 1024, 256), 256, 5, "float32", dilation=8, groups=256),
    "state-space": Shape((8, 2048, 1024), 1024, 4, "bfloat16", groups=1024, causal=True),
    "conformer": Shape((32, 400, 512), 512, 31, "bfloat16", groups=512),
    "depthwise": Shape((128, 56, 56, 96), 96, 7, "bfloat16", groups=96),
    "mobile": Shape((128, 56, 56, 144), 144, 3, "bfloat16", stride=2, groups=144),
}
PRODUCTS_PER_SECOND = 33.5e12  # float32 multiply-adds, by the data sheets of the H100 and H200 SXM


def run(options: argparse.Namespace) -> dict[str, Any]:
    shapes = {name: shape for name, shape in SHAPES.items() if is_wanted(name, options)}
    tables = {}
    for mode in options.modes:
        training = mode == "training"
        table = tables[mode] = {
            name: _measure(name, shape, training, options.peers) for name, shape in shapes.items()
        }
        report.print_table(f"depthwise {mode}, ms", table)
        report.print_table("the arrays of one call, bytes", table, "peak_bytes")
        report.print_speedup(table, "fused", ["cudnn", "lax", "graphed"])
        report.print_speedup(table, "None, channels first", ["lax, channels first"])
        gaps = {name: row["fused"]["ms"] / row["floor"]["ms"] for name, row in table.items()}
        if gaps:
            listed = ", ".join(f"{name} {gap:.2f}x" for name, gap in gaps.items())
            mean = statistics.geometric_mean(gaps.values())
            print(f"fused over the floor: geometric mean {mean:.2f}x; {listed}")
    return tables


def _measure(name: str, shape: Shape, training: bool, peers: bool) -> dict[str, dict[str, float]]:
    sets = operand_sets(shape)
    row = measure(_entries(name, shape, sets, training, peers))[name]
    row = {
        column: cell if column == "graphed" else per_call(cell, sets)
        for column, cell in row.items()
    }
    # The copies move x and y twice. Each pass moves them once.
    passes, (_, dy, _) = 3 if training else 1, sets[0]
    products = passes * math.prod(dy.shape) * shape.window**shape.rank
    moving = passes / 2 * row.pop("copies")["ms"]
    return row | {"floor": {"ms": max(moving, 1e3 * products / PRODUCTS_PER_SECOND)}}


def _entries(name: str, shape: Shape, sets: Any, training: bool, peers: bool) -> Iterator[Entry]:
    def entry(column: str, function: Callable[..., jax.Array], sets: Any = sets) -> Entry:
        return Entry(name, column, many_calls(function, sets, training))

    copies = JaxStep(lambda sets: sample_of([(-dy, -x) for _, dy, x in sets]), (sets,), tuple)
    yield Entry(name, "copies", copies)
    for column in ("fused", "cudnn"):
        yield entry(column, functools.partial(ours, shape, column))
    if not peers:
        return
    yield entry("lax", functools.partial(in_lax, shape, jax.lax))
    yield Entry(name, "graphed", lambda: GraphedTorchStep(torch_step(shape, training)))
    moved = [(w, *(jnp.moveaxis(each, -1, 1) for each in images)) for w, *images in sets]
    for column, lax in (("None", jc.lax), ("lax", jax.lax)):
        function = functools.partial(in_lax, shape, lax, layout="NC{}")
        yield entry(f"{column}, channels first", function, moved)
