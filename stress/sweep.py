"""Checks seeded random problems of every operation against float64, on poisoned memory."""

import jax
import jax.numpy as jnp

# The tests' settings, before JAX starts.
import tests.conftest  # noqa: F401

# isort: split
from stress.jobs import Outcome, run_jobs
from tests import test_ctc, test_lrn
from tests.conv.cases import check_random_problem
from tests.rnn.cases import random_case
from tests.rnn.test_fused import random_fused_case

# Each takes a seed and an implementation.
CHECKS = [
    ("rnn", "cudnn", lambda seed, name: random_case(seed).check(name)),
    ("rnn", "fused", lambda seed, name: random_fused_case(seed).check(name)),
    ("conv", "cudnn", check_random_problem),
    ("ctc", "cudnn", test_ctc.check_random_batch),
    ("lrn", "cudnn", test_lrn.check_random_problem),
]


def poison_memory() -> None:
    """Leaves NaNs, in every floating dtype, in the part of XLA's pool that comes next."""
    sizes = [2**power for power in range(8, 26) for _ in range(2)]
    jax.block_until_ready([jnp.full(size, 0xFF, jnp.uint8) for size in sizes])


def check(job: int) -> Outcome:
    seed, kind = divmod(job, len(CHECKS))
    operation, implementation, run = CHECKS[kind]
    try:
        poison_memory()
        run(seed, implementation)
        return "passed", ""
    except Exception as error:
        report = f"problem {job} ({operation} on {implementation}, seed {seed}): {error}"
        is_inexact = isinstance(error, AssertionError)
    if is_inexact:
        try:
            with jax.default_device(jax.devices("cpu")[0]):
                run(seed, "xla")
        except AssertionError:
            return "beyond the dtype, as plain JAX on the CPU misses the tolerance too", report
    return "failed", report


if __name__ == "__main__":
    run_jobs("sweep", __doc__, check, count=1000)
