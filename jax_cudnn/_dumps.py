"""Writes what the compiler makes of each loop to the folder that `JAX_CUDNN_DUMP_DIR` names."""

import hashlib
import os
import warnings
from pathlib import Path


def folder() -> Path | None:
    name = os.environ.get("JAX_CUDNN_DUMP_DIR")
    return Path(name).expanduser() if name else None


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def write(path: Path, form: object) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{form}\n", "utf-8")
    except OSError as error:
        message = f"jax_cudnn can't write to JAX_CUDNN_DUMP_DIR: {error.strerror}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
