"""Checks that memory levels off, and that eviction, threads and processes change no result."""

import argparse
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Tuning XLA's own products would take most of the time, and their bits could differ between runs.
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false")

from stress.soak import compiled, plans, processes, training


def main() -> None:
    parts = {
        "training": lambda: training.run(options.steps),
        "plans": lambda: plans.run(options.shapes),
        "compiled": lambda: compiled.run(options.shapes, options.threads),
        "processes": processes.run,
    }
    parser = argparse.ArgumentParser(prog="python -m stress.soak", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--shapes", type=int, default=500, help="the caches fill at 256")
    parser.add_argument("--threads", type=int, default=12, help="that compile kernels at once")
    options = parser.parse_args()
    for name in options.only:
        parts[name]()
        print(f"{name}: passed", flush=True)


if __name__ == "__main__":
    main()
