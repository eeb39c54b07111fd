"""Finds the equations of each associative scan. Tracebacks only say where to look for a proof."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from jax_cudnn._jax.sources import is_from_jax


class _Origin(NamedTuple):
    caller: Any  # the frames that lead to the call
    place: Any  # and those inside it
    is_operator: bool


def calls_in(equations: Sequence[JaxprEqn]) -> Iterator[list[JaxprEqn]]:
    if not any(map(_interleaves, equations)):
        return
    pairs = ((equation, _origin(equation)) for equation in equations)
    for caller, run in itertools.groupby(pairs, lambda pair: pair[1] and pair[1].caller):
        call: list[JaxprEqn] = []
        start = last = None
        for equation, origin in run if caller is not None else ():
            # A Python loop makes the same call again.
            if origin == start != last:
                yield from [call] * any(map(_interleaves, call))
                call = []
            call.append(equation)
            start, last = start or origin, origin
        yield from [call] * any(map(_interleaves, call))


def is_operator(equation: JaxprEqn) -> bool:
    origin = _origin(equation)
    return bool(origin and origin.is_operator)


def _interleaves(equation: JaxprEqn) -> bool:
    is_pad = equation.primitive.name == "pad"
    return is_pad and any(between for *_, between in equation.params["padding_config"])


def _origin(equation: JaxprEqn) -> _Origin | None:
    traceback = equation.source_info.traceback
    frames: list[Any] = list(zip(*traceback.raw_frames(), strict=True)) if traceback else []
    names = [code.co_name if is_from_jax(code.co_filename) else "" for code, _ in frames]
    if "associative_scan" not in names:
        return None
    depth = names.index("associative_scan")
    # `vmap` adds frames of its own for some arrays, and not for others.
    file = frames[depth][0].co_filename
    place = [frame for frame in frames[: depth + 1] if frame[0].co_filename == file]
    return _Origin(frames[depth + 1 :], place, "combine" in names[:depth])
