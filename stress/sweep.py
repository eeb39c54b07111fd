"""Checks seeded random problems of every operation against float64, on poisoned memory."""

import argparse
import concurrent.futures
import multiprocessing
import os
import sys
import traceback

import jax
import jax.numpy as jnp

# The tests' settings, before JAX starts.
import tests.conftest  # noqa: F401

# isort: split
from tests import test_ctc, test_lrn
from tests.conv.cases import check_random_problem
from tests.rnn.cases import random_case
from tests.rnn.test_fused import random_fused_case

CHECKS = {
    "rnn cudnn": lambda seed: random_case(seed).check("cudnn"),
    "rnn fused": lambda seed: random_fused_case(seed).check("fused"),
    "conv": lambda seed: check_random_problem(seed, "cudnn"),
    "ctc": lambda seed: test_ctc.check_random_batch(seed, "cudnn"),
    "lrn": lambda seed: test_lrn.check_random_problem(seed, "cudnn"),
}


def poison_memory() -> None:
    """Leaves NaNs, in every floating dtype, in the part of XLA's pool that comes next."""
    sizes = [2**power for power in range(8, 26) for _ in range(2)]
    jax.block_until_ready([jnp.full(size, 0xFF, jnp.uint8) for size in sizes])


def check(job: int) -> str | None:
    """What went wrong, if anything."""
    seed, kind = divmod(job, len(CHECKS))
    name = list(CHECKS)[kind]
    try:
        poison_memory()
        CHECKS[name](seed)
    except Exception:
        return f"problem {job} ({name}, seed {seed}):\n{traceback.format_exc(limit=-1)}"
    return None


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m stress.sweep", description=__doc__)
    parser.add_argument("--first", type=int, default=1000, help="the first problem's number")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 16))
    options = parser.parse_args()
    failures = 0
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(options.jobs, context) as pool:
        problems = range(options.first, options.first + options.count)
        for done, failure in enumerate((pool.map if options.jobs > 1 else map)(check, problems), 1):
            if failure:
                failures += 1
                print(failure)
            if done % 100 == 0 or done == options.count:
                print(f"{done} problems, {failures} failed", flush=True)
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
