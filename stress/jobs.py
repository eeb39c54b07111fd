"""Runs numbered checks in several processes, and counts how they end."""

import argparse
import collections
import concurrent.futures
import multiprocessing
import os
import sys
from collections.abc import Callable

Outcome = tuple[str, str]  # a verdict such as "passed" or "failed", and what to print


def run_jobs(name: str, description: str, check: Callable[[int], Outcome], count: int) -> None:
    parser = argparse.ArgumentParser(prog=f"python -m stress.{name}", description=description)
    parser.add_argument("--first", type=int, default=2000, help="the first problem's number")
    parser.add_argument("--count", type=int, default=count)
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 16))
    options = parser.parse_args()
    verdicts: collections.Counter[str] = collections.Counter()
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(options.jobs, context) as pool:
        problems = range(options.first, options.first + options.count)
        for verdict, report in (pool.map if options.jobs > 1 else map)(check, problems):
            verdicts[verdict] += 1
            if report:
                print(report, flush=True)
            if verdicts.total() % 50 == 0 or verdicts.total() == options.count:
                print("; ".join(f"{n} {each}" for each, n in verdicts.items()), flush=True)
    sys.exit(verdicts["failed"] > 0)
