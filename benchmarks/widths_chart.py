"""Draws the widths suite's results: an LSTM's training time against its hidden size."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

# The colours and the markers both tell them apart, for any reader's eyes.
SERIES = {
    "None": ("jax_cudnn", "#0072b2", "o"),
    "cudnn": ('jax_cudnn on "cudnn"', "#56b4e9", "D"),
    "graphed": ("PyTorch in a CUDA graph", "#d55e00", "s"),
    "scan": ("lax.scan, unrolled", "#777777", "^"),
}
# Text stays text, and the same results give the same file.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "widths", "font.size": 10}


def draw(results: dict[str, Any]) -> Figure:
    suite, times = results["widths"], {}
    for row, cells in suite["training"].items():
        hidden, dtype = row.split()
        times.setdefault(dtype, {})[int(hidden)] = cells
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    (panels,) = figure.subplots(1, len(times), sharey=True, squeeze=False)
    for axes, (dtype, rows) in zip(panels, times.items(), strict=True):
        for column, (label, colour, marker) in SERIES.items():
            if sizes := sorted(hidden for hidden in rows if column in rows[hidden]):
                ms = [rows[hidden][column]["ms"] for hidden in sizes]
                emphasis = {"linewidth": 2.2, "zorder": 3} if column == "None" else {"linewidth": 1}
                axes.loglog(sizes, ms, marker=marker, ms=4, color=colour, label=label, **emphasis)
        powers = [hidden for hidden in sorted(rows) if hidden.bit_count() == 1]
        axes.set_xticks(powers, [f"{hidden:,}" for hidden in powers])
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.set(title=dtype, xlabel="Hidden size")
        axes.grid(color="#e5e5e5")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Milliseconds (lower is better)")
    sizes = f"{suite['steps']} steps, batch {suite['batch']}"
    figure.suptitle(f"An LSTM's forward and backward pass: {sizes}, {results['setting']['gpu']}")
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(SERIES), frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.widths_chart", description=__doc__)
    parser.add_argument("json", type=Path, help="results of the widths suite")
    parser.add_argument("--chart", type=Path, default=Path("lstm-widths.svg"))
    options = parser.parse_args()
    with matplotlib.rc_context(STYLE):
        draw(json.loads(options.json.read_text())).savefig(options.chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
