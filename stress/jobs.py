"""Runs numbered checks in several processes, and counts how they end."""

import argparse
import collections
import concurrent.futures
import faulthandler
import math
import multiprocessing
import os
import sys
import time
from collections.abc import Callable

Outcome = tuple[str, str]  # a verdict such as "passed" or "failed", and what to print
EXCUSED = "beyond the dtype"  # the verdict on a miss that rounding explains

PROGRESS_SECONDS, STALL_SECONDS = 10, 150
# With these a reference compiles three times as fast. The older emitters make a scan quadratic in
# its length, so the checks keep theirs short.
QUICK_CPU_COMPILATION = (
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters "
    "--xla_cpu_parallel_codegen_split_count=1"
)


class Worker:
    """A process that runs one check at a time."""

    def __init__(self) -> None:
        self.pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def start(self, check: Callable[[int], Outcome], number: int) -> concurrent.futures.Future:
        self.number = number
        return self.pool.submit(_timed, check, number)


def _timed(check: Callable[[int], Outcome], number: int) -> tuple[Outcome, float]:
    faulthandler.enable()
    faulthandler.dump_traceback_later(STALL_SECONDS, exit=True)
    start = time.perf_counter()
    outcome = check(number)
    faulthandler.cancel_dump_traceback_later()
    return outcome, time.perf_counter() - start


def run_jobs(
    name: str,
    description: str,
    check: Callable[[int], Outcome],
    count: int,
    kind_of: Callable[[int], str] = lambda _: "all",
    most_excused: int | None = None,
) -> None:
    """Exits with an error if a check fails, or if over `most_excused` of `count` are excused."""
    parser = argparse.ArgumentParser(prog=f"python -m stress.{name}", description=description)
    parser.add_argument("--first", type=int, default=2000, help="the first problem's number")
    parser.add_argument("--count", type=int, default=count)
    parser.add_argument("--only", type=int, nargs="+", help="the problems to repeat, by number")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 16))
    parser.add_argument("--seconds", type=float, default=math.inf, help="start none after this")
    options = parser.parse_args()
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {QUICK_CPU_COMPILATION}"
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    numbers = options.only or list(range(options.first, options.first + options.count))
    verdicts, seconds = run_all(check, numbers, options.jobs, options.seconds)
    by_kind = collections.defaultdict(list)
    for number, each in seconds.items():
        by_kind[kind_of(number)].append(each)
    for kind, times in sorted(by_kind.items()):
        print(f"{kind}: {len(times)}, at {sum(times) / len(times):.1f} s each")
    is_lenient = most_excused is not None and excuses_too_many(verdicts, most_excused, count)
    sys.exit("failed" in verdicts.values() or len(verdicts) < len(numbers) or is_lenient)


def excuses_too_many(verdicts: dict[int, str], most: int, count: int) -> bool:
    """Also prints which were excused. `most` is for each `count` checks, or part of them."""
    excused = [number for number, verdict in verdicts.items() if verdict == EXCUSED]
    most *= math.ceil(len(verdicts) / count)
    print(f"{len(excused)} excused, of at most {most}: {_listed(excused)}")
    return len(excused) > most


def run_all(
    check: Callable[[int], Outcome], numbers: list[int], jobs: int, most_seconds: float = math.inf
) -> tuple[dict[int, str], dict[int, float]]:
    """The verdict and the seconds of each. Reports are printed as they come."""
    waiting, idle = collections.deque(numbers), [Worker() for _ in numbers[:jobs]]
    running: dict[concurrent.futures.Future, Worker] = {}
    verdicts, seconds = {}, {}
    start = last_progress = time.monotonic()
    while True:
        while idle and waiting and time.monotonic() - start < most_seconds:
            worker = idle.pop()
            running[worker.start(check, waiting.popleft())] = worker
        if not running or time.monotonic() - last_progress >= PROGRESS_SECONDS:
            last_progress, busy = time.monotonic(), [each.number for each in running.values()]
            progress = _progress(verdicts, busy, waiting)
            print(f"{last_progress - start:.0f} s: {progress}", flush=True)
        if not running:
            break
        ended, _ = concurrent.futures.wait(running, 1, concurrent.futures.FIRST_COMPLETED)
        for future in ended:
            worker = running.pop(future)
            try:
                (verdict, report), seconds[worker.number] = future.result()
            except Exception as error:  # also a process that crashed or stalled
                verdict, report = "failed", f"problem {worker.number}: {error!r}"
            verdicts[worker.number] = verdict
            if report:
                print(f"{verdict.upper()}: {report}", flush=True)
            if verdict == "failed":  # a CUDA error would fail all that the process ran later
                worker.pool.shutdown(wait=False)
                worker = Worker()
            idle.append(worker)
    for worker in idle:
        worker.pool.shutdown(wait=False)
    return verdicts, seconds


def _progress(verdicts: dict[int, str], busy: list[int], waiting: collections.deque[int]) -> str:
    """Enough to tell, if it is the last line, which problems passed."""
    parts = [f"{n} {each}" for each, n in collections.Counter(verdicts.values()).items()]
    if failed := [number for number, each in verdicts.items() if each == "failed"]:
        parts.append(f"failed are {_listed(failed)}")
    if busy:
        parts.append(f"running are {_listed(busy)}")
    if waiting:
        parts.append(f"not started from {waiting[0]} on")
    return "; ".join(parts)


def _listed(numbers: list[int]) -> str:
    return " ".join(map(str, sorted(numbers)))
