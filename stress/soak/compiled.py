"""More cells and depthwise shapes than the caches of compiled kernels hold, on threads."""

import concurrent.futures
import os
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np

from jax_cudnn import _extension
from stress.soak.programs import numbered
from stress.soak.usage import MIB, check_level, memory_in_use

REPEATED = 16
# These kernels are too small to fill the usual 128 MiB. The bound in memory stays as it is.
DISK_BYTES = MIB
# No kernel is unloaded, so each new one may keep this much.
KERNEL_MIB = 0.25


def run(count: int, threads: int) -> None:
    extension = _extension.load()
    with tempfile.TemporaryDirectory() as folder:
        with (
            mock.patch.dict(os.environ, JAX_CUDNN_CACHE_DIR=folder),
            mock.patch.object(_extension, "_DISK_CACHE_BYTES", DISK_BYTES),
        ):
            _extension.configure_compiler(extension)
        try:
            with concurrent.futures.ThreadPoolExecutor(threads) as pool:
                _run(count, pool, Path(folder))
        finally:
            _extension.configure_compiler(extension)


def _run(count: int, pool: concurrent.futures.Executor, folder: Path) -> None:
    compilations = _extension.load().jit.compilations

    def check(numbers: range) -> tuple[list[np.ndarray], int]:
        """The results, and how many kernels NVRTC compiled for them."""
        before, results = compilations(), []
        for result in pool.map(lambda n: numbered(n).check(), numbers):
            results.append(result)
            if len(results) % 100 == 0:
                print(f"right up to program {numbers[len(results) - 1]}", flush=True)
        jax.clear_caches()  # JAX's own caches would hide ours
        return results, compilations() - before

    first, _ = check(range(REPEATED))
    files = set(folder.iterdir())
    _, while_cached = check(range(REPEATED))
    assert while_cached == 0, f"{while_cached} kernels were compiled again before any eviction"

    full = count * 3 // 5
    check(range(REPEATED, full))
    earlier = memory_in_use()
    _, new_kernels = check(range(full, count))
    assert new_kernels == count - full, f"{count - full} programs had {new_kernels} kernels"
    sizes = [each.stat().st_size for each in folder.iterdir()]
    print(f"the disk holds {len(sizes)} kernels, in {sum(sizes) / MIB:.2f} MiB", flush=True)
    assert sum(sizes) <= DISK_BYTES and files and not files & set(folder.iterdir())

    # NVRTC runs only for a kernel that is neither in memory nor on disk.
    again, once_evicted = check(range(REPEATED))
    print(f"{once_evicted} of the first {REPEATED} kernels had left both caches", flush=True)
    assert once_evicted == REPEATED
    jax.tree.map(np.testing.assert_array_equal, again, first)
    what = f"over the last {count - full} of {count} cells and depthwise shapes"
    check_level(what, earlier, KERNEL_MIB * new_kernels)
