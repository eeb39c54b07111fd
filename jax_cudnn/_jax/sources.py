"""Finds the user's line that made an equation."""

import os
import sys
import sysconfig
from collections.abc import Iterable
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
    for equation in equations:
        traceback = equation.source_info.traceback
        frames[:0] = (
            (frame.file_name, frame.line_num) for frame in getattr(traceback, "frames", ())
        )
        # A library's function is traced once, so its equations tell of its first caller.
        called = getattr(equation.params.get("jaxpr"), "jaxpr", None)
        if called and is_library(called.debug_info.func_filename or ""):
            break
    if or_caller:
        frames += ((frame.f_code.co_filename, line) for frame, line in walk_stack(None))
    for skipped in (_LIBRARIES, _MACHINERY):
        for file, line in frames:
            if not file.startswith((*skipped, "<frozen")):
                return f"{file}:{line}"
    return "an unknown line"
