"""A trace that only watches, and what can be told of the traces around it."""

import math
import sys
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import find_top_trace, get_opaque_trace_state, set_current_trace


class Forwarding(jax.core.Trace):
    """Hands every operation to the trace that was current when it was made.

    It has no tracers, so the function under it sees the very values that it would see without it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.parent_trace = find_top_trace(())
        self.requires_low = self.parent_trace.requires_low

    @property
    def _weakref(self) -> Any:
        """`jit` must tell us from the parent, or it would pass us by. Flax and Haiku must not."""
        is_framework = sys._getframe(1).f_code is get_opaque_trace_state.__code__
        if not is_framework:
            return self._own_weakref
        with set_current_trace(self.parent_trace):
            return get_opaque_trace_state()._trace_ref

    @_weakref.setter
    def _weakref(self, reference: Any) -> None:
        self._own_weakref = reference

    def __getattr__(self, name: str) -> Any:
        return getattr(self.parent_trace, name)

    def stage_value(self, value: Any) -> Any:
        return self.parent_trace.stage_value(value)

    def process_primitive(self, primitive: Any, operands: Any, parameters: Any, /) -> Any:
        return self.parent_trace.process_primitive(primitive, operands, parameters)

    def process_call(self, *args: Any) -> Any:
        return self.parent_trace.process_call(*args)

    def process_custom_jvp_call(self, *args: Any, **parameters: Any) -> Any:
        return self.parent_trace.process_custom_jvp_call(*args, **parameters)

    def process_custom_vjp_call(self, *args: Any, **parameters: Any) -> Any:
        return self.parent_trace.process_custom_vjp_call(*args, **parameters)


def is_top_level() -> bool:
    return next(_trace_names()) == "EvalTrace"


def is_staging() -> bool:
    """Whether operations go into a jaxpr, as under `jit`, instead of running at once."""
    return "DynamicJaxprTrace" in _trace_names()


def is_differentiating() -> bool:
    """Whether a derivative is being taken, inside the nearest `jit` or loop."""
    known = "DynamicJaxprTrace", "JVPTrace", "LinearizeTrace", "Pinning"
    return next((name for name in _trace_names() if name in known), None) in known[1:]


def is_in_forward_mode() -> bool:
    """Whether the nearest derivative that is running is a `jvp`. It is only a hint."""
    nearest = next((name for name in _trace_names() if name in ("JVPTrace", "LinearizeTrace")), "")
    return nearest == "JVPTrace" and not is_linearizing()


def is_linearizing() -> bool:
    """Whether the tangents of a `jvp` are being set aside, as they are for reverse mode."""
    return "JaxprTrace" in _trace_names()


def enclosing_copies() -> int:
    """The product of the sizes of the `vmap`s that are running, also outside a `jit` or a loop.

    It is only a hint, since JAX may use the same trace elsewhere.
    """
    mapping = (trace for trace in _traces() if type(trace).__name__ == "BatchTrace")
    sizes = (trace.axis_data.size for trace in mapping)
    return math.prod(size for size in sizes if isinstance(size, int) and size)


def maker_of(array: Any) -> Any:
    """The equation that made an array, if that is being staged. It is only a hint."""
    while hasattr(array, "primal"):
        array = array.primal
    equation = getattr(array, "parent", None)
    return (
        equation if all(hasattr(equation, n) for n in ("primitive", "params", "invars")) else None
    )


def _trace_names() -> Iterator[str]:
    return (type(trace).__name__ for trace in _traces())


def _traces() -> Iterator[Any]:
    """Yields the running traces, innermost first."""
    trace = find_top_trace(())
    while trace is not None:
        yield trace
        trace = getattr(trace, "parent_trace", None)
