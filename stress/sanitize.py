"""Runs compute-sanitizer on each small part of `stress.kernels`, in processes side by side."""

import argparse
import concurrent.futures
import functools
import itertools
import os
import subprocess
import sys
import time

from stress.kernels import SMALL_PARTS

TOOLS = ("racecheck", "memcheck")  # the slower first
OPTIONS = (
    *("--report-api-errors", "no", "--target-processes", "application-only"),
    *("--error-exitcode", "1", "--print-limit", "5"),
    *("--launch-timeout", "0"),  # on busy cores, JAX takes longer to start than it would wait
    # Only the kernels that we compile at run time are checked. XLA's would take most of the time.
    *("--kernel-name", "kns=recurrence_", "--kernel-name", "kns=depthwise_"),
    *("--kernel-name", "kns=tiled_scan_"),
    *("--kernel-name", "kns=small_scan_", "--kernel-name", "kns=deep_scan_"),
)


def is_clean(seconds: int, tool: str, part: str) -> bool:
    limit = "timeout", "--kill-after=3", str(seconds)  # it ends the sanitizer's children too
    program = sys.executable, "-m", "stress.kernels", "--only", part
    start = time.monotonic()
    done = subprocess.run(
        [*limit, "compute-sanitizer", "--tool", tool, *OPTIONS, *program],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    summaries = [line.strip("= ") for line in done.stdout.splitlines() if " SUMMARY: " in line]
    passed = done.returncode == 0 and bool(summaries) and "SUMMARY: 0 " in summaries[-1]
    report = summaries[-1] if passed else f"FAILED with status {done.returncode}\n{done.stdout}"
    print(f"{tool} {part}, {time.monotonic() - start:.0f} s: {report}", flush=True)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m stress.sanitize", description=__doc__)
    parser.add_argument("--tools", nargs="+", default=TOOLS)
    parser.add_argument("--only", nargs="+", default=list(SMALL_PARTS), metavar="PART")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 16))
    parser.add_argument("--seconds", type=int, default=90, help="the limit of each process")
    options = parser.parse_args()
    tools, parts = zip(*itertools.product(options.tools, options.only), strict=True)
    with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
        clean = list(pool.map(functools.partial(is_clean, options.seconds), tools, parts))
    print(f"{sum(clean)} of {len(clean)} are clean")
    sys.exit(not all(clean))


if __name__ == "__main__":
    main()
