"""Finds the broadcasts before a loop and the sums after it, which could run a step at a time."""

import collections
import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Literal, jaxpr_as_fun

from jax_cudnn._errors import UnsupportedError
from jax_cudnn._jax import editing, jaxprs
from jax_cudnn._jax.sources import is_from_jax
from jax_cudnn._notes import notes_on
from jax_cudnn._recurrence.codegen.primitives import IDENTITIES
from jax_cudnn._scan.associative.calls import is_operator
from jax_cudnn._scan.ir.signature import Kind, Signature, signature_of
from jax_cudnn._scan.restating.core import Core, Timed
from jax_cudnn._tiled import operations

# A policy or a mesh must go on seeing these as they were written.
_MARKS = IDENTITIES - {"copy", "pvary"}


class Moved(NamedTuple):
    equation: JaxprEqn
    operands: Sequence[Timed]
    result: Timed

    def on_one_step(self, *operands: jax.Array) -> jax.Array:
        equation, (variable, axis) = self.equation, self.result
        shape = tuple(1 if n == axis else size for n, size in enumerate(variable.aval.shape))
        resized = {name: shape for name in ("shape", "new_sizes") if name in equation.params}
        with jaxprs.as_written([equation]):
            thin = equation.replace(params=equation.params | resized)
            return jaxprs.evaluate(thin, *operands)[0]


class Surroundings(NamedTuple):
    """Each list of moved equations is in an order in which it can run."""

    externals: list[Timed]  # all that they and the loop read of the rest
    before: list[Moved]
    after: list[Moved]
    lasts: list[Moved]  # slices that take the last step of what the loop or those give
    outputs: list[Timed]  # all that the rest reads of them, with an axis of time


def inlined(equations: Sequence[JaxprEqn], steps: set[Any]) -> list[JaxprEqn]:
    """Inlines operators, and JAX's functions such as `where`, on arrays of such a length."""
    found = []
    for equation in equations:
        called = equation.primitive.name == "jit" and jaxprs.called_program(equation)
        sizes = {n for aval in jaxprs.all_types(equation) for n in getattr(aval, "shape", ())}
        is_part = called and (is_from_jax(jaxprs.file_of(called)) or is_operator(equation))
        if is_part and not steps.isdisjoint(sizes):
            with contextlib.suppress(UnsupportedError):
                if not jaxprs.must_keep_its_place(equation) and not _has_loop(equation):
                    atoms = equation.invars, equation.outvars
                    parts = editing.equations_like(equation, jaxpr_as_fun(called), *atoms)
                    found += inlined(parts, steps)
                    continue
        found.append(equation)
    return found


def _has_loop(equation: JaxprEqn) -> bool:
    return any(e.primitive.name in ("scan", "while") for e in jaxprs.inner_equations(equation))


def surroundings(
    equations: Sequence[JaxprEqn], results: Sequence[Any], core: Core, takes_small: bool
) -> Surroundings:
    """With `takes_small`, it also takes cheap work on arrays that are smaller than the states."""
    search = _Search(equations, results, core, takes_small)
    for timed in core.inputs:
        search.read(timed)
    search.follow_outputs()
    later = (moved.equation for moved in (*search.after, *search.lasts))
    inside = set(map(id, (*core.equations, *later)))
    read = {id(v) for e in equations if id(e) not in inside for v in e.invars} | {*map(id, results)}
    made = *core.outputs, *(moved.result for moved in search.after)
    outputs = [timed for timed in made if id(timed.atom) in read]
    externals = list(search.externals.values())
    return Surroundings(externals, search.before, search.after, search.lasts, outputs)


