"""Loads the compiled module, registers its handlers with XLA, and explains any failure."""

import contextlib
import functools
import importlib
import importlib.util
import os
import pathlib
import threading
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import jax
import numpy as np

from jax_cudnn import _libraries
from jax_cudnn._errors import CompilationError, UnsupportedError

TARGETS = tuple(
    f"jax_cudnn_{operation}_{handler}"
    for operation, handlers in {
        "rnn": ("inference", "forward", "backward"),
        "fused": ("forward", "backward", "chain", "gradients"),
        "tiled": ("launch",),
        "conv": ("forward", "backward_data", "backward_weights"),
        "depthwise": ("forward", "backward"),
        "ctc": ("loss",),
        "lrn": ("forward", "backward"),
    }.items()
    for handler in handlers
)

# Handlers refuse a call in another format, as an exported program may hold. Raise this, and its
# twin in call.cc, when the meaning of any handler's operands, results or attributes changes.
_CALL_FORMAT = 9
_MODULE = "jax_cudnn._native"
_DISK_CACHE_BYTES = 128 << 20
_lock = threading.Lock()


def load() -> ModuleType:
    """The compiled module, with its handlers registered."""
    outcome = _outcome()
    if isinstance(outcome, str):
        raise UnsupportedError(f"jax_cudnn's extension can't load: {outcome}")
    return outcome


def why_unavailable() -> str | None:
    outcome = _outcome()
    return outcome if isinstance(outcome, str) else None


def is_loaded() -> bool:
    return _load_once.cache_info().currsize > 0 and why_unavailable() is None


def call(
    handler: str,
    results: Sequence[jax.ShapeDtypeStruct | jax.Array],
    *operands: jax.Array,
    aliases: dict[int, int] | None = None,
    **attributes: Any,
) -> Sequence[jax.Array]:
    """Calls one of our handlers, for results like `results`.

    `aliases` maps operands to the results that reuse their memory.
    """
    types = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results]
    ffi_call = jax.ffi.ffi_call(f"jax_cudnn_{handler}", types, input_output_aliases=aliases)
    return ffi_call(*operands, **{"format": np.int64(_CALL_FORMAT)} | attributes)


@contextlib.contextmanager
def reporting_compilation() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # from NVRTC, or from the driver as it loads the result
        raise CompilationError(f"a kernel failed to compile for this GPU: {error}") from None


def configure_compiler(module: ModuleType) -> None:
    folder = pathlib.Path(__file__).parent / "kernels"
    files = (path for path in folder.rglob("*") if path.suffix in (".h", ".cuh"))
    headers = {path.relative_to(folder).as_posix(): path.read_text("utf-8") for path in files}
    module.jit.configure(headers, cache_folder(), _DISK_CACHE_BYTES)


def cache_folder() -> str:
    """Where compiled kernels are kept; empty for nowhere."""
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jax_cudnn")
    folder = os.path.expanduser(os.environ.get("JAX_CUDNN_CACHE_DIR", default))
    has_no_home = folder.startswith("~")
    return "" if has_no_home or not folder else os.path.abspath(folder)


def _outcome() -> ModuleType | str:
    with _lock:
        return _load_once()


@functools.cache
def _load_once() -> ModuleType | str:
    if importlib.util.find_spec(_MODULE) is None:
        return (
            "this copy of jax_cudnn was installed without it; reinstall on Linux, with "
            "JAX_CUDNN_EXTENSION unset"
        )
    try:
        handles = [library._handle if library else 0 for library in _libraries.open_all()]
        module = importlib.import_module(_MODULE)
        module.import_libraries(*handles)
    except (ImportError, OSError, RuntimeError) as error:
        return str(error).splitlines()[0]
    configure_compiler(module)
    for name, handler in module.handlers().items():
        jax.ffi.register_ffi_target(name, handler, platform="CUDA")
    return module
