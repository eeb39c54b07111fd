"""Runs problems on both sides of each size at which 32-bit indices run out. Run it alone on a GPU.

Each repeats a few examples to fill its batch, and every copy must match those few on `"xla"`.
"""

import argparse
import functools
import os
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

# A pool would keep each problem's memory from the next.
os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")

# The tests' settings, before JAX starts.
import tests.conftest  # noqa: F401

# isort: split
import jax
import jax.numpy as jnp

import jax_cudnn as jc

EXAMPLES = 5  # odd, so that an index that wraps at a power of two lands on another example
TOLERANCE = 0.05  # of each array's largest value; an overflow is off by all of it


class Problem(NamedTuple):
    run: Callable[[str, Any, jax.Array], jax.Array]  # (implementation, weights, x)
    draw_weights: Callable[[jax.Array], Any]
    x_shape: tuple[int, ...]
    dtype: str
    batch_axis: int = 0
    implementation: str = "cudnn"


def rnn(
    cell: str,
    steps: int,
    batch: int,
    hidden: int = 1024,
    inputs: int = 8,
    dtype: str = "bfloat16",
    algorithm: str | None = None,
    implementation: str = "cudnn",
    **sizes: Any,
) -> Problem:
    def run(name: str, weights: Any, x: jax.Array) -> jax.Array:
        options = {"implementation": name, "tuning": jc.Tuning(algorithm=algorithm)}
        return getattr(jc, cell)(weights, x, time_major=True, **options)[0]

    def draw(key: jax.Array) -> Any:
        return jc.init_weights(key, cell, inputs, hidden, dtype=dtype, **sizes)

    return Problem(run, draw, (steps, batch, inputs), dtype, 1, implementation)


def conv(
    x_shape: tuple[int, ...], w_shape: tuple[int, ...], dtype: str = "bfloat16", **options: Any
) -> Problem:
    function: Any = jc.conv_transpose if options.pop("transposed", False) else jc.conv
    implementation = options.pop("implementation", "cudnn")
    return Problem(
        lambda name, w, x: function(x, w, implementation=name, **options),
        lambda key: jax.random.normal(key, w_shape, dtype) / 8,
        x_shape,
        dtype,
        implementation=implementation,
    )


def ctc(batch: int, frames: int, labels: int) -> Problem:
    def run(name: str, _: None, x: jax.Array) -> jax.Array:
        rows = jnp.broadcast_to(jnp.arange(labels) % 3 + 1, (len(x), labels))
        return jc.ctc_loss(x, jnp.zeros(x.shape[:2]), rows, rows < 0, implementation=name)

    return Problem(run, lambda _: None, (batch, frames, 4), "float32")


def lrn(rows: int) -> Problem:
    def run(name: str, _: None, x: jax.Array) -> jax.Array:
        return jc.local_response_norm(x, alpha=1.0, implementation=name)

    return Problem(run, lambda _: None, (rows, 1024), "bfloat16")


