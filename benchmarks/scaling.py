"""Time and memory of LSTM training at ten times the steps, and at ten times the batch."""

import argparse
from typing import Any

from benchmarks import report
from benchmarks.rnn import OURS, operands, ours
from benchmarks.rnn_peers import Shape
from benchmarks.timing import Entry, jax_step, measure

BASE = Shape("lstm", 100, 512, 128, 128)
SHAPES = {
    "base": BASE,
    "10x steps": BASE._replace(steps=10 * BASE.steps),
    "10x batch": BASE._replace(batch=10 * BASE.batch),
}


def run(options: argparse.Namespace) -> dict[str, Any]:
    table = measure(
        Entry(name, each, jax_step(ours("lstm", each), *operands(shape, "bfloat16", True)))
        for name, shape in SHAPES.items()
        for each in OURS
    )
    report.print_table("LSTM training, ms", table)
    for name in list(SHAPES)[1:]:
        for each in OURS:
            time, memory = (
                table[name][each][k] / table["base"][each][k] for k in ("ms", "peak_bytes")
            )
            print(f"{each}, {name}: {time:.1f}x the time, {memory:.1f}x the memory")
    return table
