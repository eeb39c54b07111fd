"""Training steps of linear recurrences in stock JAX, with and without `jc.accelerate`."""

import argparse
import concurrent.futures
import functools
import sys
from collections.abc import Callable
from typing import Any

import jax

import jax_cudnn as jc
from benchmarks import data, report
from benchmarks.stock.linear import PROGRAMS
from benchmarks.timing import BYTES_PER_SECOND, Entry, JaxStep, is_wanted, measure

PEERS = ("gated-chunked",)  # rewritten by hand, so timed only as it is
MODELS = ("mamba", "s5")  # most of their traffic is between layers, so they have no floor

Cells = dict[str, dict[str, float]]


def run(options: argparse.Namespace) -> dict[str, Cells]:
    table = {
        row: measure_row(row, options.peers)
        for row in PROGRAMS
        if (is_wanted(row, options) or is_wanted(shape_of(row), options))
        and (options.peers or row not in PEERS)
    }
    for row, cells in table.items():
        plain = [table[each].get("stock", {}) for each in table if shape_of(each) == shape_of(row)]
        if timed := [cell for cell in plain if "ms" in cell]:
            cells["best plain"] = min(timed, key=lambda cell: cell["ms"])
    columns = ["accelerated", "stock", "best plain"] if options.peers else ["accelerated"]
    _print("training step, ms", table, [*columns, "floor"], lambda cell: f"{cell['ms']:.3g}")
    _print("XLA's scratch, MB", table, columns, lambda cell: f"{cell['scratch_bytes'] / 1e6:,.0f}")
    return table


def shape_of(row: str) -> str:
    return row.partition("-")[0]


def with_every_gradient(function: Callable[..., jax.Array]) -> Callable[..., Any]:
    """`(dy, *arguments)` to the result of `function(*arguments)` and each argument's gradient."""

    def step(dy: jax.Array, *arguments: Any) -> Any:
        y, pullback = jax.vjp(function, *arguments)
        return y, pullback(dy)

    return step


def bytes_moved(arguments: Any, y: jax.Array) -> int:
    """Each pass reads the arguments. One writes `y`; the other reads `dy` and writes gradients."""
    return 3 * sum(each.nbytes for each in jax.tree.leaves(arguments)) + 2 * y.nbytes


def measure_row(row: str, peers: bool) -> Cells:
    """Every step reads the same operands, since copies of the largest wouldn't fit."""
    function, arguments = PROGRAMS[row]()
    dy = data.like(jax.eval_shape(function, *arguments), 1.0)
    functions = {} if row in PEERS else {"accelerated": jc.accelerate(function)}
    if peers:
        functions["stock"] = function
    steps = {
        column: JaxStep(with_every_gradient(each), (dy, *arguments), tuple)
        for column, each in functions.items()
    }
    with concurrent.futures.ThreadPoolExecutor() as pool:
        compilations = {column: pool.submit(step.compile) for column, step in steps.items()}
    cells: Cells = {}
    for column, step in steps.items():
        cell = cells[column] = {}
        # Columns are timed apart, so that one which runs out of memory leaves the other's time.
        try:
            compilations[column].result()
            cell |= {"scratch_bytes": step.scratch_bytes(), "compile_s": step.compile_seconds}
            compiled = functools.partial(steps.__getitem__, column)
            cell |= measure([Entry(row, column, compiled)])[row][column]
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            cell["out_of_memory"] = True
            print(f"{row}: {column} ran out of memory", file=sys.stderr)
    bandwidth = BYTES_PER_SECOND.get(jax.devices()[0].device_kind)
    if bandwidth and row not in MODELS:
        cells["floor"] = {"ms": 1e3 * bytes_moved(arguments, dy) / bandwidth}
    return cells


def _print(
    title: str, table: dict[str, Cells], columns: list[str], figure: Callable[..., str]
) -> None:
    def text(cell: dict[str, float]) -> str:
        try:
            return figure(cell)
        except KeyError:
            return "out of memory" if "out_of_memory" in cell else ""

    lines = [[row, *(text(table[row].get(column, {})) for column in columns)] for row in table]
    report.print_rows([[title, *columns], *lines])
