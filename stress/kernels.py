"""Launches every fused tiling and a sample of the other handlers, for compute-sanitizer."""

import argparse
import functools
import os
from typing import Any

# Each array gets an allocation of its own, so that a stray access can't land in XLA's pool.
os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")

# The tests' settings, before JAX starts.
import tests.conftest  # noqa: F401

# isort: split
import jax
import numpy as np

import jax_cudnn as jc
from benchmarks.tilings import bare_recurrence
from jax_cudnn._rnn import cells
from tests.checks import with_gradients
from tests.conv import depthwise_cases
from tests.rnn.cases import Case
from tests.rnn.test_fused import DTYPES, TILINGS, WITH_ONE_PRODUCT
from tests.test_ctc import batch, loss_and_gradient
from tests.transforms.operations import OPERATIONS

STEPS, DEPTHWISE_PROBLEMS = 6, 24
CELLS = (cells.lstm(), *WITH_ONE_PRODUCT, cells.lstm((-1.0, 1.0)))
LSTMS = {
    "grid": ("grid_1x16x8", "float32", 11, 132),
    "split-grid": ("grid_2x64x16", "bfloat16", 11, 132),
    "grid-of-three-groups": ("grid_4x16x24", "float16", 11, 132),
    "full-grid": (
        "grid_4x16x32",
        "bfloat16",
        35,
        2048,
    ),  # in pairs of groups, and in several launches
    "projected-grid": ("grid_4x32x24", "float32", 11, 132, 12),
    "projected-block": ("cluster_1x64x8", "bfloat16", 11, 64, 64),
    "projected-cluster": ("cluster_4x32x8", "float32", 11, 128, 44),
}


def check_finite(name: str, results: Any) -> None:
    assert all(np.isfinite(np.float32(each)).all() for each in jax.tree.leaves(results)), name
    print(name, flush=True)


def fused(n: int, tiling: str) -> None:
    """The two passes alone, which spares the sanitizer the products around them."""
    hidden, sequences = TILINGS[tiling], int(tiling.rpartition("x")[2]) - 1  # not quite full
    for k, units in enumerate((hidden, hidden - 4, hidden // 8 * 5)):
        cell, dtype = CELLS[(3 * n + k) % len(CELLS)], DTYPES[(n + k) % 3]
        run, from_input = bare_recurrence(cell, dtype, tiling, STEPS, sequences, units, k > 0)
        # A state so large that a float32 forward pass runs again, with a scale for each step.
        step = with_gradients(functools.partial(run, initial=100.0))
        check_finite(f"{tiling} {cell.name} {dtype}", step(from_input))


def lstm(tiling: str, dtype: str, batch: int, hidden: int, proj_size: int | None = None) -> None:
    cell, sizes = cells.lstm(is_projected=bool(proj_size)), (STEPS, batch, hidden)
    run, from_input = bare_recurrence(cell, dtype, tiling, *sizes, True, proj_size)
    check_finite(f"{tiling} {dtype}, hidden {hidden}", with_gradients(run)(from_input))


def ctc() -> None:
    for count in (3, 16, 100):
        arrays = batch([2 * count, 5], [[1, 2] * (count // 2) + [2] * (count % 2), []], scale=100)
        check_finite(f"ctc, {count} labels", loss_and_gradient("cudnn", *arrays))


def rnn() -> None:
    case = Case(steps=7).but(tuning=jc.Tuning(algorithm="standard"))
    step = with_gradients(functools.partial(case.run, "cudnn"))
    check_finite("lstm, recorded and replayed", [step(*case.operands()) for _ in range(2)])
    step = with_gradients(functools.partial(case.run, "cudnn", lengths=np.array([7, 0, 3])))
    check_finite("lstm with constant lengths", step(*case.operands()))


def depthwise() -> None:
    for seed in range(DEPTHWISE_PROBLEMS):
        run, operands, _ = depthwise_cases.random_problem(seed)
        step = with_gradients(functools.partial(run, "fused"))
        check_finite(f"depthwise, seed {seed}", step(*operands))
        # A NaN takes the weights' gradient down a path of its own.
        jax.block_until_ready(step(np.full_like(operands[0], np.nan), operands[1]))


def operation(name: str) -> None:
    chosen = OPERATIONS[name]
    check_finite(name, with_gradients(chosen.loss("cudnn"))(chosen.weights, chosen.x))


def main() -> None:
    parts = {name: functools.partial(fused, n, name) for n, name in enumerate(TILINGS)}
    parts |= {name: functools.partial(lstm, *arguments) for name, arguments in LSTMS.items()}
    parts |= {"ctc": ctc, "rnn": rnn, "random-depthwise": depthwise}
    parts |= {name: functools.partial(operation, name) for name in OPERATIONS}
    parser = argparse.ArgumentParser(prog="python -m stress.kernels", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    for name in parser.parse_args().only:
        parts[name]()


if __name__ == "__main__":
    main()
