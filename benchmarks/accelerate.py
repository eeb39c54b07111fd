"""Training steps of models in stock framework code, with and without `jc.accelerate`."""

import argparse
import concurrent.futures
import functools
import multiprocessing
import pkgutil
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

from benchmarks import models, report
from benchmarks.timing import Entry, JaxStep, is_wanted, measure

ACCELERATES = {"stock": False, "accelerated": True}
PORTED = {"speech": models.speech_step, "decoder": models.decoder_step}
# By name, so that a row needs only its own framework.
UNPORTED = {
    "ppo": "ppo:step",
    "haiku": "haiku_lstm:step",
    "equinox": "equinox_gru:step",
    "keras-gru": "keras_rnns:gru_step",
    "keras-lstm": "keras_rnns:lstm_step",
    "resnet": "resnet:step",
    "resnet-50": "imagenet:resnet_step",
    "mobilenet-v2": "imagenet:mobilenet_step",
    "transformer": "transformer:step",
}
COMPILING_ROWS = ("resnet", "transformer")


def run(options: argparse.Namespace) -> dict[str, Any]:
    rows = [row for row in PORTED | UNPORTED if is_wanted(row, options) and _is_installed(row)]
    steps = measure(entry for row in rows for entry in entries(row))
    report.print_table("training step, ms", steps)
    ratios = {
        row: {name: {"ratio": cells[name]["ms"] / cells["accelerated"]["ms"]} for name in cells}
        for row, cells in steps.items()
    }
    report.print_table("time over the accelerated one's", ratios, "ratio")
    compiling = {
        row: {column: _in_new_process(time_compiling, row, column) for column in ACCELERATES}
        for row in rows
        if row in COMPILING_ROWS
    }
    if compiling:
        report.print_table("trace, lower and compile, s", compiling, "compile_s")
        report.print_table("the first step after that, s", compiling, "first_step_s")
    return {"steps": steps, "compiling": compiling}


def entries(row: str) -> Iterator[Entry]:
    for column, accelerate in ACCELERATES.items():
        yield Entry(row, column, _builder(row)(accelerate=accelerate))
    if row in PORTED:
        yield Entry(row, "hand-ported", PORTED[row](stock=False))


def time_compiling(row: str, column: str) -> dict[str, float]:
    """Also times the first step, in which our convolutions choose their plans."""
    jax.config.update("jax_compilation_cache_dir", None)
    step = _builder(row)(accelerate=ACCELERATES[column])
    step.compile()
    inputs = jax.block_until_ready(step.fresh_inputs())
    start = time.perf_counter()
    step.wait(step.run(inputs))
    return {"compile_s": step.compile_seconds, "first_step_s": time.perf_counter() - start}


def _builder(row: str) -> Callable[..., JaxStep]:
    if row in PORTED:
        return functools.partial(PORTED[row], stock=True)
    return pkgutil.resolve_name(f"benchmarks.stock.{UNPORTED[row]}")


def _is_installed(row: str) -> bool:
    try:
        _builder(row)
    except ModuleNotFoundError as error:
        print(f"{row}: skipped, since it needs the module {error.name}", file=sys.stderr)
        return False
    return True


def _in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """XLA remembers what it has tuned, which would favour whichever column came second."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
