"""Times steps by the wall clock, each on input buffers of its own."""

import argparse
import concurrent.futures
import dataclasses
import functools
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.experimental import serialize_executable

ROUNDS = 5
ROUND_SECONDS = 0.04
FEWEST_STEPS, MOST_STEPS = 3, 60
# These are from the data sheets of the SXM cards.
BYTES_PER_SECOND = {"NVIDIA H100 80GB HBM3": 3.35e12, "NVIDIA H200": 4.8e12}


class Step(Protocol):
    def fresh_inputs(self) -> Any: ...

    def run(self, inputs: Any) -> Any: ...

    def wait(self, results: Any) -> None: ...


class JaxStep:
    """`function(*fixed, *fresh)`, compiled ahead of time."""

    donated: tuple[int, ...] = ()

    def __init__(
        self,
        function: Callable[..., Any],
        fixed: tuple[Any, ...],
        fresh: Callable[[], tuple[Any, ...]],
    ) -> None:
        self.fixed, self.fresh_inputs = fixed, fresh
        inputs = fresh()
        start = time.perf_counter()
        self._lowered = jax.jit(function, donate_argnums=self.donated).lower(*fixed, *inputs)
        self.compile_seconds = time.perf_counter() - start

    @functools.cached_property
    def program(self) -> str:
        return self._lowered.as_text()

    def compile(self) -> None:
        start = time.perf_counter()
        self._compiled = self._lowered.compile()
        self.compile_seconds += time.perf_counter() - start

    def run(self, inputs: Any) -> Any:
        return self._compiled(*self.fixed, *inputs)

    def wait(self, results: Any) -> None:
        jax.block_until_ready(results)

    def serialized(self) -> Any:
        return serialize_executable.serialize(self._compiled)

    def scratch_bytes(self) -> int:
        return self._compiled.memory_analysis().temp_size_in_bytes

    def peak_bytes(self) -> int:
        """Operands, results and XLA's temporaries. Our workspace is not among them."""
        use = self._compiled.memory_analysis()
        return use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes


class InPlaceStep(JaxStep):
    """`function(state, *fresh)` gives the next state in the same buffers, and a result."""

    donated = (0,)

    def run(self, inputs: Any) -> Any:
        state, result = super().run(inputs)
        self.fixed = (state,)
        return result


class TorchStep:
    """`function(x)`, and with `dy` also the gradients of `x` and `parameters`."""

    def __init__(
        self, function: Callable[..., Any], x: Any, parameters: list[Any], dy: Any
    ) -> None:
        self.function, self.x, self.parameters, self.dy = function, x, parameters, dy

    def fresh_inputs(self) -> Any:
        return self.x.clone().requires_grad_(self.dy is not None)

    def run(self, inputs: Any) -> Any:
        import torch

        with torch.set_grad_enabled(self.dy is not None):
            y = self.function(inputs)
        return y if self.dy is None else torch.autograd.grad(y, [inputs, *self.parameters], self.dy)

    def wait(self, results: Any) -> None:
        import torch

        torch.cuda.synchronize()


