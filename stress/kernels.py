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
import jax.numpy as jnp
import numpy as np

import jax_cudnn as jc
from jax_cudnn import _extension
from tests.checks import normal, with_gradients
from tests.rnn.cases import Case
from tests.rnn.test_fused import DTYPES, TILINGS
from tests.test_ctc import batch, loss_and_gradient
from tests.transforms.operations import OPERATIONS

STEPS, DIRECTIONS = 6, 2
CELLS = (("lstm", 4, False), ("gru", 3, False), ("tanh", 1, False), ("lstm", 4, True))


def check_finite(name: str, results: Any) -> None:
    assert all(np.isfinite(np.float32(each)).all() for each in jax.tree.leaves(results)), name
    print(name, flush=True)


def both_passes(mode: str, gates: int, clip: bool, dtype: str, hidden: int, tiling: str) -> Any:
    """The raw calls alone, which spares the sanitizer the products around them."""
    sequences = int(tiling.rpartition("x")[2]) - 1  # one cluster each way, not quite full
    leading, states = (1, STEPS, sequences, DIRECTIONS), (1, DIRECTIONS, sequences)
    y, from_input, sums = (
        normal(0, (*leading, planes * hidden), dtype)
        for planes in (1, gates, 4 if gates > 1 else 1)
    )
    weights = normal(1, (1, DIRECTIONS, gates * hidden, hidden), dtype, 0.03)
    biases = normal(2, (1, DIRECTIONS, 2, gates * hidden))
    dbiases = jax.ShapeDtypeStruct((*states, 2, gates * hidden), jnp.float32)
    h, c = (normal(3, (*states, units)) for units in (hidden, hidden * (mode == "lstm")))
    flags = np.random.default_rng(0).choice(np.uint8([0, 0, 0, 1, 2]), leading)
    bounds = {"clip_low": np.float32(-1), "clip_high": np.float32(1), "clip_nan": False}
    call = functools.partial(
        _extension.call, mode=mode, starts_reversed=False, clip=clip, tiling=tiling, **bounds
    )
    results = (y, h, c, sums, y, y[..., : c.shape[-1]])
    forward = call("fused_forward", results, from_input, weights, biases, flags, h, c)
    results = (from_input, from_input[..., : gates * hidden * (mode == "gru")], dbiases, h, c)
    return forward[:3], call("fused_backward", results, sums, y, weights, flags, y, h, c)


def fused(n: int) -> None:
    hidden, tiling = TILINGS[n]
    for k, units in enumerate((hidden, hidden - 4, hidden // 8 * 5)):
        cell, dtype = CELLS[(3 * n + k) % 4], DTYPES[(n + k) % 3]
        check_finite(f"{tiling} {cell} {dtype}", both_passes(*cell, dtype, units, tiling))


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


def operation(name: str) -> None:
    chosen = OPERATIONS[name]
    check_finite(name, with_gradients(chosen.loss("cudnn"))(chosen.weights, chosen.x))


def main() -> None:
    parts = {name: functools.partial(fused, n) for n, (_, name) in enumerate(TILINGS)}
    parts |= {"ctc": ctc, "rnn": rnn}
    parts |= {name: functools.partial(operation, name) for name in OPERATIONS}
    parser = argparse.ArgumentParser(prog="python -m stress.kernels", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    for name in parser.parse_args().only:
        parts[name]()


if __name__ == "__main__":
    main()
