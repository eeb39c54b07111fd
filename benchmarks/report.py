"""Prints measurements as Markdown tables, and the figures that the targets speak of."""

import statistics
from collections.abc import Iterable, Mapping

Table = Mapping[str, Mapping[str, Mapping[str, float]]]


def print_table(title: str, table: Table, unit: str = "ms") -> None:
    columns = list(dict.fromkeys(column for row in table.values() for column in row))
    lines = [[title, *columns]]
    for name, row in table.items():
        lines.append(
            [name, *(f"{row[c][unit]:.3g}" if unit in row.get(c, ()) else "" for c in columns)]
        )
    print_rows(lines)


def print_rows(lines: list[list[str]]) -> None:
    """The first line holds the headings."""
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    print()
    for line in [lines[0], ["-" * width for width in widths], *lines[1:]]:
        print("|", " | ".join(map(str.ljust, line, widths)), "|")


def print_speedup(table: Table, ours: str, others: Iterable[str], suffix: str = "") -> None:
    """Our speed over the fastest of `others`, on the rows that end with `suffix`."""
    others = list(others)
    ratios = {
        name: min(row[other]["ms"] for other in others if other in row) / row[ours]["ms"]
        for name, row in table.items()
        if name.endswith(suffix) and ours in row and any(other in row for other in others)
    }
    if ratios:
        worst = min(ratios, key=ratios.__getitem__)
        print(
            f"{ours} over the fastest of {'/'.join(others)}{suffix and ',' + suffix}: geometric "
            f"mean {statistics.geometric_mean(ratios.values()):.2f}x on {len(ratios)} rows, least "
            f"{ratios[worst]:.2f}x ({worst})"
        )


def print_slowest_first_call(table: Table, ours: str) -> None:
    calls = [(row[ours]["first_call_s"], name) for name, row in table.items() if ours in row]
    if calls:
        print(
            f"{ours}, slowest first call with compilation: {max(calls)[0]:.1f} s ({max(calls)[1]})"
        )
