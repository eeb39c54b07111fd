"""An LSTM's training time against its hidden size, beside the peers. `widths_chart` draws it."""

import argparse
import functools
from collections.abc import Iterator
from typing import Any

from benchmarks import report
from benchmarks.rnn import operands, ours
from benchmarks.rnn_peers import Shape, torch_step, tuned_scan
from benchmarks.timing import Entry, GraphedTorchStep, is_wanted, jax_step, measure

STEPS, BATCH = 256, 32
HIDDEN = 32, 64, 128, 256, 384, 512, 520, 768, 1024, 1536, 2048  # past 512, a grid takes over
DTYPES = ("float32", "bfloat16")


def run(options: argparse.Namespace) -> dict[str, Any]:
    table = measure(
        entry
        for hidden in reversed(HIDDEN)
        if is_wanted(str(hidden), options)
        for dtype in DTYPES
        for entry in _entries(Shape("lstm", STEPS, BATCH, hidden, hidden), dtype, options.peers)
    )
    report.print_table(f"LSTM training, {STEPS} steps, batch {BATCH}, ms", table)
    for dtype in DTYPES:
        report.print_speedup(table, "None", ("graphed", "scan"), f" {dtype}")
    return {"steps": STEPS, "batch": BATCH, "training": table}


def _entries(shape: Shape, dtype: str, with_peers: bool) -> Iterator[Entry]:
    row, arrays = f"{shape.hidden} {dtype}", operands(shape, dtype, training=True)
    for implementation in (None, "cudnn"):
        yield Entry(row, str(implementation), jax_step(ours("lstm", implementation), *arrays))
    if with_peers:
        yield Entry(row, "scan", jax_step(functools.partial(tuned_scan, "lstm"), *arrays))
        yield Entry(row, "graphed", lambda: GraphedTorchStep(torch_step(shape, dtype, True)))
