"""Each tiling of the fused kernels alone, in microseconds a step. `costs.cc` is fitted to it."""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import report
from benchmarks.timing import Entry, JaxStep, is_wanted, measure
from jax_cudnn import _recurrence
from jax_cudnn._recurrence import (
    RESET,
    SKIP,
    Cell,
    Fixed,
    MatmulShape,
    Operands,
    Runner,
    device,
)
from jax_cudnn._rnn import cells
from jax_cudnn._rnn.as_recurrence import matmul_shapes
from jax_cudnn._rnn.weights import Architecture

STEPS = 1000  # so that milliseconds a launch are microseconds a step
WIDE = 640, 768, 1024, 2048


def run(options: argparse.Namespace) -> dict[str, Any]:
    table = {}
    for tiling, hidden, batch in cases():
        if is_wanted(tiling, options):  # one at a time, as a grid's arrays take gigabytes
            table |= measure(entries(tiling, hidden, batch))
    report.print_table("fused LSTM in training, µs a step", table)
    return table


def cases() -> Iterator[tuple[str, int, int]]:
    """Each tiling, with a hidden size and a batch: one full cluster, or a GPU full of grids."""
    resident = min(each.resident_blocks for each in device.gpu_limits())
    for hidden in (4, *WIDE):
        shapes = (MatmulShape(4, hidden, hidden),)
        layer = _recurrence.Layer.of(cells.lstm(), jnp.dtype("float32"), hidden, shapes)
        for tiling, units in device.tilings(layer).items():
            block_units, sequences = map(int, tiling.split("x")[1:])
            if tiling.startswith("cluster") and hidden == 4:
                yield tiling, units, sequences
            elif hidden > 4:
                yield tiling, hidden, resident // (units // block_units) * sequences


def entries(tiling: str, hidden: int, sequences: int) -> Iterator[Entry]:
    row = f"hidden {hidden}, {tiling}"
    for dtype in ("bfloat16", "float32"):
        function, one_step = bare_recurrence(cells.lstm(), dtype, tiling, 1, sequences, hidden)
        operands = jax.device_put(function), jnp.tile(one_step, (1, STEPS, 1, 1, 1))
        yield Entry(row, f"{dtype} forward", JaxStep(jax.vjp, operands, tuple))
        y, pullback = jax.jit(jax.vjp)(*operands)
        yield Entry(row, f"{dtype} backward", JaxStep(lambda f, dy: f(dy), (pullback, y), tuple))


def bare_recurrence(
    cell: Cell,
    dtype: str,
    tiling: str,
    steps: int,
    batch: int,
    hidden: int,
    flagged: bool = False,
    proj_size: int | None = None,
) -> tuple[Callable[..., jax.Array], np.ndarray]:
    """The kernels with no products around them: from the input's product to y, and an operand."""
    directions, rng = (False, True)[: 1 + flagged], np.random.default_rng(0)
    shapes = matmul_shapes(cell, Architecture("lstm", 1, hidden, proj_size, 1, ("forward",)))
    problem = _recurrence.Problem(
        cell=cell,
        dtype=jnp.dtype(dtype),
        precision=jax.lax.Precision.DEFAULT,
        hidden=hidden,
        shapes=shapes,
        is_reversed=directions,
        has_skips=flagged,
        has_resets=flagged,
        runner=Runner.KERNELS,
        tiling=tiling,
        implementation_is_named=True,
    )
    networks, rows = (1, len(directions)), (1, steps, batch, len(directions))

    def draw(scale: float, *shape: int) -> np.ndarray:
        return np.resize((scale * rng.standard_normal(4099)).astype(problem.dtype), shape)

    matrices = tuple(draw(0.02, *networks, gates * to, source) for gates, source, to in shapes)
    flags = rng.choice(np.uint8([0, 0, 0, SKIP, RESET]), rows) if flagged else None
    biases = np.zeros((*networks, cell.sum_count * hidden), np.float32)

    def function(matrices: Any, from_input: jax.Array, initial: float = 0.0) -> jax.Array:
        state = (np.full((*networks, batch, hidden), initial, np.float32),) * cell.state_count
        operands = Operands(None, (from_input,), Fixed(matrices, flags), biases, state)
        return _recurrence.run(problem, jax.tree.map(jnp.asarray, operands))[0][0]

    from_input = draw(0.3, *rows, cell.input_gates * hidden).astype(problem.input_dtype)
    return jax.tree_util.Partial(function, matrices), from_input  # so that they can be operands
