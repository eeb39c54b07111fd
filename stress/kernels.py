"""Launches every fused tiling and a sample of the other handlers, for compute-sanitizer."""

import functools
from typing import Any

# The tests' settings, before JAX starts.
import tests.conftest  # noqa: F401

# isort: split
import jax
import numpy as np

import jax_cudnn as jc
from tests.checks import with_gradients
from tests.rnn.cases import BOTH, MODES, Case
from tests.rnn.test_fused import DTYPES, TILINGS, with_resets
from tests.test_ctc import batch, loss_and_gradient
from tests.transforms.operations import OPERATIONS


def check_finite(name: str, results: Any) -> None:
    assert all(np.isfinite(np.float32(each)).all() for each in jax.tree.leaves(results)), name
    print(name, flush=True)


def main() -> None:
    for n, (hidden, tiling) in enumerate(TILINGS):
        mode, dtype = MODES[n % 3], DTYPES[(n + n // 3) % 3]
        case = with_resets(Case(mode, 6, (3,), 8, hidden, directions=BOTH, dtype=dtype))
        run = functools.partial(case.run, "fused", tuning=jc.Tuning(algorithm=tiling))
        check_finite(f"{mode} {dtype} {hidden} {tiling}", with_gradients(run)(*case.operands()))
    check_finite("ctc", loss_and_gradient("cudnn", *batch([9, 5], [[1, 1, 2], []], scale=100)))
    case = Case(steps=7).but(tuning=jc.Tuning(algorithm="standard"))
    step = with_gradients(functools.partial(case.run, "cudnn"))
    check_finite("lstm, recorded and replayed", [step(*case.operands()) for _ in range(2)])
    for name in ("conv", "lrn-ctc"):
        operation = OPERATIONS[name]
        step = with_gradients(operation.loss("cudnn"))
        check_finite(name, step(operation.weights, operation.x))


if __name__ == "__main__":
    main()
