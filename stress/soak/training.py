"""Many training steps of one model that has a layer of every kind."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn as jc
from stress.soak.usage import check_level, memory_in_use

BATCH, FRAMES, WIDTH = 8, 12, 16
WIDE = 520  # no cluster holds an LSTM of this size
STANDARD = jc.Tuning(algorithm="standard")


def normalised_cell(matrix: jax.Array, x: jax.Array) -> jax.Array:
    def step(h: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        h = 0.5 * h + jnp.tanh(jax.nn.standardize(x + h @ matrix))
        return h, h

    y = jc.lax.scan(step, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1), implementation="fused")[1]
    return y.swapaxes(0, 1)


def loss(weights: Any, x: jax.Array, lengths: jax.Array) -> jax.Array:
    x = jc.conv(x, weights["conv"], activation="relu", implementation="cudnn")
    x = jc.conv(x, weights["depthwise"], groups=WIDTH, implementation="fused")
    y = jc.lstm(weights["lstm"], x, lengths=lengths, implementation="cudnn", tuning=STANDARD)[0]
    y += jc.lstm(weights["lstm"], x, lengths=lengths)[0]
    y += jc.lstm(weights["wide"], x, implementation="fused")[0][..., : y.shape[-1]]
    y = normalised_cell(weights["cell"], y)
    labels, paddings = jnp.ones((BATCH, 2), jnp.int32), jnp.arange(FRAMES) >= lengths[:, None]
    options = {"zero_infinity": True, "implementation": "cudnn"}
    return jc.ctc_loss(y, paddings, labels, labels < 0, **options).mean()


@jax.jit
def step(weights: Any, *batch: jax.Array) -> tuple[Any, jax.Array]:
    value, gradients = jax.value_and_grad(loss)(weights, *batch)
    # Clipped, so that thousands of steps on noise can't diverge.
    return jax.tree.map(lambda w, g: w - 1e-3 * g.clip(-1, 1), weights, gradients), value


def random_weights(rng: np.random.Generator, hidden: int, is_bidirectional: bool = True) -> Any:
    """An LSTM's, drawn on the host so that they cost no compilation."""
    sizes = "lstm", WIDTH, hidden
    types = jax.eval_shape(
        lambda: jc.init_weights(jax.random.key(0), *sizes, bidirectional=is_bidirectional)
    )
    return jax.tree.map(lambda a: rng.standard_normal(a.shape, "f") / (2 * hidden**0.5), types)


def run(steps: int) -> None:
    rng = np.random.default_rng(0)
    shapes = {"conv": (3, 4, WIDTH), "depthwise": (3, 1, WIDTH), "cell": (64, 64)}
    weights = {name: rng.standard_normal(shape, "f") / 8 for name, shape in shapes.items()}
    weights |= {"lstm": random_weights(rng, 32), "wide": random_weights(rng, WIDE, False)}
    values = []
    for n in range(steps):
        x, lengths = rng.standard_normal((BATCH, FRAMES, 4), "f"), rng.integers(13, size=BATCH)
        weights, value = step(weights, x, lengths)
        if n % 10 == 0:  # not each, since reading one waits for the GPU
            values.append(float(value))
        if n == steps // 4:
            earlier = memory_in_use()
        if n % max(steps // 4, 1) == 0:
            print(f"step {n}: loss {float(value):.3g}", flush=True)
    check_level(f"over the last three quarters of {steps} training steps", earlier)
    first, last = (each.mean() for each in np.array_split(values, 5)[::4])
    assert last < first, f"the loss went from {first} to {last}"
    ran = {plan.algorithm for plan in jc.plans() if plan.implementation == "fused"}
    for kind in ("cluster", "grid", "forward:"):
        assert any(name.startswith(kind) for name in ran), f"no {kind} is among {ran}"
