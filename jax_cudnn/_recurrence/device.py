"""What the process's GPUs can run, and the compiling of a pass for them."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn import _extension
from jax_cudnn._dispatch import local_gpus
from jax_cudnn._precision import ResolvedPrecision, precision_refusal
from jax_cudnn._recurrence.cell import Cell
from jax_cudnn._shapes import Size, is_symbolic

UNIT_ALIGNMENT = 4  # the kernels move up to this many units at once
_LARGEST_HIDDEN = 512  # of any tiling

# It answers where there is no GPU to ask, as when a program is exported.
H100 = {
    "architecture": 90,
    "registers": 65536,
    "shared_bytes": 232448,
    "resident_clusters": [132, 66, 39, 30, 22, 17, 15, 15, 9, 7, 7, 7, 7, 7, 7, 7],
}


def refusals(
    cell: Cell, hidden: int, dtype: np.dtype, precision: ResolvedPrecision, tiling: str | None
) -> Iterator[str]:
    """Raises `CompilationError` if nothing at all compiles for a GPU."""
    if dtype == jnp.float64:
        yield "the fused kernels have no float64 form"
    if dtype == jnp.float32 and precision == jax.lax.Precision.HIGHEST:
        yield "the fused kernels have TF32's precision in float32, not 'highest'"
    if reason := precision_refusal(precision, dtype):
        yield reason
    if _extension.why_unavailable() is not None:  # lowering has the last word
        if hidden > _LARGEST_HIDDEN:
            yield f"the fused kernels take a hidden size up to {_LARGEST_HIDDEN}, got {hidden}"
        return
    units = tilings(len(cell.recurrent_sums))
    fitting = sorted((name for name in units if units[name] >= hidden), key=units.__getitem__)
    if not units:
        yield "the fused kernels need compute capability 9.0 or later"
    elif not fitting:
        yield f"the fused kernels take a hidden size up to {max(units.values())}, got {hidden}"
    elif tiling and tiling not in fitting:
        yield f"the smallest tilings for this size are {', '.join(fitting[:6])}, got {tiling!r}"


def tilings(recurrent_gates: int) -> dict[str, int]:
    """The name and largest hidden size of each that all the GPUs can run."""
    first, *others = (_tilings_on(each, recurrent_gates) for each in gpu_limits() or [None])
    return {name: units for name, units in first.items() if all(name in each for each in others)}


@functools.cache
def _tilings_on(limits: Any, recurrent_gates: int) -> dict[str, int]:
    fused = _extension.load().fused
    found = fused.tilings(limits or fused.Limits(**H100), recurrent_gates)
    return {each.name: each.units for each in found}


def compile_ahead(attributes: dict[str, Any], members: Size, batch: Size) -> None:
    """Compiles what the handler will ask for, while a failure can still be got around."""
    extension = _extension.load()
    sizes = (1, 1) if is_symbolic(members, batch) else (members, batch)
    problem = extension.fused.Problem(attributes, *sizes)
    for limits in gpu_limits():
        source = extension.fused.source(problem, extension.fused.solve(limits, problem))
        with _extension.reporting_compilation():
            extension.jit.compile(source, limits.architecture)


@functools.cache
def gpu_limits() -> list[Any]:
    """Of one GPU of each kind, which spares the others a context."""
    kinds = {each.device_kind: each for each in local_gpus()}
    with _extension.reporting_compilation():
        return [_extension.load().fused.limits_of(d.local_hardware_id) for d in kinds.values()]
