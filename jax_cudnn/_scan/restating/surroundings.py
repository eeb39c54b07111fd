"""Finds the broadcasts before a loop and the sums after it, which could run a step at a time."""

import collections
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Literal

from jax_cudnn._errors import UnsupportedError
from jax_cudnn._jax import jaxprs
from jax_cudnn._notes import notes_on
from jax_cudnn._recurrence.codegen.primitives import IDENTITIES
from jax_cudnn._scan.ir.signature import Kind, Signature, signature_of
from jax_cudnn._scan.restating import splices
from jax_cudnn._scan.restating.core import Core, Timed
from jax_cudnn._scan.restating.inlining import is_function_of_jax
from jax_cudnn._tiled import operations

# A policy or a mesh must go on seeing these as they were written.
_MARKS = IDENTITIES - {"copy", "pvary"}


class Moved(NamedTuple):
    equation: JaxprEqn
    operands: Sequence[Timed]
    result: Timed

    @property
    def thin(self) -> JaxprEqn:
        """Its equation, with the parameters for one step."""
        parameters = self.equation.params
        names = filter(parameters.__contains__, ("shape", "new_sizes"))
        return self.equation.replace(
            params=parameters | dict.fromkeys(names, self.result.step_shape)
        )

    def on_one_step(self, operands: Sequence[Any], is_first: Any) -> jax.Array:
        with jaxprs.as_written([self.equation]):
            if self.equation.primitive.name in splices.NAMES:
                return splices.on_one_step(self.equation, self.operands, operands, is_first)
            given = list(operands)
            for n, timed in enumerate(self.operands):
                is_constant = timed.axis is None and not isinstance(timed.atom, Literal)
                if self.result.is_short and is_constant and jaxprs.is_float(timed.atom.aval):
                    given[n] = splices.without_first(given[n], is_first)
            return jaxprs.evaluate(self.thin, *given)[0]


class Surroundings(NamedTuple):
    """Each list of moved equations is in an order in which it can run."""

    externals: list[Timed]  # all that they and the loop read of the rest
    before: list[Moved]
    after: list[Moved]
    lasts: list[Moved]  # slices that take the last step of what the loop or those give
    outputs: list[Timed]  # all that the rest reads of them, with an axis of time

    @property
    def streams(self) -> list[Timed]:
        return [timed for timed in (*self.externals, *self.outputs) if timed.axis is not None]

    @property
    def marks_first_step(self) -> bool:
        names = {moved.equation.primitive.name for moved in (*self.before, *self.after)}
        return not (names - {"rev"}).isdisjoint(splices.NAMES)


def surroundings(
    equations: Sequence[JaxprEqn],
    results: Sequence[Any],
    core: Core,
    takes_small: bool,
    takes_splices: bool = False,
) -> Surroundings:
    """With `takes_small`, it also takes cheap work on arrays that are smaller than the states."""
    search = _Search(equations, results, core, takes_small, takes_splices)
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


def built_of_smaller(
    equations: Sequence[JaxprEqn], is_large: Callable[[Any], bool], is_hopeful: bool
) -> Callable[[int], bool]:
    """Tells by a large variable's id whether pointwise work makes it of arrays that aren't.

    With `is_hopeful`, splices count as such work, and so do JAX's functions that aren't inlined.
    """
    makers = {id(v): equation for equation in equations for v in equation.outvars}

    @functools.cache
    def is_built(variable: int) -> bool:
        if not (equation := makers.get(variable)):
            return False
        signature = _movable(equation)
        may_be = equation.primitive.name in splices.NAMES or is_function_of_jax(equation)
        is_pointwise = not signature.summed if signature else is_hopeful and may_be
        return is_pointwise and all(is_built(id(v)) for v in equation.invars if is_large(v))

    return is_built


