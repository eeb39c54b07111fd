"""Runs both sides of a `cond` and selects, as `vmap` does, but keeps each matrix constant.

A branch gets its operands through a gate, which passes their values, and their gradients only if
the branch is taken. A gate on a matrix moves to the two sides of each product with it.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jax_cudnn._errors import UnsupportedError
from jax_cudnn._generic import labels
from jax_cudnn._jax import jaxprs
from jax_cudnn._recurrence.codegen.primitives import with_slope_of
from jax_cudnn._scan.hoisting import is_total, with_all_digits
from jax_cudnn._scan.ir.body import Source

Calls = tuple[JaxprEqn, ...]  # those that lead to an equation, and then itself
_MOVES = {"convert_element_type", "squeeze", "split", *labels.MOVES} - {"pad"}


def unbranch(source: Source) -> Source:
    """A rescheduled loop keeps its branches, since one that isn't taken may be costly."""
    program, takes_conds = source.program, not source.rescheduled_for
    names = set(map(jaxprs.name_of, jaxprs.all_equations(program.jaxpr)))
    if "cond" not in names and not {"select_n", "stop_gradient"} <= names:
        return source

    def step(*operands: jax.Array) -> list[Any]:
        return _Gates(operands[source.constant_count :], takes_conds, policies).run(
            program, operands
        )

    policies = set(source.policies)
    flat = jax.make_jaxpr(step)(*program.in_avals)
    return source._replace(program=flat, policies=frozenset(policies))


class _Gate(NamedTuple):
    constant: Any
    flag: Any
    axes: tuple[int, ...]  # of the constant, for each of the flag's
    is_repeated: tuple[bool, ...]  # whether the constant is the same along each


