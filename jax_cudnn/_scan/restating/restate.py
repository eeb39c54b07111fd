"""Makes one scan of a loop and its surroundings, and puts the kernels in their place."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal

from jax_cudnn._jax import editing, jaxprs
from jax_cudnn._notes import Note
from jax_cudnn._scan.ir.body import NotACell
from jax_cudnn._scan.loop import TiledLoop
from jax_cudnn._scan.members import Members
from jax_cudnn._scan.primitive import run_fused
from jax_cudnn._scan.restating import splices
from jax_cudnn._scan.restating.core import Core, Timed
from jax_cudnn._scan.restating.surroundings import Moved, Surroundings
from jax_cudnn._scan.storage import OuterShape
from jax_cudnn._select.costs import TREE, bytes_of
from jax_cudnn._select.decision import Decision
from jax_cudnn._select.scans import loop_or_reason
from jax_cudnn._shapes import move_in_place, typed_like
from jax_cudnn._transforms.kernel import Arrays
from jax_cudnn._transforms.sharding import vary_alike

_UNFIT = "it can't be restated as a scan"


class Restated:
    """Its operands are the externals and the initial carries; its results the finals and outputs.

    Raises:
        NotACell: When it is made or called, if the kernels can't run it or wouldn't gain.
    """

    def __init__(
        self, core: Core, around: Surroundings, equations: Sequence[JaxprEqn], is_named: bool
    ) -> None:
        self._core, self._around, self._is_named = core, around, is_named
        self.operands = [*(timed.atom for timed in around.externals), *core.initial]
        self._lasts = [moved.result.atom for moved in around.lasts]  # Each becomes a carry.
        self.results = [*core.final, *self._lasts, *(timed.atom for timed in around.outputs)]
        later = (moved.equation for moved in (*around.after, *around.lasts))
        self.replaced = [*core.equations, *later]
        held = {*map(id, self.replaced), *(id(moved.equation) for moved in around.before)}
        atoms = [timed.atom for timed in (*around.externals, *(m.result for m in around.before))]
        if any(atoms.count(timed.atom) > 1 for timed in around.externals):
            raise NotACell("it reads one array along two axes")
        # The scan runs the other way if that leaves less to flip.
        flipped = (bytes_of(t.atom.aval) * (1 if t.is_flipped else -1) for t in around.streams)
        self._is_turned = sum(flipped) > 0
        self._original = jaxprs.live_equations(
            [e for e in equations if id(e) in held], self.results
        )

    def __call__(self, *operands: jax.Array) -> Arrays:
        given = self._time_first(operands)
        program = jax.make_jaxpr(self._as_scan)(*given).jaxpr
        # JAX may put a scan's constants in another order.
        places = [program.invars.index(v) for v in program.eqns[0].invars if v in program.invars]
        is_plain = len(program.eqns) == 1 and program.eqns[0].outvars == program.outvars
        if not is_plain or len(program.eqns[0].invars) != len(given) or len(places) != len(given):
            raise NotACell(_UNFIT)
        equation = program.eqns[0].replace(source_info=self._core.equations[0].source_info)
        loop = loop_or_reason(equation, self._is_named, join=self._core.join)
        if not isinstance(loop, TiledLoop):
            raise NotACell(loop if isinstance(loop, str) else _UNFIT)

        def original(*operands: jax.Array) -> Arrays:
            return self._as_written(*(operands[places.index(n)] for n in range(len(places))))

        members = Members([equation], loop, self._is_named, outer=self._outer, original=original)
        results = run_fused(members, [given[n] for n in places])
        own, outputs = len(self._core.carry_types), self._around.outputs
        count = own + len(self._lasts)
        found = [*results[: len(self._core.final)], *results[own:count]]
        found += (self._as_atom(t, y) for t, y in zip(outputs, results[count:], strict=True))
        found = [typed_like(v.aval, array) for v, array in zip(self.results, found, strict=True)]
        if [jax.typeof(array) for array in found] != [v.aval for v in self.results]:
            raise NotACell(_UNFIT)
        return found

    def equation(self) -> JaxprEqn:
        def fused_scan(*operands: jax.Array) -> Arrays:
            return self(*operands)

        first = self._core.equations[0]
        (equation,) = editing.equations_like(
            first, jax.jit(fused_scan), self.operands, self.results
        )
        return editing.noted(equation, self.note)

    @property
    def note(self) -> Note:
        operation = "associative_scan" if self._core.join else "scan"
        return Note(operation, lambda _: Decision("fused"), self._core.equations[:1])

    @property
    def _outer(self) -> OuterShape:
        """Where time lies in the largest array."""
        largest = max(self._around.streams, key=lambda timed: bytes_of(timed.atom.aval))
        return largest.atom.aval.shape[: largest.axis] or None

    def _as_stream(self, timed: Timed, array: jax.Array) -> jax.Array:
        """Gives an atom's array all steps, along its first axis and in the scan's order."""
        if timed.axis is None:
            return array
        if timed.is_short:
            array = jax.lax.pad(
                array, jnp.zeros((), array.dtype), splices.padding(timed, self._core)
            )
        if timed.is_flipped != self._is_turned:
            array = jax.lax.rev(array, [timed.axis])
        return move_in_place(array, timed.axis, 0)

    def _as_atom(self, timed: Timed, array: jax.Array) -> jax.Array:
        """The inverse of `_as_stream`."""
        if timed.axis is None:
            return array
        array = move_in_place(array, 0, timed.axis)
        if timed.is_flipped != self._is_turned:
            array = jax.lax.rev(array, [timed.axis])
        if timed.is_short:
            start = 0 if self._core.first_step(timed) else 1
            array = jax.lax.slice_in_dim(
                array, start, start + self._core.steps - 1, axis=timed.axis
            )
        return array

    @property
    def _is_reversed(self) -> bool:
        return self._core.reverse != self._is_turned

    def _time_first(self, operands: Arrays) -> list[jax.Array]:
        """The scan's operands: the externals, the carries, and maybe a flag on the first step."""
        count, core = len(self._around.externals), self._core
        externals = list(map(self._as_stream, self._around.externals, operands))
        types = *core.carry_types[len(core.initial) :], *(atom.aval for atom in self._lasts)
        made = [jnp.zeros(t.shape, t.dtype) for t in types]
        if self._around.marks_first_step:
            made.append(jax.lax.iota("int32", core.steps) == (core.steps - 1) * self._is_reversed)
        return [*externals, *operands[count:], *vary_alike((made, list(operands)))[0]]

    def _as_scan(self, *operands: jax.Array) -> Arrays:
        externals, core = self._around.externals, self._core
        given = {timed.key: array for timed, array in zip(externals, operands, strict=False)}

        streams = [timed for timed in externals if timed.axis is not None]

        initial = list(operands[len(externals) :])
        flags = initial.pop() if self._around.marks_first_step else None

        def step(carries: Arrays, sliced: Any) -> Any:
            inputs, is_first = sliced
            now = {t.key: jnp.expand_dims(x, t.axis) for t, x in zip(streams, inputs, strict=True)}
            values = given | now

            def read(timed: Timed) -> Any:
                return timed.atom.val if isinstance(timed.atom, Literal) else values[timed.key]

            def run(equations: Sequence[Moved]) -> None:
                for moved in equations:
                    arrays = list(map(read, moved.operands))
                    values[moved.result.key] = moved.on_one_step(arrays, is_first)

            run(self._around.before)
            carries, outputs = core.step(
                carries[: len(core.carry_types)], list(map(read, core.inputs))
            )
            values.update(zip((timed.key for timed in core.outputs), outputs, strict=True))
            run(self._around.after)
            lasts = [read(*moved.operands) for moved in self._around.lasts]
            return [*carries, *lasts], [jnp.squeeze(read(t), t.axis) for t in self._around.outputs]

        inputs = [given[timed.key] for timed in streams], flags
        with jax.disable_jit(False):
            carries, outputs = jax.lax.scan(step, initial, inputs, core.steps, self._is_reversed)
        return [*carries, *outputs]

    def _as_written(self, *operands: jax.Array) -> Arrays:
        """The user's own equations, with the operands and the results of the scan."""
        externals, core = self._around.externals, self._core
        arrays = map(self._as_atom, externals, operands)
        carries = operands[len(externals) :][: len(core.carry_types)]
        values = {id(timed.atom): array for timed, array in zip(externals, arrays, strict=True)}
        scope = functools.partial(jax.named_scope, TREE if core.join else "jax_cudnn_as_written")
        for equation in self._original:
            given = [
                a.val if isinstance(a, Literal) else values.get(id(a)) for a in equation.invars
            ]
            if equation is core.equations[0] and core.initial:
                constants, _, inputs = jaxprs.scan_of(equation).split_operands(given)
                given = [*constants, *carries, *inputs]
            with scope(), jaxprs.as_written([equation]):
                results = jaxprs.evaluate(equation, *given)
            values.update(zip(map(id, equation.outvars), results, strict=True))
        outputs = (self._as_stream(t, values[id(t.atom)]) for t in self._around.outputs)
        finals = [values[id(v)] for v in core.final] or carries
        return [*finals, *(values[id(v)] for v in self._lasts), *outputs]
