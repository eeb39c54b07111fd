"""`jax_cudnn.lax.scan`."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jax_cudnn._arguments import check_choice
from jax_cudnn._dispatch import has_choice, is_debugging
from jax_cudnn._errors import UnsupportedError
from jax_cudnn._jax import jaxprs
from jax_cudnn._notes import Note
from jax_cudnn._scan.ir.body import NotACell
from jax_cudnn._scan.members import Members
from jax_cudnn._scan.primitive import run_fused
from jax_cudnn._scan.storage import outer_shape_of
from jax_cudnn._select.decision import ASKED_FOR_XLA, Decision
from jax_cudnn._select.scans import EMPTY, loop_or_reason, rescheduled_or_reason
from jax_cudnn._tuning import Tuning, resolve_tuning


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    _split_transpose: bool = False,
    *,
    implementation: str | None = None,
    tuning: Tuning | None = None,
) -> tuple[Any, Any]:
    """`jax.lax.scan`, with its step compiled to one kernel forward and one backward.

    Args:
        f, init, xs, length, reverse: As in `jax.lax.scan`.
        unroll, _split_transpose: As in `jax.lax.scan`. The kernels ignore them, but an unrolled
            loop gains less, and so may be left to XLA.
        implementation: `"fused"`; `"rescheduled"`, which is XLA's loop with less in it; `"xla"`,
            which is `jax.lax.scan`; or None, which takes the fastest. `jax_cudnn.explain` says
            which.
        tuning: With `"fused"`, its `algorithm` may name a tiling.

    Raises:
        UnsupportedError: The implementation that was named can't run this loop.
    """
    tiling = checked_tiling(None if implementation == "rescheduled" else implementation, tuning)
    if tiling and implementation != "fused":
        raise UnsupportedError(
            f"A scan takes algorithm={tiling!r} only with implementation='fused'."
        )
    in_lax = functools.partial(jax.lax.scan, f, init, xs, length, reverse, unroll, _split_transpose)
    if implementation == "xla":
        with jax.named_scope(Note("scan", lambda _: ASKED_FOR_XLA)):
            return in_lax()
    if implementation is None and (is_debugging() or not has_choice(None)):
        return in_lax()

    # JAX checks the arguments and settles the carries' types. `f` is traced only here.
    with jax.disable_jit(False):
        program, shapes = jax.make_jaxpr(lambda: in_lax(), return_shape=True)()

    def apply(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        if equation.primitive.name != "scan":
            return jaxprs.evaluate(equation, *operands)
        return _run(equation, operands, implementation, tiling)

    results = jaxprs.interpret(program, (), apply, lambda value, _: value)
    return jax.tree.unflatten(jax.tree.structure(shapes), map(jax.numpy.asarray, results))


def checked_tiling(implementation: str | None, tuning: Tuning | None) -> str | None:
    """Checks the arguments that a loop has besides JAX's, and returns the tiling that they name."""
    check_choice("implementation", implementation, ("fused", "cudnn", "xla", None))
    tiling = resolve_tuning(tuning).algorithm
    if implementation == "cudnn":
        raise UnsupportedError(
            "implementation='cudnn' can't run a scan: cuDNN has only its own cells. Pass "
            "implementation=None, or call jax_cudnn.lstm, gru or rnn."
        )
    return tiling


def _run(
    equation: JaxprEqn, operands: list[Any], implementation: str | None, tiling: str | None
) -> Sequence[Any]:
    is_named = implementation is not None
    if implementation == "rescheduled":
        loop = rescheduled_or_reason(equation)
    else:
        loop = loop_or_reason(equation, is_named, tiling)
    if not isinstance(loop, str):
        with contextlib.suppress(NotACell), jax.named_scope(fused_note([equation])):
            outer = outer_shape_of(jaxprs.scan_of(equation).split_operands(operands)[2])
            return run_fused(Members([equation], loop, is_named, tiling, outer=outer), operands)
    if is_named and loop != EMPTY:
        raise UnsupportedError(
            f"implementation={implementation!r} can't run this loop: {loop}. Pass "
            "implementation=None to run it as jax.lax.scan."
        )
    return jaxprs.evaluate(equation, *operands)


def fused_note(equations: Sequence[JaxprEqn]) -> Note:
    return Note("scan", lambda _: Decision("fused"), equations)
