"""Whether `jc.accelerate` keeps its promises of time, memory and compiling, on risky loops."""

import argparse
import statistics
import sys
from typing import Any

from benchmarks import report
from benchmarks.loops import costs, promises
from benchmarks.loops.program import HALVES, LONGER, Loop
from benchmarks.loops.programs import LOOPS
from benchmarks.timing import is_wanted
from jax_cudnn import _extension

# Each column's heading, its figure, and the unit of that.
FIGURES = (
    ("ms", "ms", 1),
    ("scratch, MiB", "scratch_bytes", promises.MIB),
    (f"at {LONGER}× the steps", "longer_scratch_bytes", promises.MIB),
    ("compiling, s", "compile_s", 1),
)
VERDICTS = ("time", "memory", "compiling", "level")


def run(options: argparse.Namespace) -> dict[str, Any]:
    _extension.load()  # The programs that other processes compile call our handlers.
    loops = [loop for loop in LOOPS.values() if _is_wanted(loop, options)]
    compiled, results = costs.compile_all(loops, options.jobs, options.as_gpu), {}
    for half in HALVES:
        rows = {loop.name: _row(loop, compiled[loop.name]) for loop in loops if loop.half == half}
        if rows:
            print_half(half, rows)
        results |= rows
    return results


def _is_wanted(loop: Loop, options: argparse.Namespace) -> bool:
    is_named = any(is_wanted(name, options) for name in (loop.name, loop.kind, loop.half))
    return is_named and loop.program().mode in options.modes


def _row(loop: Loop, compiled: costs.Sides) -> dict[str, Any]:
    row: dict[str, Any] = {"kind": loop.kind, "half": loop.half, "steps": loop.steps}
    try:
        sides = costs.measure(loop, compiled)
    except Exception as error:  # To run out of memory is a result, and the other loops still count.
        row["error"] = f"{type(error).__name__}: {error}"
    else:
        row |= sides | {"kept": promises.kept(sides["stock"], sides["accelerated"])}
    print(f"{loop.name}: {row.get('error') or ', '.join(_cells(row))}", file=sys.stderr)
    return row


def print_half(half: str, rows: dict[str, Any]) -> None:
    measured = {name: row for name, row in rows.items() if "error" not in row}
    headings = [f"{half}, stock / accelerated", "speed", *(f[0] for f in FIGURES), *VERDICTS]
    report.print_rows([headings, *([name, *_cells(row)] for name, row in measured.items())])
    good = sum(all(row["kept"].values()) for row in measured.values())
    print(f"{good} of {len(rows)} loops keep every promise")
    if measured:
        mean = statistics.geometric_mean(map(_speed, measured.values()))
        print(f"accelerated over stock: geometric mean {mean:.2f}x")
    for name, row in rows.items():
        if "error" in row:
            print(f"    {name} failed: {row['error'].splitlines()[0]}")


def _speed(row: dict[str, Any]) -> float:
    return row["stock"]["ms"] / row["accelerated"]["ms"]


def _cells(row: dict[str, Any]) -> list[str]:
    pairs = (
        " / ".join(_figure(row[side][key] / unit) for side in costs.SIDES if key in row[side])
        for _, key, unit in FIGURES
    )
    words = {True: "yes", False: "NO", None: ""}
    return [f"{_speed(row):.2f}x", *pairs, *(words[row["kept"].get(name)] for name in VERDICTS)]


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{round(value, 4):.3g}"