class GraphedTorchStep:
    """A `TorchStep` captured in a CUDA graph. It replays on one input, and pays for no copy."""

    def __init__(self, step: TorchStep) -> None:
        import torch

        self.wait, self._input, stream = step.wait, step.fresh_inputs(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step.wait(step.run(self._input))  # cuDNN must choose and load its kernels first
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
            self._results = step.run(self._input)

    def fresh_inputs(self) -> None:
        return None

    def run(self, inputs: None) -> Any:
        self._graph.replay()
        return self._results


@dataclasses.dataclass
class Entry:
    """One cell of a table. A step given as a function is built in its turn, to spare memory."""

    row: str
    column: str
    step: Step | Callable[[], Step]
    times_first_call: bool = False  # then it compiles alone, not in the queue with the others
    twins: list["Entry"] = dataclasses.field(default_factory=list)  # same program, so same time


def is_wanted(shape_name: str, options: argparse.Namespace) -> bool:
    return not options.only or shape_name in options.only


def with_gradients(function: Callable[..., jax.Array]) -> Callable[..., Any]:
    """`(weights, dy, x, ...)` to the result of `function(weights, x, ...)` and both gradients."""

    def step(weights: Any, dy: jax.Array, x: jax.Array, *rest: Any) -> Any:
        y, pullback = jax.vjp(lambda weights, x: function(weights, x, *rest), weights, x)
        return y, pullback(dy)

    return step


def jax_step(
    function: Callable[..., jax.Array],
    weights: Any,
    x: jax.Array,
    dy: jax.Array | None,
    draw: Callable[[], tuple[Any, ...]] = tuple,
) -> JaxStep:
    """Inference, or with `dy` training. `draw` gives further operands anew for each step."""

    def fresh() -> tuple[Any, ...]:
        return (jnp.copy(x), *draw())

    if dy is None:
        return JaxStep(function, (weights,), fresh)
    return JaxStep(with_gradients(function), (weights, dy), fresh)


def measure(
    entries: Iterable[Entry], rounds: int = ROUNDS
) -> dict[str, dict[str, dict[str, float]]]:
    """`[row][column]`: milliseconds per step, and where known the peak and the first call."""
    rows: dict[str, list[Entry]] = {}
    with concurrent.futures.ThreadPoolExecutor() as pool:
        compilations = []
        for entry in entries:
            row = rows.setdefault(entry.row, [])
            twin = next((each for each in row if _is_same_program(each.step, entry.step)), None)
            (twin.twins if twin else row).append(entry)
            if isinstance(entry.step, JaxStep) and not (twin or entry.times_first_call):
                compilations.append(pool.submit(entry.step.compile))
        for compilation in compilations:
            compilation.result()
    table = {}
    for name, row in rows.items():
        cells = table[name] = _measure_row(row, rounds)
        cells |= {twin.column: cells[entry.column] for entry in row for twin in entry.twins}
        times = (f"{column} {cell['ms']:.3g}" for column, cell in cells.items())
        print(f"{name}: {', '.join(times)} ms", file=sys.stderr)
    return table


def _is_same_program(a: object, b: object) -> bool:
    return isinstance(a, JaxStep) and isinstance(b, JaxStep) and a.program == b.program


def _measure_row(entries: list[Entry], rounds: int) -> dict[str, dict[str, float]]:
    steps = [entry.step() if callable(entry.step) else entry.step for entry in entries]
    cells: list[dict[str, float]] = [{} for _ in entries]
    counts = []
    for entry, step, cell in zip(entries, steps, cells, strict=True):
        if isinstance(step, JaxStep) and entry.times_first_call:
            step.compile()
        first = seconds_per_step(step, 1)
        counts.append(steps_per_round(seconds_per_step(step, 2)))
        if isinstance(step, JaxStep):
            cell["peak_bytes"] = step.peak_bytes()
            if entry.times_first_call:
                cell["first_call_s"] = step.compile_seconds + first
    # The columns take turns, since the host's speed drifts.
    turns = [list(map(seconds_per_step, steps, counts)) for _ in range(rounds)]
    return {
        entry.column: cell | {"ms": 1e3 * statistics.median(seconds)}
        for entry, cell, *seconds in zip(entries, cells, *turns, strict=True)
    }


def steps_per_round(step_seconds: float) -> int:
    return min(max(round(ROUND_SECONDS / step_seconds), FEWEST_STEPS), MOST_STEPS)


def seconds_per_step(step: Step, count: int) -> float:
    inputs = [step.fresh_inputs() for _ in range(count)]
    step.wait(inputs)
    start = time.perf_counter()
    for each in inputs:
        results = step.run(each)
    step.wait(results)
    return (time.perf_counter() - start) / count
