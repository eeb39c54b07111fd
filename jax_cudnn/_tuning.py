"""How cuDNN's algorithms are chosen, and the report of what was chosen."""

import dataclasses
import os
import re
from typing import Any, Literal

import jax
import numpy as np

from jax_cudnn import _extension
from jax_cudnn._arguments import as_count, check_choice

_XLA_DETERMINISM_FLAG = re.compile(
    r"--xla_gpu_(deterministic_ops|exclude_nondeterministic_ops)(=(true|1))?(\s|$)", re.IGNORECASE
)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Tuning:
    """How to choose among cuDNN's algorithms. A static pytree, so `jit` takes it as an argument.

    Attributes:
        search: `"time"` times the candidates once per problem and device. `"heuristic"` times
            nothing.
        algorithm: The one to use. For an RNN, `"standard"`, `"persist_static"`,
            `"persist_small_h"` or `"persist_dynamic"`. For a convolution, or with
            `implementation="fused"`, a name from `plans()`.
        workspace_limit: The most scratch memory that an algorithm may use, in bytes.
        deterministic: Give the same bits in every process on one GPU and cuDNN version. This
            overrides `search`. XLA's `--xla_gpu_deterministic_ops` turns it on too.
    """

    search: Literal["time", "heuristic"] = "time"
    algorithm: str | None = None
    workspace_limit: int | None = None
    deterministic: bool = False

    def __post_init__(self) -> None:
        check_choice("search", self.search, ("time", "heuristic"))
        if not isinstance(self.algorithm, str | None) or self.algorithm == "":
            raise TypeError(f"algorithm must be a name or None, got {self.algorithm!r}")
        if self.workspace_limit is not None:
            as_count("workspace_limit", self.workspace_limit, minimum=0, maximum=None)
        if not isinstance(self.deterministic, bool):
            raise TypeError(f"deterministic must be True or False, got {self.deterministic!r}")


def resolve_tuning(tuning: Tuning | None) -> Tuning:
    if tuning is None:
        tuning = Tuning()
    if not isinstance(tuning, Tuning):
        raise TypeError(f"tuning must be a jax_cudnn.Tuning or None, got {tuning!r}")
    if tuning.deterministic or _is_xla_deterministic():
        return dataclasses.replace(tuning, search="heuristic", deterministic=True)
    return tuning


def auto_select(implementation: str | None, tuning: Tuning) -> bool:
    """Whether speed alone may decide what runs a call.

    Only cuDNN has algorithms. The others leave products to XLA, which chooses them by timing unless
    its own flag says not to.
    """
    needs_cudnn = tuning.algorithm or (tuning.deterministic and not _is_xla_deterministic())
    return implementation is None and not needs_cudnn


def _is_xla_deterministic() -> bool:
    return bool(_XLA_DETERMINISM_FLAG.search(os.environ.get("XLA_FLAGS", "")))


def tuning_attributes(tuning: Tuning) -> dict[str, Any]:
    """The handlers' view of a resolved `Tuning`."""
    no_limit = np.iinfo(np.int64).max
    limit = no_limit if tuning.workspace_limit is None else min(tuning.workspace_limit, no_limit)
    return {
        "timed": tuning.search == "time",
        "algorithm": tuning.algorithm or "",
        "workspace_limit": np.int64(limit),
        "deterministic": tuning.deterministic,
    }


@dataclasses.dataclass(frozen=True)
class Plan:
    """One choice that the extension made. A diagnostic: its fields may change.

    Attributes:
        candidates: Milliseconds for each algorithm that was timed. RNNs are timed on a short
            prefix of the sequence. An engine that was found to give wrong numbers has infinity.
    """

    problem: str
    device: int
    implementation: str
    algorithm: str
    workspace_bytes: int
    candidates: dict[str, float]


def plans() -> list[Plan]:
    """What the extension has chosen in this process, oldest first: the latest 1,024 choices."""
    if not _extension.is_loaded():
        return []
    return [Plan(**fields) for fields in _extension.load().plans()]


def set_arena_limit(nbytes: int) -> None:
    """Caps the memory per device that is held outside XLA's pool to replay RNNs as CUDA graphs.

    The default is 2 GiB. An RNN that needs more runs without a graph: the same bits, but slower.
    A larger arena is given back at its device's next RNN call.
    """
    nbytes = as_count("nbytes", nbytes, minimum=0, maximum=None)
    if _extension.why_unavailable() is None:
        _extension.load().set_arena_limit(min(nbytes, np.iinfo(np.int64).max))
