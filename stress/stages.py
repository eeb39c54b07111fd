"""Checks that the handlers only queue work in XLA's execute stage, by tracing CUDA's driver.

Any other call there could deadlock with another GPU's collective. It needs CUPTI, which comes with
`jax[cuda13]`.
"""

import collections
import ctypes
import os
import re
import sys
import threading
from typing import Any
from unittest import mock

# The tests' settings, before JAX starts.
import tests.conftest  # noqa: F401

# isort: split
import jax
import numpy as np
from cuda.pathfinder import load_nvidia_dynamic_lib

import jax_cudnn as jc
from tests.rnn.cases import Case
from tests.transforms.operations import OPERATIONS

FORBIDDEN = re.compile(
    r"Alloc|Free|Load|Synchronize|Instantiate|Create|Destroy|Capture_|cuMemcpy(?!.*Async)"
)
DRIVER_CALLS, RESOURCES = 1, 3  # CUPTI's domains
MODULE_LOADED = 6

Handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint32, ctypes.c_void_p)


class DriverCall(ctypes.Structure):
    _fields_ = (("is_exit", ctypes.c_int), ("name", ctypes.c_char_p))


now = threading.local()
seen: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
kept_alive: list[Any] = []


@Callback
def note(_: int, domain: int, event: int, data: int) -> None:
    if (stage := getattr(now, "stage", None)) is None:
        return
    if domain == RESOURCES and event == MODULE_LOADED:
        seen[stage]["a module's Load"] += 1
    elif domain == DRIVER_CALLS and not (call := DriverCall.from_address(data)).is_exit:
        seen[stage][call.name.decode()] += 1


def watched(stage: str, capsule: Any) -> Any:
    address = ctypes.pythonapi.PyCapsule_GetPointer
    address.restype, address.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
    handler = Handler(address(capsule, None))

    @Handler
    def run(frame: int) -> int | None:
        now.stage = stage
        error = handler(frame)
        now.stage = None
        return error

    kept_alive.append(run)
    return jax.ffi.pycapsule(run)


def watch_handlers() -> None:
    register = jax.ffi.register_ffi_target

    def register_watched(name: str, stages: dict[str, Any], **options: Any) -> None:
        register(name, {s: watched(f"{s} {name}", each) for s, each in stages.items()}, **options)

    jax.devices()
    with mock.patch.object(jax.ffi, "register_ffi_target", register_watched):
        jc.load()
    cupti = ctypes.CDLL(load_nvidia_dynamic_lib("cupti").abs_path)
    subscriber = ctypes.c_void_p()
    assert cupti.cuptiSubscribe(ctypes.byref(subscriber), note, None) == 0
    for domain in (DRIVER_CALLS, RESOURCES):
        assert cupti.cuptiEnableDomain(1, subscriber, domain) == 0


def run_everything() -> None:
    """Each handler's first call and a later one. The larger RNNs make the arena grow."""
    programs = [(each.loss("cudnn"), each.weights, each.x) for each in OPERATIONS.values()]
    for case in (
        Case(steps=40, hidden=64).but(precision=None),
        Case("gru", steps=12, hidden=200, batch=(32,), dtype="bfloat16"),
    ):
        weights, x, _ = case.operands()
        programs.append((lambda *a, case=case: case.run("cudnn", *a)[0].sum(), weights, x))
    losses, *operands = zip(*programs, strict=True)

    def loss(weights: Any, xs: Any) -> jax.Array:
        return sum(each(*a) for each, *a in zip(losses, weights, xs, strict=True))

    for function in map(jax.jit, (loss, jax.grad(loss, (0, 1)))):
        for _ in range(2):
            results = jax.device_get(function(*operands))
            assert all(np.isfinite(np.float32(each)).all() for each in jax.tree.leaves(results))


def main() -> None:
    watch_handlers()
    run_everything()
    counts = {"initialize": 0, "execute": 0}
    for stage, calls in sorted(seen.items()):
        forbidden = {name: n for name, n in calls.items() if FORBIDDEN.search(name)}
        counts[stage.split()[0]] += sum(forbidden.values())
        if stage.startswith("execute"):
            print(stage, dict(calls), f"FORBIDDEN: {forbidden}" if forbidden else "")
    print("calls that allocate, free, load, create or wait:", counts, flush=True)
    sys.stderr.flush()
    os._exit(counts["execute"] > 0 or counts["initialize"] == 0)  # CUPTI outlives Python


if __name__ == "__main__":
    main()