class _Search:
    def __init__(
        self, equations: Sequence[JaxprEqn], results: Sequence[Any], core: Core, takes_small: bool
    ) -> None:
        self._equations, self._core, self._takes_small = equations, core, takes_small
        self._makers = {id(v): equation for equation in equations for v in equation.outvars}
        self._own = set(map(id, core.equations))
        others = (e.invars for e in equations if id(e) not in self._own)
        lists = *others, results, [timed.atom for timed in core.inputs]
        self._readers = collections.Counter(n for atoms in lists for n in set(map(id, atoms)))
        self._seen: set[Any] = set()
        self._is_built = functools.cache(self._is_built_of_smaller)
        self.externals: dict[Any, Timed] = {}
        self.before: list[Moved] = []
        self.after: list[Moved] = []
        self.lasts: list[Moved] = []

    def read(self, timed: Timed) -> None:
        if timed.key in self._seen or isinstance(timed.atom, Literal):
            return
        self._seen.add(timed.key)
        equation = self._makers.get(id(timed.atom))
        signature = equation and timed.axis is not None and _movable(equation)
        if equation and signature and not signature.summed and self._is_worth_making(equation):
            operands = _along(equation, signature, timed.axis)
            for operand in operands:
                self.read(operand)
            self.before.append(Moved(equation, operands, timed))
        else:
            self.externals[timed.key] = timed

    def follow_outputs(self) -> None:
        axes = {id(timed.atom): timed.axis for timed in self._core.outputs}
        later = set(map(id, self._core.final))  # what is known only after the loop
        for equation in self._equations:
            ids = list(map(id, equation.invars))
            if id(equation) in self._own or not any(n in axes or n in later for n in ids):
                continue
            if later.isdisjoint(ids) and (moved := self._as_reader(equation, axes)):
                for operand in moved.operands:
                    if id(operand.atom) not in axes:
                        self.read(operand)
                self.after.append(moved)
                axes[id(moved.result.atom)] = moved.result.axis
                continue
            later.update(map(id, equation.outvars))
            if ids[0] in axes and self._takes_last_state(equation, axis := axes[ids[0]]):
                whole, last = equation.invars[0], equation.outvars[0]
                self.lasts.append(Moved(equation, [Timed(whole, axis)], Timed(last, axis)))

    def _takes_last_state(self, equation: JaxprEqn, time: int) -> bool:
        if equation.primitive.name != "slice" or not self._is_large(equation.invars[0]):
            return False
        whole, part = (list(aval.shape) for aval in jaxprs.all_types(equation))
        last = 0 if self._core.reverse else self._core.steps - 1
        whole[time] = 1
        return part == whole and equation.params["start_indices"][time] == last

    def _as_reader(self, equation: JaxprEqn, axes: dict[int, Any]) -> Moved | None:
        if not (signature := _movable(equation)):
            return None
        pairs = zip(equation.invars, signature.operands, strict=True)
        own = [(atom, indices) for atom, indices in pairs if id(atom) in axes]
        times = {indices[axes[id(atom)]] for atom, indices in own}
        has_new_axis = set(signature.indices).difference(*(indices for _, indices in own))
        is_large = any(self._is_large(atom) for atom, _ in own)
        if not is_large and jaxprs.result_types(equation)[0].size == self._core.all_states:
            has_new_axis, is_large = set(signature.summed), True
        if has_new_axis or len(times) > 1 or not times <= set(signature.result):
            return None
        if not is_large and (signature.summed or not self._is_cheap(equation, signature)):
            return None
        (time,) = times
        return Moved(equation, _along(equation, signature, time), Timed(equation.outvars[0], time))

    def _is_worth_making(self, equation: JaxprEqn) -> bool:
        """Whether it saves bytes. What others read too is made twice, unless that costs nothing."""
        result, signature = equation.outvars[0], signature_of(equation)
        is_large = self._is_large(result)
        if _only_moves(equation, signature) or (is_large and self._is_built(id(result))):
            return True
        return self._readers[id(result)] == 1 and (is_large or self._is_cheap(equation, signature))

    def _is_cheap(self, equation: JaxprEqn, signature: Signature) -> bool:
        is_simple = signature.kind == Kind.SUM or jaxprs.name_of(equation) in operations.CHEAP
        return _only_moves(equation, signature) or (self._takes_small and is_simple)

    def _is_built_of_smaller(self, variable: int) -> bool:
        equation = self._makers.get(variable)
        if not equation or not (signature := _movable(equation)) or signature.summed:
            return False
        return all(self._is_built(id(v)) for v in equation.invars if self._is_large(v))

    def _is_large(self, atom: Any) -> bool:
        return atom.aval.size >= self._core.all_states


def _movable(equation: JaxprEqn) -> Signature | None:
    is_fixed = jaxprs.has_own_rule(equation) or jaxprs.has_device_of_its_own(equation)
    if not is_fixed and jaxprs.name_of(equation) not in _MARKS and not notes_on(equation):
        with contextlib.suppress(UnsupportedError):
            return signature_of(equation)
    return None


def _only_moves(equation: JaxprEqn, signature: Signature) -> bool:
    if equation.primitive.name == "convert_element_type":
        return jaxprs.operand_types(equation)[0].dtype.kind not in "iub"
    return signature.kind == Kind.MOVE


def _along(equation: JaxprEqn, signature: Signature, time: int | None) -> list[Timed]:
    pairs = zip(equation.invars, signature.operands, strict=True)
    return [Timed(atom, own.index(time) if time in own else None) for atom, own in pairs]
