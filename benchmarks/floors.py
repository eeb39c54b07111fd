"""Sets the fused kernels' training times beside their floors, and draws a chart of them."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks import report
from benchmarks.rnn import DTYPES, PEERS
from benchmarks.rnn_peers import SHAPES, Shape
from benchmarks.timing import BYTES_PER_SECOND

# The data sheets of the H100 and H200 SXM, by the bytes of a value.
FLOPS = {4: 495e12, 2: 989e12}
# Per unit and step, an LSTM writes y and what it keeps (7), reads 5 of that and dy (6), writes the
# gates' gradients (4), and reads them for three products, one with the previous h (13). A feed
# spares it the input's product, so that isn't counted.
VALUES_MOVED = 30


def floors(shape: Shape, dtype: str, results: dict[str, Any]) -> dict[str, float]:
    """Milliseconds."""
    rows, directions = shape.steps * shape.batch, 1 + shape.bidirectional
    inputs = shape.inputs + (shape.layers - 1) * shape.outputs
    gates, itemsize = 4 if shape.cell == "lstm" else 3, 4 if dtype == "float32" else 2
    matrices = [gates * shape.hidden * (shape.proj_size or shape.hidden)]
    if shape.proj_size:
        matrices.append(shape.hidden * shape.proj_size)
    weights = directions * (gates * shape.hidden * inputs + shape.layers * sum(matrices))
    moved = rows * (VALUES_MOVED * directions * shape.hidden * shape.layers + 3 * inputs)
    step = sum(quickest_step(each, dtype, results["tilings"]) for each in matrices)
    return {
        "arithmetic": 1e3 * 6 * rows * weights / FLOPS[itemsize],
        "bytes": 1e3 * moved * itemsize / BYTES_PER_SECOND[results["setting"]["gpu"]],
        "latency": 1e-3 * shape.steps * shape.layers * step,
    }


def quickest_step(weights: int, dtype: str, tilings: dict[str, Any]) -> float:
    """Microseconds for both passes, of the widest timed LSTM that has no more recurrent weights."""
    timed = "float32" if dtype == "float32" else "bfloat16"
    sizes = {name: int(name.split()[1].rstrip(",")) for name in tilings}
    hidden = max(each for each in sizes.values() if 4 * each**2 <= weights)
    rows = [row for name, row in tilings.items() if sizes[name] == hidden]
    return sum(min(row[f"{timed} {way}"]["ms"] for row in rows) for way in ("forward", "backward"))


def draw(path: Path, times: dict[str, Any], limits: dict[str, dict[str, float]]) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, dtype in zip(figure.subplots(1, 3, sharex=True, sharey=True), DTYPES, strict=True):
        rows = [row for row in limits if row.endswith(f" {dtype}")]
        series = {
            "best peer": [min(times[r][p]["ms"] for p in PEERS if p in times[r]) for r in rows],
            "fused": [times[row]["fused"]["ms"] for row in rows],
            "highest floor": [max(limits[row].values()) for row in rows],
        }
        for (label, values), marker in zip(series.items(), "s*|", strict=True):
            axes.semilogx(values, np.arange(len(rows)), marker, markersize=9, label=label)
        axes.set_yticks(range(len(rows)), [row.split()[0] for row in rows])
        axes.set(title=f"Training in {dtype}", xlabel="ms a step")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.grid(axis="y")
    axes.invert_yaxis()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.floors", description=__doc__)
    parser.add_argument("json", type=Path, nargs="+", help="results of the rnn and tilings suites")
    parser.add_argument("--chart", type=Path, default=Path("rnn-training.png"))
    options = parser.parse_args()
    results = {k: v for path in options.json for k, v in json.loads(path.read_text()).items()}
    times = results["rnn"]["training"]
    limits = {
        row: floors(SHAPES[row.split()[0]], row.split()[1], results)
        for row in times
        if "fused" in times[row]
    }
    table = {row: {name: {"ms": ms} for name, ms in each.items()} for row, each in limits.items()}
    report.print_table("floors, ms", table)
    draw(options.chart, times, limits)


if __name__ == "__main__":
    main()
