"""Finds the user's line that made an equation."""

import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from traceback import walk_stack

import jax
from jax.extend.core import JaxprEqn

_MACHINERY = [os.path.dirname(path) + os.sep for path in (jax.__file__, os.path.dirname(__file__))]
_INSTALLED = (
    sysconfig.get_path("stdlib"),
    *(path for path in sys.path if path.endswith("-packages")),
)
_LIBRARIES = (*_MACHINERY, *(path + os.sep for path in _INSTALLED))


def is_from_jax(file: str) -> bool:
    return file.startswith(_MACHINERY[0])


def is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES)


def source_of(equations: Iterable[JaxprEqn], or_caller: bool = False) -> str:
    """Finds the user's line, or else a library's. Each equation is inside the one before it.

    With `or_caller`, the user's line that is running now comes before a library's.
    """
    frames: list[tuple[str, int]] = []
    for equation in _with_own_lines(equations):
        frames[:0] = _frames(equation)
    if or_caller:
        frames += ((frame.f_code.co_filename, line) for frame, line in walk_stack(None))
    for skipped in (_LIBRARIES, _MACHINERY):
        for file, line in frames:
            if not file.startswith((*skipped, "<frozen")):
                return f"{file}:{line}"
    return "an unknown line"


def nearest_users(equations: Sequence[JaxprEqn]) -> JaxprEqn:
    """The innermost equation that has a line of the user's, or else the last."""
    own = reversed(list(_with_own_lines(equations))) if len(equations) > 1 else ()
    users = (e for e in own if not all(is_library(file) for file, _ in _frames(e)))
    return next(users, equations[-1])


def _with_own_lines(equations: Iterable[JaxprEqn]) -> Iterator[JaxprEqn]:
    """A library's function is traced once, so its equations tell of its first caller."""
    for equation in equations:
        yield equation
        called = getattr(equation.params.get("jaxpr"), "jaxpr", None)
        if called and is_library(called.debug_info.func_filename or ""):
            return


def _frames(equation: JaxprEqn) -> Iterator[tuple[str, int]]:
    frames = getattr(equation.source_info.traceback, "frames", ())
    return ((frame.file_name, frame.line_num) for frame in frames)
