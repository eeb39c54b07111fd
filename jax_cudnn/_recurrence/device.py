"""What the process's GPUs can run, and the compiling of a pass for them."""

import bisect
import concurrent.futures
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn import _chip, _dumps, _extension
from jax_cudnn._dispatch import local_gpus, why_too_old
from jax_cudnn._precision import ResolvedPrecision, precision_refusal
from jax_cudnn._recurrence.arrays import Sizes
from jax_cudnn._recurrence.problem import Layer, MatmulShape, Problem
from jax_cudnn._shapes import is_symbolic

UNIT_ALIGNMENT = 4  # the kernels move up to this many units at once
EVEN_UNITS = 64  # a grid shares out a multiple of this with nothing left over
MOST_UNITS = 16384

_AMPERE = {"target": "compute_80", "registers": 65536}
GPUS = {
    # The H100 answers where there is no GPU to ask, as when a program is exported.
    "H100": {
        "target": "sm_90a",
        "registers": 65536,
        "shared_bytes": 232448,
        "resident_clusters": [132, 66, 39, 30, 22, 17, 15, 15, 9, 7, 7, 7, 7, 7, 7, 7],
        "resident_blocks": 132,
    },
    # These serve `pretend`. Their PTX runs on any later GPU.
    "A100": _AMPERE | {"shared_bytes": 166912, "resident_clusters": [108], "resident_blocks": 108},
    "L4": _AMPERE | {"shared_bytes": 101376, "resident_clusters": [58], "resident_blocks": 58},
    "T4": {
        "target": "compute_75",
        "registers": 65536,
        "shared_bytes": 65536,
        "resident_clusters": [40],
        "resident_blocks": 40,
    },
}


def aligned(units: int) -> int:
    # The matmuls around a wide cell are slow unless their rows are a multiple of 16 bytes.
    return units + -units % (UNIT_ALIGNMENT if units <= 512 else 8)


def refusals(
    layer: Layer, dtype: np.dtype, precision: ResolvedPrecision, tiling: str | None
) -> Iterator[str]:
    """Yields why the kernels can't run a layer.

    Raises `CompilationError` if nothing at all compiles for a GPU.
    """
    if dtype == jnp.float64:
        yield "the fused kernels have no float64 form"
    if reason := precision_refusal(precision, dtype):
        yield reason
    if reason := why_too_old() or _tensor_core_refusal(layer, dtype):
        yield reason
        return
    if _extension.why_unavailable() is not None or layer.hidden == 0:
        return  # lowering has the last word
    units = tilings(layer)
    if not units:
        largest = _largest_hidden(layer)
        yield (
            f"this GPU holds the weights for a hidden size up to {largest}"
            + ", with all of float32's digits" * layer.has_exact_matmuls
            if largest
            else "this GPU has no room for the fused kernels of this cell"
        )
    elif tiling and tiling not in units:
        smallest = sorted(units, key=units.__getitem__)[:6]
        yield f"the smallest tilings for this size are {', '.join(smallest)}, got {tiling!r}"


def _tensor_core_refusal(layer: Layer, dtype: np.dtype) -> str | None:
    is_quick = layer.shapes and not layer.has_exact_matmuls and dtype != jnp.float64
    if not is_quick or _chip.current().has_tensor_cores:
        return None
    return (
        f"the fused kernels' matmuls in {dtype} need the tensor cores of compute capability 8.0 or "
        "later; on this GPU, only float32 is fused"
    )


def tilings(layer: Layer) -> dict[str, int]:
    """The tilings that all the GPUs can run: each one's name, and its units, idle ones too."""
    if layer.hidden > MOST_UNITS:
        return {}
    first, *others = (_tilings_on(limits, layer) for limits in limits_or_h100())
    return {name: units for name, units in first.items() if all(name in other for other in others)}


def step_microseconds(layer: Layer, networks: int, batch: int) -> float:
    """Estimates a forward step's time, or gives 0 if the kernels can't run the layer.

    A network is one direction of one set of weights.
    """
    if _extension.why_unavailable() is not None or not tilings(layer):
        return 0
    estimate, sizes = _extension.load().fused.step_microseconds, _sizes(layer)
    longest = max(estimate(limits, *sizes, networks, batch) for limits in limits_or_h100())
    return longest * _chip.current().block_slowdown


@functools.lru_cache(maxsize=1024)
def _tilings_on(limits: Any, layer: Layer) -> dict[str, int]:
    found = _extension.load().fused.tilings(limits, *_sizes(layer))
    return {tiling.name: tiling.units for tiling in found}


