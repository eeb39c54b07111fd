"""Runs all branches of a `cond` and selects, as `vmap` does, but keeps each matrix constant.

A branch gets its operands through a gate, which lets no gradient back unless the branch is taken. A
gate on a matrix moves to the two sides of each product with it, where it gives zeros.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from jax_cudnn._errors import UnsupportedError
from jax_cudnn._generic import labels
from jax_cudnn._generic.batch_axes import passed_axes
from jax_cudnn._jax import jaxprs
from jax_cudnn._scan.hoisting import is_total, with_all_digits
from jax_cudnn._scan.ir.body import Source

Axes = tuple[int, ...]
Calls = tuple[JaxprEqn, ...]  # those that lead to an equation, and then itself
_PRODUCTS = {"dot_general", "conv_general_dilated"}
_MOVES = {"convert_element_type", "squeeze", "split", *labels.MOVES} - {"pad"}


def unbranch(source: Source) -> Source:
    program, policies = source.program, set(source.policies)
    names = set(map(jaxprs.name_of, jaxprs.all_equations(program.jaxpr)))

    def step(takes_mapped: bool, *operands: jax.Array) -> list[Any]:
        moving = operands[source.constant_count :]
        gates = _Gates(moving, policies, not source.keeps_branches, takes_mapped)
        return gates.proved(gates.run(program, operands))

    may_be_mapped = {"select_n", "stop_gradient", "dot_general"} <= names
    for takes_mapped in [True] * may_be_mapped + [False] * ("cond" in names):
        with contextlib.suppress(UnsupportedError):
            flat = jax.make_jaxpr(functools.partial(step, takes_mapped))(*program.in_avals)
            return source._replace(program=flat, policies=frozenset(policies))
    return source


class _Gate(NamedTuple):
    constant: Any
    flags: tuple[Any, ...]  # It is open where all are true.
    axes: Axes = ()  # of the constant, for each of the flags'
    is_repeated: tuple[bool, ...] = ()  # whether the constant is the same along each
    is_ours: bool = True  # If not, it is yet to be proved that a shut gate's values are dropped.

    @property
    def key(self) -> Any:
        return list(map(id, self.flags)), self[2:]

    def if_open(self, array: Any, axes: Sequence[int] = ()) -> jax.Array:
        return _if_taken(functools.reduce(jnp.logical_and, self.flags), array, axes)


class _Gates:
    """Each table is by an array's id, and `_arrays` keeps those from being used again."""

    def __init__(
        self, moving: Sequence[Any], policies: set[Any], takes_conds: bool, takes_mapped: bool
    ) -> None:
        self._arrays, self._moving, self._policies = list(moving), set(map(id, moving)), policies
        self._takes_conds, self._takes_mapped = takes_conds, takes_mapped
        self._gates: dict[int, _Gate] = {}
        self._stopped: dict[int, Any] = {}
        self._broadcasts: dict[int, tuple[Any, Axes]] = {}
        self._tests: dict[int, tuple[int, int]] = {}  # An index's id, and the number that it is.
        # What is no longer the program's own value where a flag, along these axes, is false.
        self._changed: dict[int, set[tuple[int, Axes]]] = {}
        # The flags of the gates that all of a value's gradient must pass. None if it has none.
        self._behind: dict[int, set[int] | None] = {}

    def run(self, program: Any, operands: Sequence[Any], calls: Calls = ()) -> list[Any]:
        def constant(value: Any, aval: Any) -> Any:
            return jnp.asarray(value, aval.dtype) if aval.shape else value

        return jaxprs.interpret(program, operands, functools.partial(self._apply, calls), constant)

    def proved(self, results: list[Any]) -> list[Any]:
        if any(self._changed.get(id(result)) for result in results):
            raise UnsupportedError("a shut gate's values are used")
        return results

    def _apply(self, outer: Calls, equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        name, called = jaxprs.name_of(equation), jaxprs.called_program(equation)
        calls = *outer, equation
        if called and not jaxprs.has_own_rule(equation):
            self._policies.update([jaxprs.policy_of(equation)] if name == "remat2" else [])
            return self.run(called, operands, calls)
        if name == "cond" and (branch := jaxprs.branch_for_gpus(equation)):
            return self.run(branch, operands[1:], calls)
        if name == "cond" and self._takes_conds and _may_run_untaken(equation):
            results = self._all_branches(calls, *operands)
        else:
            with jaxprs.as_written(calls):
                product = self._gated_product(equation, operands) if name in _PRODUCTS else None
                results = product or jaxprs.evaluate(equation, *operands)
                self._follow_gates(equation, operands, results)
        self._follow_gradients(equation, operands, results)
        self._follow_changes(equation, operands, results)
        self._note(results, operands)
        return results

    def _note(self, results: Sequence[Any], operands: Sequence[Any]) -> None:
        self._arrays += (*results, *operands)
        if not self._moving.isdisjoint(map(id, operands)):
            self._moving.update(map(id, results))

    def _all_branches(self, calls: Calls, index: Any, *operands: Any) -> list[Any]:
        def gated(flag: Any, array: Any) -> Any:
            if not _may_have_gradient(array):
                return array
            found = _if_taken(flag, array, ())
            if (outer := self._gates.get(id(array))) and outer.is_ours:
                self._gates[id(found)] = outer._replace(flags=(*outer.flags, flag))
            elif id(array) not in self._moving:
                self._gates[id(found)] = _Gate(array, (flag,))
            self._note([found], [index, array])
            return found

        found: list[Any] = []
        for n, branch in enumerate(calls[-1].params["branches"]):
            flag = jnp.equal(index, n)
            own = self.run(branch, [gated(flag, array) for array in operands], calls)
            found = list(map(functools.partial(lax.select, flag), own, found)) if n else own
        return found

    def _follow_gates(self, equation: JaxprEqn, operands: list[Any], results: Any) -> None:
        name, gates = jaxprs.name_of(equation), [self._gates.get(id(a)) for a in operands]
        if name == "stop_gradient":
            self._stopped[id(results[0])] = operands[0]
        elif name == "eq" and isinstance(number := equation.invars[1], Literal):
            self._tests[id(results[0])] = id(operands[0]), number.val
        elif self._takes_mapped and self._gate_flag(equation, operands) is not None:
            (flag, axes), (_, own) = map(self._unbroadcast, operands[::2])
            if (outer := gates[2]) and outer.axes == axes and not outer.is_ours:
                self._gates[id(results[0])] = outer._replace(flags=(*outer.flags, flag))
            elif id(operands[2]) not in self._moving:
                is_repeated = tuple(axis not in own for axis in axes)
                self._gates[id(results[0])] = _Gate(operands[2], (flag,), axes, is_repeated, False)
        elif name in _MOVES and (first := gates[0]) and jaxprs.is_float(equation.outvars[0].aval):
            alike = [g for g in gates if g and g.key == first.key]
            kept = passed_axes(equation, 0, first.axes)
            if len(alike) == len(gates) and kept:
                moved = jaxprs.evaluate(equation, *(gate.constant for gate in alike))
                for result, constant, axes in zip(results, moved, kept, strict=True):
                    self._gates[id(result)] = first._replace(constant=constant, axes=axes)
        elif name == "broadcast_in_dim":
            array, own = self._unbroadcast(operands[0])
            axes = tuple(int(equation.params["broadcast_dimensions"][n]) for n in own)
            if [size for size in jnp.shape(array) if size > 1] == [
                results[0].shape[n] for n in axes
            ]:
                self._broadcasts[id(results[0])] = array, axes

    def _follow_gradients(self, equation: JaxprEqn, operands: list[Any], results: Any) -> None:
        sloped = filter(_may_have_gradient, operands)
        sets = [flags for a in sloped if (flags := self._behind.get(id(a), set())) is not None]
        found = (
            set.intersection(*sets) if sets and equation.primitive.name != "stop_gradient" else None
        )
        if found is not None and (flag := self._gate_flag(equation, operands)) is not None:
            found.add(id(flag))
        for result in results:
            own = {flag for flag, _ in self._changed.get(id(result), ())}
            self._behind[id(result)] = None if found is None else found | own

    def _gate_flag(self, equation: JaxprEqn, operands: list[Any]) -> Any:
        """The flag, if the equation is a gate as `vmap` makes them."""
        if equation.primitive.name != "select_n" or len(operands) != 3:
            return None
        flag = self._unbroadcast(operands[0])[0]
        is_gate = self._stopped.get(id(operands[1])) is operands[2] and id(flag) in self._tests
        return flag if is_gate else None

    def _follow_changes(self, equation: JaxprEqn, operands: list[Any], results: Any) -> None:
        """A change ends where the index that shuts its gate selects another branch."""
        for n, operand in enumerate(operands):
            for flag, axes in self._changed.get(id(operand), ()):
                index, places = self._unbroadcast(operands[0])
                is_case = equation.primitive.name == "select_n" and places == axes
                if is_case and self._tests[flag] == (id(index), n - 1):
                    continue
                if not (kept := passed_axes(equation, n, axes)):
                    raise UnsupportedError("a shut gate's values reach other sequences")
                for result, own in zip(results, kept, strict=True):
                    # A slope at a changed value may be NaN, which only the gates stop.
                    if (behind := self._behind[id(result)]) is not None and flag not in behind:
                        raise UnsupportedError("an operand of a branch has no gate")
                    self._changed.setdefault(id(result), set()).add((flag, own))

    def _unbroadcast(self, array: Any) -> tuple[Any, Axes]:
        """The array that it repeats, and where that one's axes of more than one item are."""
        long = tuple(axis for axis, size in enumerate(jnp.shape(array)) if size > 1)
        return self._broadcasts.get(id(array), (array, long))

    def _gated_product(self, equation: JaxprEqn, operands: list[Any]) -> list[Any] | None:
        sides = [n for n, array in enumerate(operands) if id(array) in self._gates]
        if len(sides) != 1:
            return None
        side, rank = sides[0], jaxprs.result_type(equation).ndim
        if (gate := self._gates[id(operands[side])]).is_ours:
            given = (gate.if_open(operands[1 - side]), gate.constant)[:: 1 if side else -1]
            return [gate.if_open(*jaxprs.evaluate(equation, *given))]
        if equation.primitive.name != "dot_general":
            return None
        found = labels.einsum_labels(equation)
        own, others = found[side], found[1 - side]
        heads = [own[axis] for axis in gate.axes]
        places = [others.index(label) for label in heads if label < rank and label in others]
        if len(places) < len(heads) or heads != sorted(heads) or places != sorted(places):
            return None
        vector = gate.if_open(operands[1 - side], places)
        if dropped := [n for n, flag in zip(gate.axes, gate.is_repeated, strict=True) if flag]:
            cuts = (0 if n in dropped else slice(None) for n in range(len(own)))
            matrix = (
                gate.constant[tuple(cuts)],
                [n for at, n in enumerate(own) if at not in dropped],
            )
            # A matrix for each sequence had all of float32's digits.
            parameters = with_all_digits(equation, None, 1).params
            settings = {name: parameters[name] for name in ("precision", "preferred_element_type")}
            product = jnp.einsum(vector, others, *matrix, range(rank), **settings)
        else:
            (product,) = jaxprs.evaluate(equation, *(vector, gate.constant)[:: 1 if side else -1])
        result = gate.if_open(product, heads)
        self._changed[id(result)] = {(id(flag), tuple(heads)) for flag in gate.flags}
        return [result]


def _may_have_gradient(array: Any) -> bool:
    return isinstance(array, jax.core.Tracer) and jaxprs.is_float(jax.typeof(array))


def _if_taken(flag: Any, array: Any, axes: Sequence[int]) -> jax.Array:
    flags = lax.broadcast_in_dim(jnp.squeeze(flag), jnp.shape(array), axes)
    return lax.select(flags, array, lax.full_like(array, 0))


def _may_run_untaken(equation: JaxprEqn) -> bool:
    is_plain = not equation.params.get("branches_platforms")
    return is_plain and all(map(is_total, jaxprs.inner_equations(equation)))