class _Gates:
    """Each table is by an array's id, and `_arrays` keeps those from being used again."""

    def __init__(self, moving: Sequence[Any], takes_conds: bool, policies: set[Any]) -> None:
        self._arrays, self._moving = list(moving), set(map(id, moving))
        self._takes_conds, self._policies = takes_conds, policies
        self._gates: dict[int, _Gate] = {}
        self._stopped: dict[int, Any] = {}
        self._broadcasts: dict[int, tuple[Any, tuple[int, ...]]] = {}

    def run(self, program: Any, operands: Sequence[Any], calls: Calls = ()) -> list[Any]:
        def constant(value: Any, aval: Any) -> Any:
            return jnp.asarray(value, aval.dtype) if aval.shape else value

        return jaxprs.interpret(program, operands, functools.partial(self._apply, calls), constant)

    def _apply(self, outer: Calls, equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        name, called, calls = (
            jaxprs.name_of(equation),
            jaxprs.called_program(equation),
            (*outer, equation),
        )
        if called and not jaxprs.has_own_rule(equation):
            self._policies.update([jaxprs.policy_of(equation)] if name == "remat2" else [])
            return self.run(called, operands, calls)
        if name == "cond" and (branch := jaxprs.branch_for_gpus(equation)):
            return self.run(branch, operands[1:], calls)
        if name == "cond" and self._takes_conds and _may_run_untaken(equation):
            results = self._all_branches(calls, *operands)
        else:
            with jaxprs.as_written(calls):
                product = self._gated_product(equation, operands) if name == "dot_general" else None
                results = product or jaxprs.evaluate(equation, *operands)
                self._follow(equation, operands, results)
        self._note(results, operands)
        return results

    def _note(self, results: Sequence[Any], operands: Sequence[Any]) -> None:
        self._arrays += (*results, *operands)
        if not self._moving.isdisjoint(map(id, operands)):
            self._moving.update(map(id, results))

    def _all_branches(self, calls: Calls, index: Any, *operands: Any) -> list[Any]:
        def gated(flag: Any, array: Any) -> Any:
            if not isinstance(array, jax.core.Tracer) or not jaxprs.is_float(jax.typeof(array)):
                return array
            found = lax.select(flag, array, lax.stop_gradient(array))
            if (outer := self._gates.get(id(array))) and not outer.axes:
                self._gates[id(found)] = outer._replace(flag=outer.flag & flag)
            elif id(array) not in self._moving:
                self._gates[id(found)] = _Gate(array, flag, (), ())
            self._note([found], [index, array])
            return found

        rows = []
        for n, branch in enumerate(calls[-1].params["branches"]):
            given = map(functools.partial(gated, jnp.equal(index, n)), operands)
            rows.append(self.run(branch, list(given), calls))
        return [lax.select_n(index, *cases) for cases in zip(*rows, strict=True)]

    def _follow(self, equation: JaxprEqn, operands: list[Any], results: Sequence[Any]) -> None:
        name, gates = jaxprs.name_of(equation), [self._gates.get(id(a)) for a in operands]
        if name == "stop_gradient":
            self._stopped[id(results[0])] = operands[0]
        elif name == "select_n" and len(operands) == 3:
            flag, shut, array = operands
            is_gate = self._stopped.get(id(shut)) is array and jnp.result_type(flag) == jnp.bool_
            if is_gate and id(array) not in self._moving:
                (flag, axes), (_, own) = self._unbroadcast(flag), self._unbroadcast(array)
                self._gates[id(results[0])] = _Gate(
                    array, flag, axes, tuple(n not in own for n in axes)
                )
        elif name in _MOVES and (first := gates[0]) and jaxprs.is_float(equation.outvars[0].aval):
            alike = [g for g in gates if g and g.flag is first.flag and g[2:] == first[2:]]
            if len(alike) == len(gates) and (kept := _moved(equation, first.axes)) is not None:
                moved = jaxprs.evaluate(equation, *(gate.constant for gate in alike))
                for result, constant in zip(results, moved, strict=True):
                    self._gates[id(result)] = first._replace(constant=constant, axes=kept)
        elif name == "broadcast_in_dim":
            (array, own), places = (
                self._unbroadcast(operands[0]),
                equation.params["broadcast_dimensions"],
            )
            axes = tuple(int(places[n]) for n in own)
            if jnp.shape(array) == tuple(results[0].shape[n] for n in axes):
                self._broadcasts[id(results[0])] = array, axes

    def _unbroadcast(self, array: Any) -> tuple[Any, tuple[int, ...]]:
        return self._broadcasts.get(id(array), (array, tuple(range(jnp.ndim(array)))))

    def _gated_product(self, equation: JaxprEqn, operands: list[Any]) -> list[Any] | None:
        sides = [n for n, array in enumerate(operands) if id(array) in self._gates]
        if len(sides) != 1 or jaxprs.unknown_parameter(equation):
            return None
        side, rank = sides[0], jaxprs.result_type(equation).ndim
        gate, found = self._gates[id(operands[side])], labels.einsum_labels(equation)
        own, others, vector = found[side], found[1 - side], operands[1 - side]
        heads = [own[axis] for axis in gate.axes]
        if not all(label < rank and label in others for label in heads):
            return None
        places = [others.index(label) for label in heads]
        if heads != sorted(heads) or places != sorted(places):
            return None
        dropped = [axis for axis, flag in zip(gate.axes, gate.is_repeated, strict=True) if flag]
        matrix = gate.constant[tuple(0 if n in dropped else slice(None) for n in range(len(own)))]
        kept = [label for n, label in enumerate(own) if n not in dropped]

        def product(vector: Any, matrix: Any) -> jax.Array:
            if not dropped:
                return jaxprs.evaluate(equation, *(vector, matrix)[:: 1 if side else -1])[0]
            # A matrix for each sequence had all of float32's digits.
            parameters = with_all_digits(equation, None, 1).params
            settings = {name: parameters[name] for name in ("precision", "preferred_element_type")}
            return jnp.einsum(vector, others, matrix, kept, range(rank), **settings)

        def if_taken(array: jax.Array, axes: Sequence[int]) -> jax.Array:
            flags = lax.broadcast_in_dim(gate.flag, array.shape, axes)
            return lax.select(flags, array, lax.full_like(array, 0))

        value = product(vector, lax.stop_gradient(matrix))
        of_matrix = if_taken(product(if_taken(lax.stop_gradient(vector), places), matrix), heads)
        return [with_slope_of(value, value + of_matrix)]


def _may_run_untaken(equation: JaxprEqn) -> bool:
    is_plain = not equation.params.get("branches_platforms")
    return is_plain and all(map(is_total, jaxprs.inner_equations(equation)))


def _moved(equation: JaxprEqn, axes: tuple[int, ...]) -> tuple[int, ...] | None:
    """Where these axes of a move's operands are in its results."""
    with contextlib.suppress(UnsupportedError):
        first, *_, last = labels.labels_of(equation) if axes else ((), ())
        if all(first[axis] is not None and first[axis] in last for axis in axes):
            return tuple(last.index(first[axis]) for axis in axes)
    return None
