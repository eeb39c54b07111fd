"""Has each custom derivative's rule read what it would read in plain JAX.

Under `grad`, JAX runs a forward rule at its function's call, and a backward rule after the last
call. A jaxpr puts off the first, and a fused loop reads the second early. That matters where the
user's function meanwhile changes a variable or a setting that the rule reads.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import JaxprEqn, jaxpr_as_fun, jaxprs_in_params, set_current_trace
from jax.extend.linear_util import StoreException

from jax_cudnn._accelerate import custom_rules, signatures
from jax_cudnn._accelerate.calls import Call
from jax_cudnn._jax import jaxprs
from jax_cudnn._jax.forwarding import Forwarding

_signature = functools.partial(signatures.of_operation, rule_depth=1)


class Rules:
    """The custom derivative rules that one call has reached."""

    def __init__(self, call: Call) -> None:
        self._call, self._seen = call, set[Any]()
        self._watched: list[tuple[JaxprEqn, Any]] = []  # with their signatures at their calls

    def pin(self, jaxpr: Any) -> None:
        """Has JAX trace its forward rules now. Those whose traces JAX won't keep are watched."""
        with self._call.or_going_on():
            for equation in custom_rules.with_rules(jaxpr, self._seen):
                if _is_traced_once(equation):
                    with contextlib.suppress(Exception):  # It is raised again if JAX needs it.
                        custom_rules.forward_rule(equation)
                else:
                    self._watched.append((equation, _signature(equation)))

    def watch(self, jaxpr: Any) -> None:
        """Notes those of its rules that JAX may run again in the backward pass."""
        for equation in custom_rules.with_rules(jaxpr, self._seen):
            if jaxprs.is_reverse_only(equation) or not _is_traced_once(equation):
                self._watched.append((equation, _signature(equation)))

    def check(self) -> None:
        """Raises a `RuleError` if a watched rule has changed."""
        changed = None
        with self._call.or_going_on():
            changed = next((watched[0] for watched in self._watched if _differs(*watched)), None)
        if changed:
            raise custom_rules.RuleError(changed, "reads a value that changes after its call")


def _is_traced_once(equation: JaxprEqn) -> bool:
    """JAX traces a rule with symbolic zeros for each set of tangents, and a hijax one always."""
    return not equation.params.get("symbolic_zeros", True)


def _differs(equation: JaxprEqn, then: Any) -> bool:
    """A signature that we can't see through differs even from itself, and tells nothing."""
    now = _signature(equation)
    return now != then and now == _signature(equation)


@contextlib.contextmanager
def pinning_rules(call: Call) -> Iterator[None]:
    reached = Rules(call)
    trace = Pinning(reached)
    try:
        with set_current_trace(trace):
            yield
    finally:
        del trace.rules  # A jaxpr that JAX caches may keep the trace alive.
    reached.check()


class Pinning(Forwarding):
    def __init__(self, reached: Rules) -> None:
        super().__init__()
        self.rules, self._settings = reached, _settings()

    def process_primitive(self, primitive: Any, operands: Any, parameters: Any, /) -> Any:
        with set_current_trace(self.parent_trace):
            if signatures.is_opaque(primitive, list(map(jax.typeof, operands)), parameters):
                self.rules.pin(_traced(primitive, operands, parameters).jaxpr)
            for jaxpr in jaxprs_in_params(parameters):
                self.rules.pin(jaxpr)
        return super().process_primitive(primitive, operands, parameters)

    def process_custom_jvp_call(self, primitive: Any, *args: Any, **parameters: Any) -> Any:
        function, rule, *_, operands = args
        parameters |= {"subfuns": args[:-1]}
        with set_current_trace(self.parent_trace):
            if self._settings == _settings() and custom_rules.are_jax_s_own(rule):
                return primitive.bind(*operands, **parameters)
            program = _traced(primitive, operands, parameters)
            self.rules.pin(program.jaxpr)
            # Only one of a function and its rule may have stored the structure of its results.
            with contextlib.suppress(StoreException):
                if [store.val for store in rule.stores if store is not None]:
                    for store in filter(None, function.stores):
                        store.reset()
            return jaxpr_as_fun(program)()

    process_custom_vjp_call = process_custom_jvp_call


def _settings() -> Any:
    """The settings that JAX's own rules read."""
    return jax.enable_x64.value, jax.default_matmul_precision.value


def _traced(primitive: Any, operands: Any, parameters: Any) -> Any:
    return jax.make_jaxpr(lambda: primitive.bind(*operands, **parameters))()
