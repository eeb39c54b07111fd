"""Measures a loop's two sides. Each compiles in a new process, and this one times them.

XLA remembers what it has tuned and we remember our kernels, so within one process only the first
program would show what compiling costs.
"""

import concurrent.futures
import hashlib
import multiprocessing
import os
import shutil
import statistics
import tempfile
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import serialize_executable

import jax_cudnn as jc
from benchmarks import data, timing
from benchmarks.loops.program import LONGER, Loop, Program, Transform, unchanged
from benchmarks.loops.programs import LOOPS
from jax_cudnn import _extension
from jax_cudnn._recurrence import device

SIDES: dict[str, Transform] = {"stock": unchanged, "accelerated": jc.accelerate}
SCALE = 0.05  # Small operands keep the recurrences finite.
FLAGGED_SHARE, TOKEN_COUNT = 1 / 16, 256


class Compiled(NamedTuple):
    costs: dict[str, float]  # `scratch_bytes`, `compile_s`, and for some `longer_scratch_bytes`
    fingerprint: str
    executable: Any


Sides = dict[str, concurrent.futures.Future[Compiled]]


def compile_all(loops: Iterable[Loop], jobs: int, as_gpu: str | None) -> dict[str, Sides]:
    """Returns only when all have finished, so that nothing runs while a loop is timed."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with concurrent.futures.ProcessPoolExecutor(jobs, context, max_tasks_per_child=1) as pool:
        return {
            loop.name: {side: pool.submit(_compile, loop.name, side, as_gpu) for side in SIDES}
            for loop in loops
        }


def measure(loop: Loop, sides: Sides) -> dict[str, dict[str, float]]:
    """Each side's costs, with its `ms`."""
    compiled, arguments = {side: sides[side].result() for side in SIDES}, operands(loop.program())
    steps = {each.fingerprint: _Step(each.executable, arguments) for each in compiled.values()}
    for step in steps.values():
        timing.seconds_per_step(step, 1)
    counts = [timing.steps_per_round(timing.seconds_per_step(s, 2)) for s in steps.values()]
    # The sides take turns, since the host's speed drifts.
    rounds = [
        list(map(timing.seconds_per_step, steps.values(), counts)) for _ in range(timing.ROUNDS)
    ]
    seconds = dict(zip(steps, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    return {side: c.costs | {"ms": 1e3 * seconds[c.fingerprint]} for side, c in compiled.items()}


def operands(program: Program) -> tuple[Any, ...]:
    random = np.random.default_rng(0)

    def draw(like: jax.ShapeDtypeStruct) -> jax.Array:
        if like.dtype == jnp.bool_:
            return jax.device_put(random.random(like.shape) < FLAGGED_SHARE)
        if jnp.issubdtype(like.dtype, jnp.integer):
            return jax.device_put(random.integers(TOKEN_COUNT, size=like.shape, dtype=like.dtype))
        return data.normal(like.shape, like.dtype.name, SCALE)

    return jax.tree.map(draw, program.arguments)


class _Step:
    def __init__(self, executable: Any, arguments: tuple[Any, ...]) -> None:
        self._function = serialize_executable.deserialize_and_load(
            *executable, execution_devices=jax.devices()[:1]
        )
        self._arguments = arguments

    def fresh_inputs(self) -> None:
        return None

    def run(self, inputs: None) -> Any:
        return self._function(*self._arguments)

    def wait(self, results: Any) -> None:
        jax.block_until_ready(results)


def _compile(name: str, side: str, as_gpu: str | None) -> Compiled:
    loop, usual_cache = LOOPS[name], _extension.cache_folder()

    def compiled(program: Program) -> timing.JaxStep:
        step = timing.JaxStep(program.step(SIDES[side]), program.arguments, tuple)
        step.compile()
        return step

    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["JAX_CUDNN_CACHE_DIR"] = empty_cache
        jax.config.update("jax_enable_compilation_cache", False)
        if as_gpu:
            device.pretend(as_gpu)
        jax.block_until_ready(jnp.ones(8) + 1)  # Starting XLA's compiler is no cost of the loop's.
        step = compiled(loop.program())
        if usual_cache:  # The process that times it then needn't compile the kernels again.
            shutil.copytree(empty_cache, usual_cache, dirs_exist_ok=True)
        costs = {"scratch_bytes": step.scratch_bytes(), "compile_s": step.compile_seconds}
        if loop.needs_no_more_memory_when_longer():
            longer = compiled(loop.program(LONGER * loop.steps))
            costs["longer_scratch_bytes"] = longer.scratch_bytes()
    return Compiled(costs, hashlib.sha256(step.program.encode()).hexdigest(), step.serialized())