PROBLEMS = {
    "step-under": rnn("lstm", 2, 262_140),
    "step-over": rnn("lstm", 1, 530_000),
    "step-gru-under": rnn("gru", 2, 262_140),
    "step-gru-over": rnn("gru", 1, 699_050),
    "step-projected-under": rnn("lstm", 2, 262_140, proj_size=512),
    "step-both-ways-over": rnn("lstm", 1, 300_000, bidirectional=True),
    "all-gates-under": rnn("lstm", 32, 16_380),
    "all-gates-over": rnn("lstm", 40, 16_380),
    "all-gates-twice-over": rnn("lstm", 72, 16_380),
    "all-gates-gru": rnn("gru", 48, 16_380),
    "all-gates-float32": rnn("lstm", 34, 16_380, dtype="float32"),
    "all-gates-projected": rnn("lstm", 40, 16_380, proj_size=256),
    "persistent-under": rnn("lstm", 512, 4095, 128, dtype="float16", algorithm="persist_static"),
    "persistent-over": rnn("lstm", 1100, 4095, 128, dtype="float16", algorithm="persist_static"),
    "persistent-timed": rnn("lstm", 2100, 2045, 128, dtype="float16"),
    "all-gates-fused": rnn("lstm", 2100, 1025, 256, implementation="fused"),
    "all-layers": rnn("lstm", 12, 16_380, num_layers=4),
    "states-over": rnn("rnn", 1, 530_000, num_layers=4),
    "all-outputs": rnn("rnn", 140, 16_380),
    "all-inputs": rnn("rnn", 140, 16_380, 8, 1024),
    "step-inputs": rnn("rnn", 1, 2_200_000, 8, 1024),
    "positions-under": rnn("rnn", 1070, 2_000_000, 1, 1),
    "positions-over": rnn("rnn", 1100, 2_000_000, 1, 1),
    "weights-under": rnn("lstm", 2, 5, 16_000, 16_000),
    "weights-over": rnn("lstm", 2, 5, 16_384, 16_392),
    "weights-stacked": rnn("lstm", 2, 5, 12_000, 12_000, num_layers=2),
    "conv-under": conv((8190, 64, 64, 64), (3, 3, 64, 64)),
    "conv-over": conv((8500, 64, 64, 64), (3, 3, 64, 64)),
    "conv-1d": conv((1100, 16_384, 128), (3, 128, 8), "float32", dilation=4),
    "conv-3d": conv((2100, 32, 32, 32, 32), (3, 3, 3, 32, 32)),
    "conv-depthwise": conv((8500, 64, 64, 64), (3, 3, 1, 64), groups=64),
    "conv-fused": conv((8500, 64, 64, 64), (3, 3, 1, 64), groups=64, implementation="fused"),
    "conv-transposed": conv((8500, 32, 32, 64), (4, 4, 64, 64), stride=2, transposed=True),
    "ctc-batch-under": ctc(1020, 6, 2),
    "ctc-batch-over": ctc(65_540, 6, 2),
    "ctc-frames-under": ctc(5, 16_384, 3),
    "ctc-frames-over": ctc(5, 16_385, 3),
    "ctc-table-under": ctc(1000, 1000, 255),
    "ctc-table-over": ctc(1100, 1000, 255),
    "lrn-under": lrn(2**20 - 1),
    "lrn-over": lrn(2**20 + 4),
}


def errors(problem: Problem) -> dict[str, float]:
    """Each result's largest error, relative to its largest value."""
    axis = problem.batch_axis
    copies, rest = divmod(problem.x_shape[axis], EXAMPLES)
    assert rest == 0, f"the batch must be a multiple of {EXAMPLES}"

    def repeated(few: jax.Array) -> jax.Array:
        return jnp.tile(few, [copies if n == axis else 1 for n in range(few.ndim)])

    def passes(name: str, weights: Any, x: jax.Array) -> Any:
        y, pullback = jax.vjp(functools.partial(problem.run, name), weights, x)
        return y, *pullback(jnp.cos(y) / 256)

    def error(actual: jax.Array, expected: jax.Array, axis: int | None = axis) -> jax.Array:
        if axis is None:
            actual = jnp.float32(actual) / copies
        else:
            actual = actual.reshape(*actual.shape[:axis], copies, *expected.shape[axis:])
            expected = jnp.expand_dims(expected, axis)
        return abs(jnp.float32(actual) - expected).max() / (abs(expected).max() + 1e-30)

    @jax.jit
    def prepare(key: jax.Array) -> Any:
        shape = (*problem.x_shape[:axis], EXAMPLES, *problem.x_shape[axis + 1 :])
        operands = problem.draw_weights(key), jax.random.normal(key, shape, problem.dtype)
        return operands, passes("xla", *operands)

    @jax.jit
    def inference(weights: Any, x: jax.Array, expected: Any) -> Any:
        y = problem.run(problem.implementation, weights, repeated(x))
        return {"inference": error(y, expected[0])}

    @jax.jit
    def training(weights: Any, x: jax.Array, expected: Any) -> Any:
        y, dweights, dx = passes(problem.implementation, weights, repeated(x))
        each = jax.tree.map(functools.partial(error, axis=None), dweights, expected[1])
        worst = jnp.array([0, *jax.tree.leaves(each)]).max()
        return {"y": error(y, expected[0]), "dx": error(dx, expected[2]), "dweights": worst}

    operands, expected = prepare(jax.random.key(0))
    found = inference(*operands, expected) | training(*operands, expected)
    return {name: float(value) for name, value in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m stress.sizes", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    has_failed = False
    for name in parser.parse_args().only:
        print(name, end=": ", flush=True)
        start = time.perf_counter()
        try:
            found = errors(PROBLEMS[name])
        except jc.UnsupportedError as error:
            print("refused:", error, flush=True)
            continue
        is_right = all(each <= TOLERANCE for each in found.values())
        has_failed |= not is_right
        report = ", ".join(f"{result} {value:.2g}" for result, value in found.items())
        seconds = time.perf_counter() - start
        print("passed:" if is_right else "FAILED:", report, f"({seconds:.0f} s)", flush=True)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
