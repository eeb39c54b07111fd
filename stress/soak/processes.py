"""Eight processes that want the same kernels at once, with an empty cache on disk."""

import concurrent.futures
import multiprocessing
import os
import tempfile
import threading
from pathlib import Path
from unittest import mock

import jax
import numpy as np

from jax_cudnn import _extension
from stress.soak import programs

PROCESSES, WAIT_SECONDS = 8, 120


def work(start: threading.Barrier) -> tuple[list[np.ndarray], int]:
    """The results, which it has checked, and how many kernels it compiled."""
    # A cluster, a pointwise cell, two depthwise shapes and a grid.
    chosen = [*map(programs.numbered, range(4)), programs.cell(4, has_product=True, hidden=1024)]
    jax.block_until_ready(jax.device_put(0))
    start.wait(WAIT_SECONDS)
    return [each.check() for each in chosen], _extension.load().jit.compilations()


def run() -> None:
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as parent, context.Manager() as manager:
        folder = Path(parent, "not yet made")

        def at_once(count: int) -> list[tuple[list[np.ndarray], int]]:
            with (
                mock.patch.dict(os.environ, JAX_CUDNN_CACHE_DIR=str(folder)),
                concurrent.futures.ProcessPoolExecutor(count, context) as pool,
            ):
                return list(pool.map(work, [manager.Barrier(count)] * count))

        results, compiled = zip(*at_once(PROCESSES), strict=True)
        files = len(list(folder.iterdir()))
        print(f"{PROCESSES} processes compiled {compiled} kernels, and left {files}", flush=True)
        assert sum(compiled) > files, "no two of them compiled the same kernel at once"
        assert files >= len(results[0]) and not list(folder.glob("*.*")), "a draft is left"
        ((later, compiled_later),) = at_once(1)
    assert compiled_later == 0, "a later process didn't find every kernel whole"
    jax.tree.map(np.testing.assert_array_equal, list(results), [later] * PROCESSES)
