"""One unit's step, and what a derivative needs of it."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal, jaxpr_as_fun

from jax_cudnn._jax import jaxprs
from jax_cudnn._recurrence.codegen.primitives import FLAT
from jax_cudnn._transforms.derivatives import hold_others, only

Flags = tuple[bool, ...]


def trace_unit(function: Callable[..., Any], *types: Any) -> Any:
    """Traces a function of one unit's values, whatever the caller's context."""
    no_mesh = jax.sharding.AbstractMesh((), ())
    with jax.enable_x64(False), jax.sharding.use_abstract_mesh(no_mesh):
        plain = jax.tree.map(lambda aval: jax.ShapeDtypeStruct(aval.shape, aval.dtype), types)
        return jax.make_jaxpr(function)(*plain)


class Flow(NamedTuple):
    """Where a gradient goes. What has none here has a symbolic zero, which meets no slope."""

    operands: Flags
    outputs: Flags


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Step:
    """A closed jaxpr from constants, states and inputs, to the new states and the outputs.

    Each value is a number or a row. All rows are equally long, and only a sum joins their elements.
    """

    program: Any
    constant_count: int
    state_count: int

    def split(self, operands: Sequence[Any]) -> tuple[list[Any], ...]:
        return jaxprs.split_operands(operands, self.constant_count, self.state_count)

    @property
    def output_types(self) -> list[Any]:
        return self.program.out_avals[self.state_count :]

    @functools.cached_property
    def row_size(self) -> int:
        made = (v.aval for equation in self.program.eqns for v in equation.outvars)
        return max(aval.size for aval in (*self.program.in_avals, *made))

    def with_outputs(self, is_read: Flags) -> "Step":
        return self if all(is_read) else self._part((True,) * self.state_count, is_read)[0]

    def for_results(self, is_read: Flags) -> "tuple[Step, Flags]":
        """Keeps the states that the outputs and these final ones need, and says which those are."""
        return self._part(is_read, (True,) * len(self.output_types))

    def _part(self, states: Flags, outputs: Flags) -> "tuple[Step, Flags]":
        jaxpr = self.program.jaxpr
        edges = [(v, e.outvars[0]) for e in jaxpr.eqns for v in e.invars] + self._across_steps
        seeds = only((*states, *outputs), (*self.split(jaxpr.invars)[1], *self._outputs))
        needed = _closure(seeds, [(to, source) for source, to in reversed(edges)])
        constants, old, inputs = self.split(jaxpr.invars)
        stays = tuple(id(v) in needed for v in old)
        smaller = jaxpr.replace(
            invars=[*constants, *only(stays, old), *inputs],
            outvars=(results := only((*stays, *outputs), jaxpr.outvars)),
            eqns=jaxprs.live_equations(jaxpr.eqns, results),
        )
        return Step(self.program.replace(jaxpr=smaller), self.constant_count, sum(stays)), stays

    def with_tangents(self, moves: Flags) -> Flow:
        """The operands and outputs that have tangents at some step, if these operands start so."""
        moving = _closure(only(moves, self.program.jaxpr.invars), self._slopes)
        return self._flow(moving)

    def with_gradients(self, moving: Flow, is_used: Flags) -> Flow:
        """What moves and gets a gradient, if these final states and outputs do."""
        seeds = only(is_used, (*self.split(self.program.jaxpr.invars)[1], *self._outputs))
        reached = self._flow(_closure(seeds, [(b, a) for a, b in reversed(self._slopes)]))
        operands = tuple(map(all, zip(moving.operands, reached.operands, strict=True)))
        return Flow(operands, is_used[self.state_count :])

    def pullback(self, flow: Flow) -> Any:
        """From the operands and the results' gradients, to the new states and the gradients."""
        has_gradient = (*self.split(flow.operands)[1], *flow.outputs)

        def pull_back(operands: Sequence[jax.Array], given: Sequence[jax.Array]) -> Any:
            def results(*moving: jax.Array) -> Any:
                found = hold_others(jaxpr_as_fun(self.program), flow.operands, operands)(*moving)
                return only(has_gradient, found), found[: self.state_count]

            _, vjp, states = jax.vjp(results, *only(flow.operands, operands), has_aux=True)
            return states, vjp(list(given))

        given = only(has_gradient, self.program.out_avals)
        return trace_unit(pull_back, list(self.program.in_avals), given)

    def _flow(self, values: set[int]) -> Flow:
        lists = self.program.jaxpr.invars, self._outputs
        return Flow(*(tuple(id(v) in values for v in variables) for variables in lists))

    @property
    def _outputs(self) -> list[Any]:
        return self.program.jaxpr.outvars[self.state_count :]

    @property
    def _across_steps(self) -> list[tuple[Any, Any]]:
        jaxpr = self.program.jaxpr
        return list(zip(jaxpr.outvars, self.split(jaxpr.invars)[1], strict=False))

    @functools.cached_property
    def _slopes(self) -> list[tuple[Any, Any]]:
        sloped = (e for e in self.program.eqns if jaxprs.name_of(e) not in FLAT)
        edges = [(v, e.outvars[0]) for e in sloped for v in e.invars] + self._across_steps
        return [edge for edge in edges if all(jaxprs.is_float(v.aval) for v in edge)]

    @functools.cached_property
    def _key(self) -> Any:
        """Steps that are traced alike are equal, so that `jit` finds its earlier programs."""
        jaxpr = self.program.jaxpr
        atoms = itertools.chain(jaxpr.outvars, *(e.invars for e in jaxprs.all_equations(jaxpr)))
        numbers = (*(v.val for v in atoms if isinstance(v, Literal)), *self.program.consts)
        bits = tuple(np.asarray(number).tobytes() for number in numbers)
        return str(self.program), bits, self.constant_count, self.state_count

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Step) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def _closure(seeds: Iterable[Any], edges: Sequence[tuple[Any, Any]]) -> set[int]:
    found, count = set(map(id, seeds)), -1
    while count != len(found):
        count = len(found)
        for source, to in edges:
            if id(source) in found:
                found.add(id(to))
    return found
