"""A ResNet-20 for small images, in Flax."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_cudnn as jc
from benchmarks import data
from benchmarks.timing import InPlaceStep, JaxStep
from benchmarks.training import ADAM, adam_update, draw_weights

IMAGES, CLASSES = (128, 32, 32, 3), 10
WIDTHS, BLOCKS = (16, 32, 64), 3  # blocks of each width

Conv = functools.partial(nn.Conv, use_bias=False)
Norm = functools.partial(nn.BatchNorm, use_running_average=False)


class Block(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        stride = self.width // x.shape[-1]
        y = nn.relu(Norm()(Conv(self.width, (3, 3), stride)(x)))
        y = Norm()(Conv(self.width, (3, 3))(y))
        if stride > 1:
            x = Norm()(Conv(self.width, (1, 1), stride)(x))
        return nn.relu(x + y)


class ResNet(nn.Module):
    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = nn.relu(Norm()(Conv(WIDTHS[0], (3, 3))(images)))
        for width in WIDTHS:
            for _ in range(BLOCKS):
                x = Block(width)(x)
        return nn.Dense(CLASSES)(x.mean((1, 2)))


def classifier_step(model: nn.Module, images: jax.Array, accelerate: bool) -> JaxStep:
    """In place, as the host bounds these steps, and would have hundreds of results to allocate."""
    labels = jax.device_put(np.arange(len(images), dtype=np.int32) % CLASSES)
    variables = draw_weights(model.init, images)

    def loss(params: Any, statistics: Any, images: jax.Array, labels: jax.Array) -> Any:
        variables = {"params": params, "batch_stats": statistics}
        logits, statistics = model.apply(variables, images, mutable="batch_stats")
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), statistics

    differentiate = jax.value_and_grad(jc.accelerate(loss) if accelerate else loss, has_aux=True)

    def step(state: Any, *batch: jax.Array) -> Any:
        params, moments, statistics = state
        (value, updated), gradients = differentiate(params, statistics, *batch)
        return (*adam_update(params, moments, gradients), updated["batch_stats"]), value

    state = variables["params"], jax.jit(ADAM.init)(variables["params"]), variables["batch_stats"]
    return InPlaceStep(step, (state,), lambda: (jnp.copy(images), labels))


def step(accelerate: bool) -> JaxStep:
    return classifier_step(ResNet(), data.normal(IMAGES, "float32"), accelerate)
