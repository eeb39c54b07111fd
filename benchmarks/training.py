"""Whole training steps with Adam."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import optax

import jax_cudnn as jc
from benchmarks import data
from benchmarks.timing import JaxStep

Fresh = Callable[[], tuple[Any, ...]]

ADAM = optax.adam(1e-4)


def adam_step(loss: Callable[..., Any], weights: Any, fresh: Fresh, accelerate: bool) -> JaxStep:
    """A step down `loss(weights, *fresh())`."""
    differentiate = jax.value_and_grad(jc.accelerate(loss) if accelerate else loss)

    def step(weights: Any, moments: Any, *batch: Any) -> Any:
        value, gradients = differentiate(weights, *batch)
        return *adam_update(weights, moments, gradients), value

    return JaxStep(step, (weights, jax.jit(ADAM.init)(weights)), fresh)


def adam_update(weights: Any, moments: Any, gradients: Any) -> tuple[Any, Any]:
    updates, moments = ADAM.update(gradients, moments)
    return optax.apply_updates(weights, updates), moments


def draw_weights(init: Callable[..., Any], *batch: Any) -> Any:
    return data.like(jax.eval_shape(init, jax.random.key(0), *batch), 0.02)


def linen_step(model: nn.Module, fresh: Fresh, accelerate: bool) -> JaxStep:
    """For a model that returns its loss."""
    return adam_step(model.apply, draw_weights(model.init, *fresh()), fresh, accelerate)
