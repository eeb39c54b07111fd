"""Whether `implementation=None` trains as fast as `"xla"`, on problems drawn from a seed."""

import argparse
import contextlib
import functools
import itertools
import statistics
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax

import jax_cudnn as jc
from benchmarks import data, report
from benchmarks.default_problems import Problem, drawn, once_slow
from benchmarks.timing import Entry, JaxStep, measure, with_gradients
from jax_cudnn._select import rnns

MOST_RATIO, ALLOWANCE_MS = 1.15, 0.02
ROUNDS = 5
PROBLEMS_AT_ONCE = 32  # whose operands are held while they compile


def run(options: argparse.Namespace) -> dict[str, Any]:
    problems = [*once_slow(), *itertools.islice(drawn(options.seed), options.count)]
    problems = [p for p in problems if not options.only or any(s in p.name for s in options.only)]
    table: dict[str, Any] = {}
    for is_float64 in (False, True):
        with jax.enable_x64(is_float64):
            own = [each for each in problems if (each.x.dtype == "float64") == is_float64]
            for start in range(0, len(own), PROBLEMS_AT_ONCE):
                rows = (
                    entries(p, options.candidates) for p in own[start : start + PROBLEMS_AT_ONCE]
                )
                table |= measure(itertools.chain.from_iterable(rows), ROUNDS)
    report.print_table(f"training with seed {options.seed}, ms", table)
    times = {name: (row["None"]["ms"], row["xla"]["ms"]) for name, row in table.items()}
    misses = {
        name: ours / xla
        for name, (ours, xla) in times.items()
        if ours > max(MOST_RATIO * xla, xla + ALLOWANCE_MS)
    }
    mean = statistics.geometric_mean(xla / ours for ours, xla in times.values())
    print(f"None over xla: geometric mean {mean:.2f}x; {len(misses)} of {len(times)} are too slow")
    for name, ratio in misses.items():
        print(f"    {name}: {ratio:.2f}x the time")
    return table


def entries(problem: Problem, with_candidates: bool) -> Iterator[Entry]:
    axes = {"inputs": (None, 0), "weights": (0, None), "examples": (None, 0), "ensemble": (0, 0)}
    w_axis, x_axis = axes.get(problem.mapping or "", (None, None))

    def stacked(types: Any, axis: int | None) -> Any:
        leading = () if axis is None else (problem.copies,)
        return jax.tree.map(lambda t: jax.ShapeDtypeStruct((*leading, *t.shape), t.dtype), types)

    y = jax.eval_shape(functools.partial(problem.run, "xla"), problem.weights, problem.x)
    weights = data.like(stacked(problem.weights, w_axis), problem.scale)
    dy, x = data.like((stacked(y, 0 if problem.mapping else None), stacked(problem.x, x_axis)), 1.0)

    def step(implementation: str | None) -> JaxStep:
        function: Any = functools.partial(problem.run, implementation)
        if problem.mapping in ("inputs", "weights"):
            function = jax.vmap(function, (w_axis, x_axis))
        function = with_gradients(function)
        if problem.mapping in ("examples", "ensemble"):
            function = jax.vmap(function, (w_axis, 0, x_axis))
        return JaxStep(function, (weights, dy, x), tuple)

    yield Entry(problem.name, "xla", step("xla"))
    yield Entry(problem.name, "None", step(None))
    if not with_candidates:
        return
    for name in ("cudnn", "fused") if problem.operation == "rnn" else ("cudnn",):
        with contextlib.suppress(jc.UnsupportedError):
            yield Entry(problem.name, name, step(name))
    if problem.operation == "rnn":
        with mock.patch.object(rnns, "fastest_first", return_value=["loop"]):
            loop = step(None)
        yield Entry(problem.name, "loop", loop)
