"""The built-in cells. Each is stated here alone: `"xla"` scans it, and `"fused"` compiles it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.nn import sigmoid

from jax_cudnn._recurrence.cell import Arrays, Cell, Exchange, Point, Stage, matmul

Bounds = tuple[float, float] | None
RESETS_FIRST = "gru that resets first"


def clip(c: jax.Array, bounds: Bounds, clips_nan: bool) -> jax.Array:
    if bounds is None:
        return c
    # This avoids `jnp.clip`, which halves the gradient of a value that lies on a bound.
    low, high = bounds
    c = jnp.where(c >= low, c, low) if clips_nan else jnp.where(c < low, low, c)
    return jnp.where(c > high, high, c)


@functools.lru_cache(maxsize=256)
def lstm(bounds: Bounds = None, clips_nan: bool = False, is_projected: bool = False) -> Cell:
    def step(at: Point, exchange: Exchange) -> tuple[Arrays, Arrays]:
        h, c = at.old
        i, f, g, o = exchange(h)[:4]
        c = clip(sigmoid(f) * c + sigmoid(i) * jnp.tanh(g), bounds, clips_nan)
        h = sigmoid(o) * jnp.tanh(c)
        if is_projected:
            h = exchange(h)[4]
        return (h, c), (h,)

    stages = (matmul(0, 1, 2, 3), matmul(4))[: 1 + is_projected]
    after_reset = 0.0, min(max(0.0, bounds[0]), bounds[1]) if bounds else 0.0
    return Cell("projected lstm" if is_projected else "lstm", step, 4, stages, after_reset)


def _with_one_state(
    name: str, step: Callable[[jax.Array, Exchange], jax.Array], gates: int, *stages: Stage
) -> tuple[str, Cell]:
    def both(at: Point, exchange: Exchange) -> tuple[Arrays, Arrays]:
        return ((step(at.old[0], exchange),),) * 2

    # A ReLU squashes nothing, so its state may need all of float32's range.
    return name, Cell(name, both, gates, stages, is_exact=name == "relu")


def _gru(h: jax.Array, exchange: Exchange) -> jax.Array:
    r, z, from_input, from_state = exchange(h)
    r, z = sigmoid(r), sigmoid(z)
    return (1 - z) * jnp.tanh(from_input + r * from_state) + z * h


def _gru_that_resets_first(h: jax.Array, exchange: Exchange) -> jax.Array:
    r, z = map(sigmoid, exchange(h)[:2])
    return (1 - z) * jnp.tanh(exchange(r * h)[2]) + z * h


WITH_ONE_STATE = dict(
    [
        # The reset gate scales only the state's share of the last gate, which gets its own sum.
        _with_one_state("gru", _gru, 3, matmul(0, 1, 3)),
        _with_one_state(RESETS_FIRST, _gru_that_resets_first, 3, matmul(0, 1), matmul(2)),
        _with_one_state("tanh", lambda h, exchange: jnp.tanh(*exchange(h)), 1, matmul(0)),
        _with_one_state("relu", lambda h, exchange: jax.nn.relu(*exchange(h)), 1, matmul(0)),
    ]
)


def by_matmul(cell: Cell, recurrent: jax.Array, projection: Any = None, axis: int = 0) -> list[Any]:
    """Shares out a direction's recurrent matrix or bias, whose gates lie along `axis`."""
    if cell.name != RESETS_FIRST:
        return [recurrent, projection][: len(cell.matmuls)]
    return jnp.split(recurrent, [recurrent.shape[axis] // 3 * 2], axis)
