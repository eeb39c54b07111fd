"""Checks seeded random problems of every operation against float64, on poisoned memory."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

# The tests' settings, before JAX starts.
import tests.conftest  # noqa: F401

# isort: split
from stress import problems
from stress.jobs import Outcome, run_jobs
from tests import test_ctc, test_lrn
from tests.checks import Inexact
from tests.conv import depthwise_cases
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
    ("rnn options", "cudnn", functools.partial(problems.check_rnn, kernels="cudnn")),
    ("rnn options", "fused", functools.partial(problems.check_rnn, kernels="fused")),
    ("conv options", "cudnn", problems.check_conv),
    ("ctc options", "cudnn", problems.check_ctc),
    ("lrn options", "cudnn", problems.check_lrn),
    ("depthwise", "fused", depthwise_cases.check_random_problem),
    ("depthwise options", "fused", functools.partial(problems.check_conv, is_depthwise=True)),
]


def poison_memory() -> None:
    """Leaves NaNs, in every floating dtype, in the part of XLA's pool that comes next."""
    sizes = [2**power for power in range(8, 26) for _ in range(2)]
    jax.block_until_ready([jnp.full(size, 0xFF, jnp.uint8) for size in sizes])


def miss_of_plain_jax(run: Callable[[int, str], object], seed: int) -> float:
    """The error of `"xla"` on the CPU in the problem's own dtype, or 0 if it is in tolerance."""
    try:
        with jax.default_device(jax.devices("cpu")[0]):
            run(seed, "xla")
    except Inexact as miss:
        return miss.error
    return 0


def check(job: int) -> Outcome:
    seed, kind = divmod(job, len(CHECKS))
    operation, implementation, run = CHECKS[kind]
    name = f"problem {job} ({operation} on {implementation}, seed {seed})"
    try:
        poison_memory()
        run(seed, implementation)
    except Inexact as miss:
        plain = miss_of_plain_jax(run, seed)
        if miss.error <= 2 * plain < math.inf:
            errors = f"an error of {miss.error:.3g}, and plain JAX's is {plain:.3g}"
            return "beyond the dtype", f"{name}: {errors}"
        return "failed", f"{name}: {miss}"
    except Exception as error:
        return "failed", f"{name}: {error!r}"
    return "passed", ""


if __name__ == "__main__":
    run_jobs("sweep", __doc__, check, count=1800)
