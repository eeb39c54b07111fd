"""Launches every fused tiling and a sample of the other handlers, for compute-sanitizer."""

import argparse
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable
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
from tests.rnn.test_fused import DTYPES, TILINGS, WITH_ONE_MATMUL
from tests.scan import bodies, test_in_place
from tests.test_ctc import batch, loss_and_gradient
from tests.transforms.operations import OPERATIONS

STEPS, DEPTHWISE_PROBLEMS = 6, 24
CELLS = (cells.lstm(), *WITH_ONE_MATMUL, cells.lstm((-1.0, 1.0)))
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


def exact(tiling: str, batch: int, hidden: int, proj_size: int | None = None) -> None:
    """An LSTM with a projection, or a GRU, whose three gates have a layout of their own."""
    cell = cells.lstm(is_projected=True) if proj_size else cells.WITH_ONE_STATE["gru"]
    cell = dataclasses.replace(cell, is_exact=True)
    sizes = STEPS, batch, hidden
    run, from_input = bare_recurrence(cell, "float32", tiling, *sizes, True, proj_size)
    check_finite(f"{tiling} exact, hidden {hidden}", with_gradients(run)(from_input))


def streamed(tiling: str, hidden: int) -> None:
    run, from_input = bare_recurrence(cells.lstm(), "float32", tiling, STEPS, 5, hidden)
    run.args[0][0][..., 0, 0] = 1e5
    check_finite(f"{tiling} with a huge weight", with_gradients(run)(from_input))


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


def scan(cell: str, tiling: str, steps: int, hidden: int) -> None:
    loop = bodies.of_benchmark(cell, batch=2, hidden=hidden)
    run = functools.partial(bodies.fused, tuning=jc.Tuning(algorithm=tiling))
    step = with_gradients(functools.partial(loop.run, run))
    check_finite(f"{cell} on {tiling}", step(*loop.operands(steps=steps)))


def in_place(*names: str) -> None:
    for name in names:
        program, *operands = test_in_place.PROGRAMS[name]
        check_finite(name, with_gradients(functools.partial(program, bodies.fused))(*operands))


def depthwise(seeds: Iterable[int]) -> None:
    for seed in seeds:
        run, operands, _ = depthwise_cases.random_problem(seed)
        step = with_gradients(functools.partial(run, "fused"))
        check_finite(f"depthwise, seed {seed}", step(*operands))
        # A NaN takes the weights' gradient down a path of its own.
        jax.block_until_ready(step(np.full_like(operands[0], np.nan), operands[1]))


def operation(name: str) -> None:
    chosen = OPERATIONS[name]
    check_finite(name, with_gradients(chosen.loss("cudnn"))(chosen.weights, chosen.x))


# Each kind of kernel on a few blocks, none of them full, which racecheck soon gets through.
SMALL_PARTS: dict[str, Callable[[], None]] = {
    "small-block": functools.partial(lstm, "cluster_1x32x8", "float32", 5, 28),
    "small-cluster": functools.partial(lstm, "cluster_2x32x16", "bfloat16", 11, 60),
    "small-grid": functools.partial(lstm, "grid_1x16x8", "float32", 5, 28),
    "small-split-grid": functools.partial(lstm, "grid_2x16x16", "float16", 11, 28),
    # Its weights overflow the registers into shared memory, in both passes.
    "small-shared-grid": functools.partial(lstm, "grid_2x64x8", "bfloat16", 5, 316),
    "small-projected-cluster": functools.partial(lstm, "cluster_2x32x4", "float32", 3, 60, 20),
    "small-projected-grid": functools.partial(lstm, "grid_1x16x8", "bfloat16", 5, 28, 12),
    "small-exact-block": functools.partial(exact, "cluster_1x64x1", 2, 60),
    "small-exact-cluster": functools.partial(exact, "cluster_2x32x12", 11, 60, 20),
    "small-exact-short-group": functools.partial(exact, "cluster_2x32x6", 11, 60),
    "small-exact-grid": functools.partial(exact, "grid_1x16x2", 3, 28, 12),
    "small-exact-shared-grid": functools.partial(exact, "grid_2x32x16", 11, 156),
    "small-streamed-cluster": functools.partial(streamed, "cluster_2x32x4", 60),
    "small-streamed-grid": functools.partial(streamed, "grid_2x16x8", 28),
    "small-norm-block": functools.partial(scan, "layer-norm", "cluster_1x32x4", 3, 28),
    "small-norm-cluster": functools.partial(scan, "layer-norm", "cluster_2x32x4", 3, 40),
    "small-norm-grid": functools.partial(scan, "layer-norm", "grid_1x16x8", 3, 28),
    "small-serial": functools.partial(scan, "min-gru", "pointwise", 37, 20),
    "small-chunks": functools.partial(scan, "min-gru", "chunks_32", 140, 20),  # past one round
    "small-batch-first": functools.partial(in_place, "heads", "gru reversed", "separate gates"),
    "small-broadcast": functools.partial(in_place, "one signal", "one gate", "only a norm"),
    "small-depthwise": functools.partial(depthwise, (1, 3)),
    "small-depthwise-in-one-pass": functools.partial(depthwise, (6, 8)),  # both gradients at once
}


def main() -> None:
    parts = {name: functools.partial(fused, n, name) for n, name in enumerate(TILINGS)}
    parts |= {name: functools.partial(lstm, *arguments) for name, arguments in LSTMS.items()}
    random_depthwise = functools.partial(depthwise, range(DEPTHWISE_PROBLEMS))
    parts |= {"ctc": ctc, "rnn": rnn, "random-depthwise": random_depthwise} | SMALL_PARTS
    parts |= {name: functools.partial(operation, name) for name in OPERATIONS}
    parser = argparse.ArgumentParser(prog="python -m stress.kernels", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    for name in parser.parse_args().only:
        parts[name]()


if __name__ == "__main__":
    main()