def _sizes(layer: Layer) -> tuple[Any, ...]:
    return layer.hidden, layer.shapes, *layer.reductions, layer.has_exact_matmuls


def limits_or_h100() -> list[Any]:
    return gpu_limits() or [_h100()]


def all_are_hopper() -> bool:
    is_known = _extension.why_unavailable() is None
    return is_known and all(each.target == GPUS["H100"]["target"] for each in limits_or_h100())


@functools.cache
def _h100() -> Any:
    return _extension.load().fused.Limits(**GPUS["H100"])


def _largest_hidden(layer: Layer) -> int:
    """The largest hidden size that fits, if the layer's narrower widths stay as they are."""

    def is_too_wide(units: int) -> bool:
        cut = (MatmulShape(n, *(min(w, units) for w in widths)) for n, *widths in layer.shapes)
        return not tilings(layer._replace(hidden=units, shapes=tuple(cut)))

    sizes = range(EVEN_UNITS, layer.hidden, EVEN_UNITS)
    return EVEN_UNITS * bisect.bisect(sizes, False, key=is_too_wide)


def mail_type(problem: Problem, attributes: dict[str, Any], sizes: Sizes) -> Any:
    """Room for the blocks' messages: a grid's on any GPU, and any other's on this process's."""
    networks, batch, is_backward = (
        sizes.members * sizes.directions,
        sizes.batch,
        attributes["is_backward"],
    )
    most = 16 << 20  # for all the teams that a GPU runs at once
    sequence_bytes = sum(
        (4 * gates + 32 if is_backward and gates > 1 else 4) * (max(widths) + 32)
        for gates, *widths in problem.shapes
    )
    sequence_bytes += 4 + math.prod(problem.cell.reduction_shape) * (problem.hidden + 16)
    if problem.layer.has_exact_matmuls:  # Its words are wider, and a team may have one sequence.
        sequence_bytes, batch = 2 * sequence_bytes, 8 * batch
    nbytes = most if is_symbolic(networks, batch) else networks * (batch + 32) * sequence_bytes
    nbytes = min(nbytes, most)
    if _extension.why_unavailable() is None:
        fused, solvable = _extension.load().fused, _solvable(attributes, sizes)
        nbytes = max(nbytes, *(fused.mail_bytes(limits, solvable) for limits in limits_or_h100()))
    return jax.ShapeDtypeStruct((-(-nbytes // 128), 32), jnp.uint32)


def compile_ahead(sources: Sequence[str], later: Sequence[str], limits: Any) -> None:
    """Compiles what the handler will ask for, while a failure can still be got around.

    The `later` sources compile beside them. Their failures show when their own turns come.
    """
    compile_source = _extension.load().jit.compile
    with concurrent.futures.ThreadPoolExecutor() as pool, _extension.reporting_compilation():
        jobs = [pool.submit(compile_source, text, limits.target) for text in (*sources, *later)]
        for job in jobs[: len(sources)]:
            job.result()


def _solvable(attributes: dict[str, Any], sizes: Sizes) -> Any:
    known = (1 if is_symbolic(size) else size for size in (sizes.members, sizes.batch, sizes.steps))
    return _extension.load().fused.Problem(attributes, *known)


def feed_microseconds(attributes: dict[str, Any], sizes: Sizes) -> float:
    """Estimates how much longer a pass takes with its feed. That is infinite if it doesn't fit."""
    estimate, problem = _extension.load().fused.feed_microseconds, _solvable(attributes, sizes)
    return max(estimate(limits, problem, sizes.steps) for limits in limits_or_h100())


def source(attributes: dict[str, Any], limits: Any, sizes: Sizes) -> str:
    fused, problem = _extension.load().fused, _solvable(attributes, sizes)
    tiling = fused.solve(limits, problem)
    return dumped(fused.kernel_name(problem, tiling), fused.source(problem, tiling))


def dumped(name: str, source: str) -> str:
    if folder := _dumps.folder():
        _dumps.write(folder / "kernels" / f"{name}-{_dumps.digest(source)}.cu", source)
    return source


@functools.cache
def gpu_limits() -> list[Any]:
    """The limits of one GPU of each kind. Asking only those spares the others a context."""
    kinds = {gpu.device_kind: gpu for gpu in local_gpus()}
    with _extension.reporting_compilation():
        return [_extension.load().fused.limits_of(d.local_hardware_id) for d in kinds.values()]


def pretend(name: str) -> None:
    """Takes each GPU for a smaller one. Tests and benchmarks call this before anything runs."""
    fused = _extension.load().fused
    fused.pretend(fused.Limits(**GPUS[name]))
    _chip.pretend(str(GPUS[name]["target"]))
    gpu_limits.cache_clear()
