"""Training steps of loops that are no plain cell, with and without `jc.accelerate`."""

import argparse
import functools
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jax_cudnn as jc
from benchmarks import report
from benchmarks.stock.other_loops import DEEP, LARGE, PROGRAMS, SMALL
from benchmarks.timing import Entry, JaxStep, is_wanted, measure

Cells = dict[str, dict[str, float]]
COLUMNS = "accelerated", "unroll 1", "unroll 8"


def run(options: argparse.Namespace) -> dict[str, Cells]:
    table = {row: measure_row(row, options.peers) for row in PROGRAMS if is_wanted(row, options)}
    for title, group in {"small states": SMALL, "deep cells": DEEP, "rescheduled": LARGE}.items():
        rows = {row: table[row] for row in group if row in table}
        lines = [
            [row, *(_text(cells.get(name)) for name in COLUMNS)] for row, cells in rows.items()
        ]
        if rows and options.peers:
            gains = list(map(gain, rows.values()))
            lines = [[*line, f"{ratio:.2f}"] for line, ratio in zip(lines, gains, strict=True)]
            lines.append(["geometric mean", "", "", "", f"{statistics.geometric_mean(gains):.2f}"])
        if rows:
            report.print_rows([[title, *COLUMNS, *["gain"] * options.peers], *lines])
    return table


def gain(cells: Cells) -> float:
    return min(cells[name]["ms"] for name in COLUMNS[1:] if name in cells) / cells[COLUMNS[0]]["ms"]


def step_of(function: Callable[..., jax.Array], *arguments: Any) -> Callable[..., Any]:
    """The gradient of the first argument; or the results, if they are integers."""
    if jnp.issubdtype(jax.eval_shape(function, *arguments).dtype, jnp.integer):
        return function

    def loss(*arguments: Any) -> jax.Array:
        ys = function(*arguments)
        return jnp.sin(ys.astype(jnp.promote_types(ys.dtype, jnp.float32)) + 1).mean()

    return jax.grad(loss)


def measure_row(row: str, peers: bool) -> Cells:
    with jax.enable_x64(row == "orbit"):
        function, arguments = PROGRAMS[row]()
        functions = {"accelerated": jc.accelerate(functools.partial(function, 1))}
        for unroll in ((1,) if row in LARGE else (1, 8)) * peers:
            functions[f"unroll {unroll}"] = functools.partial(function, unroll)
        steps = {k: JaxStep(step_of(f, *arguments), arguments, tuple) for k, f in functions.items()}
        for step in steps.values():
            step.compile()
        cells = measure([Entry(row, k, functools.partial(steps.__getitem__, k)) for k in steps])[
            row
        ]
    for column, step in steps.items():
        cells[column] |= {"scratch_bytes": step.scratch_bytes(), "compile_s": step.compile_seconds}
    return cells


def _text(cell: dict[str, float] | None) -> str:
    if not cell:
        return ""
    return f"{cell['ms']:.3g} ms, {cell['scratch_bytes'] / 1e6:,.0f} MB, {cell['compile_s']:.1f} s"
