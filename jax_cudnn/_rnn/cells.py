"""The built-in cells. Each is stated here alone: `"xla"` scans it, and `"fused"` compiles it."""

import functools

import jax
import jax.numpy as jnp
from jax.nn import sigmoid

from jax_cudnn._recurrence.cell import Arrays, Cell, Product

Bounds = tuple[float, float] | None


def clip(c: jax.Array, bounds: Bounds, clips_nan: bool) -> jax.Array:
    if bounds is None:
        return c
    # Not `jnp.clip`, which halves the gradient of a value that lies on a bound.
    low, high = bounds
    c = jnp.where(c >= low, c, low) if clips_nan else jnp.where(c < low, low, c)
    return jnp.where(c > high, high, c)


@functools.lru_cache(maxsize=256)
def lstm(bounds: Bounds = None, clips_nan: bool = False, is_projected: bool = False) -> Cell:
    def step(sums: Arrays, old: Arrays) -> Arrays:
        i, f, g, o = sums[:4]
        c = clip(sigmoid(f) * old[1] + sigmoid(i) * jnp.tanh(g), bounds, clips_nan)
        return sigmoid(o) * jnp.tanh(c), c

    gates = Product((0, 1, 2, 3))
    after_reset = 0.0, min(max(0.0, bounds[0]), bounds[1]) if bounds else 0.0
    if not is_projected:
        return Cell("lstm", step, 4, (gates,), after_reset)
    projection = Product((4,), operand=lambda sums, old: step(sums, old)[0])
    return Cell(
        "projected lstm",
        lambda sums, old: (sums[4], step(sums, old)[1]),
        4,
        (gates, projection),
        after_reset,
    )


def _gru_step(sums: Arrays, old: Arrays) -> Arrays:
    r, z = map(sigmoid, sums[:2])
    return ((1 - z) * jnp.tanh(sums[2] + r * sums[3]) + z * old[0],)


WITH_ONE_STATE = {
    # The reset gate scales only the state's share of the last gate, so that has a sum of its own.
    "gru": Cell("gru", _gru_step, 3, (Product((0, 1, 3)),)),
    "tanh": Cell("tanh", lambda sums, _: (jnp.tanh(sums[0]),), 1, (Product((0,)),)),
    "relu": Cell("relu", lambda sums, _: (jax.nn.relu(sums[0]),), 1, (Product((0,)),)),
}