class _Search:
    def __init__(
        self,
        equations: Sequence[JaxprEqn],
        results: Sequence[Any],
        core: Core,
        takes_small: bool,
        takes_splices: bool,
    ) -> None:
        self._equations, self._core, self._is_large = equations, core, core.is_large
        self._takes_small, self._takes_splices = takes_small, takes_splices
        self._makers = {id(v): equation for equation in equations for v in equation.outvars}
        self._own = set(map(id, core.equations))
        others = (e.invars for e in equations if id(e) not in self._own)
        lists = *others, results, [timed.atom for timed in core.inputs]
        self._readers = collections.Counter(n for atoms in lists for n in set(map(id, atoms)))
        self._seen: set[Any] = set()
        self._is_built = built_of_smaller(equations, core.is_large, takes_splices)
        self.externals: dict[Any, Timed] = {}
        self.before: list[Moved] = []
        self.after: list[Moved] = []
        self.lasts: list[Moved] = []

    def read(self, timed: Timed) -> None:
        if timed.key in self._seen or isinstance(timed.atom, Literal):
            return
        self._seen.add(timed.key)
        equation = self._makers.get(id(timed.atom))
        if equation and (operands := self._as_maker(equation, timed)):
            for operand in operands:
                self.read(operand)
            self.before.append(Moved(equation, operands, timed))
        else:
            self.externals[timed.key] = timed

    def follow_outputs(self) -> None:
        made = {id(timed.atom): timed for timed in self._core.outputs}
        later = set(map(id, self._core.final))  # what is known only after the loop
        for equation in self._equations:
            ids = list(map(id, equation.invars))
            if id(equation) in self._own or not any(n in made or n in later for n in ids):
                continue
            if later.isdisjoint(ids) and (moved := self._as_reader(equation, made)):
                for operand in moved.operands:
                    if id(operand.atom) not in made:
                        self.read(operand)
                self.after.append(moved)
                made[id(moved.result.atom)] = moved.result
                continue
            later.update(map(id, equation.outvars))
            if (whole := made.get(ids[0])) and self._takes_last_state(equation, whole):
                self.lasts.append(Moved(equation, [whole], Timed(equation.outvars[0], whole.axis)))

    def _takes_last_state(self, equation: JaxprEqn, whole: Timed) -> bool:
        last = 0 if self._core.first_step(whole) else whole.atom.aval.shape[whole.axis] - 1
        steps = splices.steps_taken(equation, whole.axis)
        return steps == range(last, last + 1) and self._is_large(whole.atom)

    def _as_maker(self, equation: JaxprEqn, result: Timed) -> list[Timed] | None:
        if result.axis is None:
            # A broadcast number, such as the ones in front of the decays, then takes no registers.
            is_number = splices.filling(result.atom, self._makers) is not None
            is_taken = self._takes_splices and is_number and bool(_movable(equation))
            return [Timed(equation.invars[0], None)] if is_taken else None
        if signature := _movable(equation):
            is_taken = not signature.summed and self._is_worth_making(equation)
            return _along(equation, signature, result) if is_taken else None
        if self._may_splice(equation, result):
            return splices.operands_of(equation, result, self._core, self._makers)
        return None

    def _may_splice(self, equation: JaxprEqn, timed: Timed) -> bool:
        is_splice = equation.primitive.name in splices.NAMES and not is_fixed(equation)
        return self._takes_splices and is_splice and self._is_large(timed.atom)

    def _as_reader(self, equation: JaxprEqn, made: dict[int, Timed]) -> Moved | None:
        if (whole := made.get(id(equation.invars[0]))) and self._may_splice(equation, whole):
            result = splices.result_of(equation, whole, self._core)
            return result and Moved(equation, [whole], result)
        if not (signature := _movable(equation)):
            return None
        pairs = zip(equation.invars, signature.operands, strict=True)
        own = [(made[id(atom)], indices) for atom, indices in pairs if id(atom) in made]
        variable = equation.outvars[0]
        views = {timed._replace(atom=variable, axis=indices[timed.axis]) for timed, indices in own}
        has_new_axis = set(signature.indices).difference(*(indices for _, indices in own))
        is_large = any(self._is_large(timed.atom) for timed, _ in own)
        if not is_large and jaxprs.result_types(equation)[0].size == self._core.all_states:
            has_new_axis, is_large = set(signature.summed), True
        result = views.pop()
        if has_new_axis or views or result.axis not in signature.result:
            return None
        if not is_large and (signature.summed or not self._is_cheap(equation, signature)):
            return None
        return Moved(equation, _along(equation, signature, result), result)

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


def is_fixed(equation: JaxprEqn) -> bool:
    """Whether it must stay as it was written, whatever it computes."""
    is_own = jaxprs.has_own_rule(equation) or jaxprs.has_device_of_its_own(equation)
    return is_own or jaxprs.name_of(equation) in _MARKS or bool(notes_on(equation))


def _movable(equation: JaxprEqn) -> Signature | None:
    if not is_fixed(equation):
        with contextlib.suppress(UnsupportedError):
            return signature_of(equation)
    return None


def _only_moves(equation: JaxprEqn, signature: Signature) -> bool:
    if equation.primitive.name == "convert_element_type":
        return jaxprs.operand_types(equation)[0].dtype.kind not in "iub"
    return signature.kind == Kind.MOVE


def _along(equation: JaxprEqn, signature: Signature, result: Timed) -> list[Timed]:
    pairs, time = zip(equation.invars, signature.operands, strict=True), result.axis
    return [
        result._replace(atom=atom, axis=own.index(time)) if time in own else Timed(atom, None)
        for atom, own in pairs
    ]
