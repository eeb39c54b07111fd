"""Many small loops under one `vmap`, which stands inside `accelerate` or outside it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.loops.parts import advantages, cell_weights, gru, lstm
from benchmarks.loops.program import (
    FITTING,
    REPORTING,
    Program,
    flags,
    floats,
    inference,
    loop,
    stacked,
    tokens,
    training,
)


def _mapped_gradient(loss: Any) -> Any:
    return jax.vmap(jax.grad(loss))


@loop(FITTING, steps=32)
def ensemble_vmapped_inside(steps: int) -> Program:
    """Hundreds of tiny RNNs, whose losses are added up."""
    members, batch, hidden = 512, 4, 8

    def member(r: jax.Array, xs: jax.Array) -> jax.Array:
        return lax.scan(lambda h, x: (jnp.tanh(x + h @ r), None), xs[0], xs, unroll=4)[0].sum()

    def loss(r: jax.Array, xs: jax.Array) -> jax.Array:
        return jax.vmap(member)(r, xs).sum()

    return training(loss, *stacked(members, (floats(hidden, hidden), floats(steps, batch, hidden))))


@loop(FITTING, steps=101)
def ensemble_vmapped_outside(steps: int) -> Program:
    """LSTM forecasters, each with its own data and its own gradient."""
    members, batch, hidden = 100, 16, 32

    def loss(p: Any, xs: jax.Array) -> jax.Array:
        hs = lax.scan(functools.partial(lstm, p), (jnp.zeros((batch, hidden)),) * 2, xs)[1]
        return ((hs[..., :8] - xs) ** 2).mean()

    member = cell_weights(4, 8, hidden), floats(steps, batch, 8)
    return training(loss, *stacked(members, member), around=_mapped_gradient)


def _ppo(steps: int) -> Program:
    """The loss of recurrent PPO for one seed, with resets and an advantage estimate."""
    batch, hidden, actions = 16, 128, 256

    def loss(p: Any, rollout: Any) -> jax.Array:
        seen, action, old_log_chance, old_value, reward, done = rollout

        def step(h: jax.Array, x: Any) -> Any:
            h = gru(p, jnp.where(x[1][:, None], 0, h), x[0])
            return h, h

        hs = lax.scan(step, jnp.zeros((batch, hidden)), (seen, done))[1]
        gae = advantages(reward, old_value, done.astype(reward.dtype))
        log_chances = jax.nn.log_softmax(hs @ p["actor"])
        ratio = jnp.exp(
            jnp.take_along_axis(log_chances, action[..., None], -1)[..., 0] - old_log_chance
        )
        gain = jnp.minimum(ratio * gae, ratio.clip(0.8, 1.2) * gae)
        return (0.5 * (hs @ p["critic"] - gae - old_value) ** 2 - gain).mean()

    heads = {"actor": floats(hidden, actions), "critic": floats(hidden)}
    each = steps, batch
    rollout = floats(*each, 64), tokens(*each), *[floats(*each)] * 3, flags(*each)
    return training(loss, cell_weights(3, 64, hidden) | heads, rollout)


@loop(REPORTING, steps=128)
def ppo_seeds_inside(steps: int) -> Program:
    """The user accelerates the whole experiment, with its `vmap` over 64 seeds."""
    seed = _ppo(steps)

    def loss(p: Any, rollout: Any) -> jax.Array:
        return jax.vmap(seed.function)(p, rollout).sum()

    return training(loss, *stacked(64, seed.arguments))


@loop(REPORTING, steps=128)
def ppo_seeds_outside(steps: int) -> Program:
    """The user accelerates one seed's loss."""
    seed = _ppo(steps)
    return training(seed.function, *stacked(64, seed.arguments), around=_mapped_gradient)


@loop(FITTING, steps=64)
def per_example_gradients(steps: int) -> Program:
    """Private training, where the members share their weights but not their gradients."""
    hidden = 128

    def loss(p: Any, xs: jax.Array) -> jax.Array:
        return (lax.scan(lambda h, x: (gru(p, h, x), None), jnp.zeros(hidden), xs)[0] ** 2).sum()

    def around(loss: Any) -> Any:
        return jax.vmap(jax.grad(loss), (None, 0))

    return training(loss, cell_weights(3, 32, hidden), floats(256, steps, 32), around=around)


@loop(REPORTING, steps=200)
def evolution_strategy(steps: int) -> Program:
    """Each member's recurrent policy swings a pendulum, and only its total reward is kept."""
    members, hidden = 2048, 16

    def fitness(p: Any, angle: jax.Array) -> jax.Array:
        def step(carry: Any, _: None) -> Any:
            h, angle, speed = carry
            seen = jnp.stack([jnp.cos(angle), jnp.sin(angle), speed])
            h = jnp.tanh(seen @ p["w"] + h @ p["r"])
            torque = 2 * jnp.tanh(h @ p["out"])
            speed = jnp.clip(speed + 0.05 * (15 * jnp.sin(angle) + 3 * torque), -8, 8)
            return (h, angle + 0.05 * speed, speed), jnp.cos(angle) - 0.1 * speed**2

        return lax.scan(step, (jnp.zeros(hidden), angle, 0.0), None, steps)[1].sum()

    member = cell_weights(1, 3, hidden) | {"out": floats(hidden)}, floats()
    return inference(jax.vmap(fitness), *stacked(members, member))


@loop(FITTING, steps=1000)
def reservoir_sweep(steps: int) -> Program:
    """A search over leak rates, whose members share the weights and the input."""
    hidden = 128

    def last_state(leak: jax.Array, p: Any, xs: jax.Array) -> jax.Array:
        rate = jax.nn.sigmoid(leak)

        def step(h: jax.Array, x: jax.Array) -> Any:
            return (1 - rate) * h + rate * jnp.tanh(x @ p["w"] + h @ p["r"]), None

        return lax.scan(step, jnp.zeros(hidden), xs)[0]

    def around(member: Any) -> Any:
        return jax.vmap(member, (0, None, None))

    arguments = floats(4096), cell_weights(1, 4, hidden), floats(steps, 4)
    return inference(last_state, *arguments, around=around)
