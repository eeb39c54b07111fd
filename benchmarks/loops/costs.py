"""Measures a loop's two sides, each in a new process.

XLA remembers what it has tuned and we remember our kernels, so within one process only the first
program would show what compiling costs. A loop that exhausts the GPU also spoils no other.
"""

import concurrent.futures
import contextlib
import hashlib
import multiprocessing
import os
import statistics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn as jc
from benchmarks import data, timing
from benchmarks.loops.program import LONGER, Loop, Program, Transform, unchanged
from benchmarks.loops.programs import LOOPS
from jax_cudnn._recurrence import device

SIDES: dict[str, Transform] = {"stock": unchanged, "accelerated": jc.accelerate}
SCALE = 0.05  # Small operands keep the recurrences finite.
FLAGGED_SHARE, TOKEN_COUNT = 1 / 16, 256


def measure(loop: Loop, as_gpu: str | None = None) -> dict[str, dict[str, float]]:
    """`[side]`: `ms`, `scratch_bytes`, `compile_s`, and for some loops `longer_scratch_bytes`."""
    context = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        pools = {
            side: stack.enter_context(concurrent.futures.ProcessPoolExecutor(1, context))
            for side in SIDES
        }

        def in_turn(method: str) -> dict[str, Any]:
            return {side: pool.submit(_call, method).result() for side, pool in pools.items()}

        starts = [p.submit(_start, loop.name, loop.steps, s, as_gpu) for s, p in pools.items()]
        for start in starts:
            start.result()
        costs = in_turn("compile")
        # The sides take turns, since the host's speed drifts.
        rounds = [in_turn("time_round") for _ in range(timing.ROUNDS)]
        is_same_program = len(set(in_turn("fingerprint").values())) == 1
        for side in SIDES:
            timed = "stock" if is_same_program else side
            costs[side]["ms"] = 1e3 * statistics.median(each[timed] for each in rounds)
        if loop.needs_no_more_memory_when_longer():
            for side, scratch in in_turn("longer_scratch_bytes").items():
                costs[side]["longer_scratch_bytes"] = scratch
    return costs


def operands(program: Program) -> tuple[Any, ...]:
    random = np.random.default_rng(0)

    def draw(like: jax.ShapeDtypeStruct) -> jax.Array:
        if like.dtype == jnp.bool_:
            return jax.device_put(random.random(like.shape) < FLAGGED_SHARE)
        if jnp.issubdtype(like.dtype, jnp.integer):
            return jax.device_put(random.integers(TOKEN_COUNT, size=like.shape, dtype=like.dtype))
        return data.normal(like.shape, like.dtype.name, SCALE)

    return jax.tree.map(draw, program.arguments)


class _Side:
    """One side of one loop, in its own process."""

    def __init__(self, loop: Loop, steps: int, side: str) -> None:
        self._accelerate = SIDES[side]
        self._program, self._longer = loop.program(steps), loop.program(LONGER * steps)
        self._operands = jax.block_until_ready(operands(self._program))

    def compile(self) -> dict[str, float]:
        """What the first step takes more than the next counts too, as kernels load in it."""
        step = timing.JaxStep(self._program.step(self._accelerate), self._operands, tuple)
        step.compile()
        first, later = timing.seconds_per_step(step, 1), timing.seconds_per_step(step, 2)
        self._step, self._count = step, timing.steps_per_round(later)
        seconds = step.compile_seconds + max(first - later, 0)
        return {"scratch_bytes": step.scratch_bytes(), "compile_s": seconds}

    def time_round(self) -> float:
        timing.seconds_per_step(self._step, 1)  # The GPU was last in the other process's context.
        return timing.seconds_per_step(self._step, self._count)

    def fingerprint(self) -> str:
        return hashlib.sha256(self._step.program.encode()).hexdigest()

    def longer_scratch_bytes(self) -> int:
        step = timing.JaxStep(self._longer.step(self._accelerate), self._longer.arguments, tuple)
        step.compile()
        return step.scratch_bytes()


_side: _Side


def _start(name: str, steps: int, side: str, as_gpu: str | None) -> None:
    global _side
    os.environ["JAX_CUDNN_CACHE_DIR"] = ""
    jax.config.update("jax_enable_compilation_cache", False)
    if as_gpu:
        device.pretend(as_gpu)
    jax.block_until_ready(jnp.ones(8) + 1)  # Starting XLA's compiler is no cost of the loop's.
    _side = _Side(LOOPS[name], steps, side)


def _call(method: str) -> Any:
    return getattr(_side, method)()
