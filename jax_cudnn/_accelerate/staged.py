"""Accelerates a call under `jit`: traces it, rewrites the jaxpr, and evaluates that."""

import contextlib
import functools
from typing import Any

import jax
from jax.extend.core import find_top_trace, jaxpr_as_fun

from jax_cudnn._accelerate import custom_rules, frameworks
from jax_cudnn._accelerate.calls import Call
from jax_cudnn._accelerate.pinning import pinning_rules
from jax_cudnn._accelerate.tracing import as_array
from jax_cudnn._errors import UnsupportedError
from jax_cudnn._jax.forwarding import is_differentiating
from jax_cudnn._scan.associative.api import left_to_accelerate


def run(call: Call) -> None:
    """Runs a call as a jaxpr, whose results are all the arrays that it returns or stores."""
    traced = _Traced(call)
    program, fault = traced.program, None
    with call.or_going_on():
        if not (fault := custom_rules.find_dangling(program.jaxpr, traced.is_own)):
            program = call.rewrite(program)
    if fault:
        raise fault
    call.is_repeatable = not program.effects
    values = dict(zip(map(id, traced.tracers), map(as_array, jaxpr_as_fun(program)()), strict=True))
    traced.state.replace(values)
    for tracer in traced.tracers:
        if (mask := frameworks.mask_of(tracer)) is not None:
            frameworks.set_mask(values[id(tracer)], values.get(id(mask), mask))
    if any(map(traced.is_own, call.state().objects)):
        raise UnsupportedError(
            "jax_cudnn.accelerate can't hand back an array that its function stores in an object "
            "that can't be written, such as a generator. Put it around a function that returns "
            "the array, and store that outside."
        )


class _Traced:
    """A call's jaxpr, the tracers that are its results, and the state that holds them."""

    def __init__(self, call: Call) -> None:
        is_pinning, checks_leaks = is_differentiating(), jax.check_tracer_leaks.value

        @functools.wraps(call.f, assigned=(), updated=())  # JAX's errors then name the function.
        def function() -> list[Any]:
            self._trace = find_top_trace(())
            pinning = pinning_rules(call) if is_pinning else contextlib.nullcontext()
            with jax.check_tracer_leaks(checks_leaks), pinning, left_to_accelerate():
                self.state = call.run()
            held = self.state.instances(jax.core.Tracer)
            self.tracers = list(filter(self.is_own, (*held, *map(frameworks.mask_of, held))))
            return self.tracers

        # The tracers in the state have not leaked, since `run` is about to replace them.
        with jax.check_tracer_leaks(False):
            self.program = jax.make_jaxpr(function)()

    def is_own(self, value: Any) -> bool:
        return issubclass(type(value), jax.core.Tracer) and value._trace is self._trace
