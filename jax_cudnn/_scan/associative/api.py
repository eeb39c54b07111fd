"""`jax_cudnn.lax.associative_scan`."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from jax_cudnn._dispatch import has_choice, is_debugging, with_fallback
from jax_cudnn._errors import UnsupportedError
from jax_cudnn._jax import jaxprs
from jax_cudnn._jax.forwarding import is_staging
from jax_cudnn._notes import Note
from jax_cudnn._scan.api import checked_tiling
from jax_cudnn._scan.associative.calls import calls_in
from jax_cudnn._scan.ir.body import NotACell
from jax_cudnn._scan.restating.rewriting import fuse_call, prepared
from jax_cudnn._select.decision import ASKED_FOR_XLA
from jax_cudnn._tuning import Tuning

_will_be_rewritten = contextvars.ContextVar("will_be_rewritten", default=False)


@contextlib.contextmanager
def left_to_accelerate() -> Iterator[None]:
    """Makes None trace JAX's own scan, which `accelerate` fuses with the work around it."""
    token = _will_be_rewritten.set(True)
    try:
        yield
    finally:
        _will_be_rewritten.reset(token)


def associative_scan(
    fn: Callable[[Any, Any], Any],
    elems: Any,
    reverse: bool = False,
    axis: int = 0,
    *,
    implementation: str | None = None,
    tuning: Tuning | None = None,
) -> Any:
    """`jax.lax.associative_scan`, with an operator that works unit by unit compiled to kernels.

    Args:
        fn, elems, reverse, axis: As in `jax.lax.associative_scan`.
        implementation: `"fused"`; `"xla"`, which is JAX's own; or None, which under `jit` takes the
            kernels where they can run it and are faster. `jax_cudnn.explain` says which.
        tuning: It has no effect, and its `algorithm` must be None.

    Raises:
        UnsupportedError: The implementation that was named can't run this scan.
    """
    if tiling := checked_tiling(implementation, tuning):
        raise UnsupportedError(f"An associative scan has no tilings to name, got {tiling!r}.")
    in_lax = functools.partial(jax.lax.associative_scan, fn, elems, reverse, axis)
    if implementation == "xla":
        with jax.named_scope(Note("associative_scan", lambda _: ASKED_FOR_XLA)):
            return in_lax()
    is_named = implementation is not None
    may_gain = has_choice(None) and is_staging() and not _will_be_rewritten.get()
    if not is_named and (is_debugging() or not may_gain):
        return in_lax()

    with jax.disable_jit(False):
        program, shapes = jax.make_jaxpr(lambda: in_lax(), return_shape=True)()

    def run(program: Any) -> Any:
        results = jaxpr_as_fun(program)()
        return jax.tree.unflatten(jax.tree.structure(shapes), map(jax.numpy.asarray, results))

    def fused() -> Any:
        return run(jaxprs.with_jaxpr(program, functools.partial(_fused, is_named=is_named)))

    return fused() if is_named else with_fallback(fused, lambda: run(program), "read a scan")


def _fused(jaxpr: Any, is_named: bool) -> Any:
    equations = prepared(jaxpr.eqns, jaxpr.outvars)
    try:
        # With fewer than two steps there is no call, and nothing to do.
        for call in list(calls_in(equations)):
            equations, _ = fuse_call(equations, jaxpr.outvars, call, is_named)
    except NotACell as reason:
        if not is_named:
            return jaxpr
        raise UnsupportedError(
            f"implementation='fused' can't run this scan: {reason}. Pass implementation=None to "
            "run it as jax.lax.associative_scan."
        ) from None
    return jaxpr.replace(eqns=equations)
