"""Finds the loops that no kernel of ours takes, so that `explain` can say so."""

import itertools
from typing import Any

from jax.extend.core import JaxprEqn

from jax_cudnn._jax import jaxprs
from jax_cudnn._jax.sources import is_from_jax, source_of
from jax_cudnn._scan.associative.calls import calls_in
from jax_cudnn._select.decision import Decision

WHILE = Decision(
    "xla", "its number of steps is not known; write a scan, or a fori_loop with fixed bounds"
)
CTC = Decision("xla", "it is optax's CTC loss; call jax_cudnn.ctc_loss in its place")

Frames = tuple[tuple[str, str, int], ...]  # the file, function and line of each, innermost first


def is_users_while(equation: JaxprEqn) -> bool:
    """Whether it is the user's `while`. JAX's own, as in a sampler, are no loops over time."""
    is_while = equation.primitive.name == "while"
    return is_while and not is_from_jax(jaxprs.file_of(equation.params["body_jaxpr"]))


def first_of_users(jaxpr: Any) -> str | None:
    """The line of a loop of any kind that the user's code holds, at any depth."""
    equations = list(jaxprs.all_equations(jaxpr))
    scans = (
        equation
        for equation in equations
        if equation.primitive.name == "scan"
        and not is_from_jax(jaxprs.file_of(jaxprs.scan_of(equation).body))
    )
    trees = (call[0] for call in calls_in(equations))
    loops = itertools.chain(scans, filter(is_users_while, equations), trees)
    return next((source_of([loop], or_caller=True) for loop in loops), None)


def is_optax_ctc(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "scan" and any(
        "optax" in file and name.startswith("ctc_loss") for file, name, _ in _frames(equation)
    )


def _frames(equation: JaxprEqn) -> Frames:
    frames = getattr(equation.source_info.traceback, "frames", ())
    return tuple((frame.file_name, frame.function_name, frame.line_num) for frame in frames)
