"""Scans that are alike and independent, as the members of one launch. A lone scan is one too."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jax_cudnn._jax import jaxprs
from jax_cudnn._recurrence import Problem, Runner
from jax_cudnn._scan import execute
from jax_cudnn._scan.ir.step import Recurrence
from jax_cudnn._scan.launch import Launch
from jax_cudnn._scan.loop import Flags, Loop, Variant
from jax_cudnn._scan.pipeline import compile_loop
from jax_cudnn._scan.segments import in_segments
from jax_cudnn._scan.storage import OuterShape
from jax_cudnn._select.decision import Schedule
from jax_cudnn._shapes import Size, typed_like
from jax_cudnn._transforms.kernel import Function

# For each launch: its members, and the loop that they run.
Plan = tuple[tuple[tuple[int, ...], Variant | None], ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Members:
    """Scans that share a launch. Operands, results and flags are each equation's in turn.

    Attributes:
        loop: The first scan's compiled body.
        wrap: Goes around the work that leaves the loops, which may hold loops of its own.
        outer: Where time lies in the memory of the first scan's arrays.
        original: What the user wrote, if the scan only restates it.
    """

    equations: Sequence[JaxprEqn]
    loop: Loop
    is_named: bool = False
    tiling: str | None = None
    wrap: Callable[[Function], Function] = lambda function: function
    outer: OuterShape = None
    original: Function | None = None

    @property
    def scan(self) -> jaxprs.Scan:
        """The first scan. The others differ from it only in their direction."""
        return jaxprs.scan_of(self.equations[0])

    def as_written(self, *operands: jax.Array) -> list[jax.Array]:
        if self.original:
            return list(self.original(*operands))

        def run(equation: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
            with jaxprs.as_written([equation]):
                return jaxprs.evaluate(equation, *operands)

        return _joined(map(run, self.equations, self._split(operands)))

    def mapped(self, size: Any, is_mapped: Flags) -> "Members":
        """Recompiles for `vmap`, where a matmul grows wider unless its matrix is mapped."""
        scan = self.scan
        maps_matrix = any(
            flag and aval.ndim > 1
            for flags in self._split(is_mapped)
            for flag, aval in zip(flags[: scan.constant_count], scan.body.in_avals, strict=False)
        )
        is_narrow = any(node.is_narrow for node in self.loop.body.nodes)
        if maps_matrix or not isinstance(size, int) or not is_narrow:
            return self
        choices = self.loop.body.source.choices
        loop = compile_loop(self.equations[0], **choices | {"copies": choices["copies"] * size})
        assert isinstance(loop, Loop)
        return dataclasses.replace(self, loop=loop)

    def plan(self, moves: Flags | None = None, is_used: Flags | None = None) -> Plan:
        """Plans the launches for a derivative of the used results in the operands that move.

        Members launch apart if it meets them differently, so that none gets another's zeros.
        """
        count = len(self.equations)
        if moves is None:
            return ((tuple(range(count)), None),)
        is_used = is_used or (True,) * count * len(self.equations[0].outvars)
        launches = collections.defaultdict[tuple[Flags, Flags], list[int]](list)
        for n, flags in enumerate(zip(self._split(moves), self._split(is_used), strict=True)):
            launches[flags].append(n)
        return tuple((tuple(ns), self.loop.variant(*flags)) for flags, ns in launches.items())

    def with_tangents(self, moves: Flags) -> Flags:
        return tuple(_joined(map(self.loop.results_with_tangents, self._split(moves))))

    def with_gradients(self, is_used: Flags) -> Flags:
        return tuple(_joined(map(self.loop.operands_with_gradients, self._split(is_used))))

    def needs_operands(self, moves: Flags) -> bool:
        """Whether some derivative can't be found from the kernels' residuals alone."""
        return len(self.equations) > 1 or self.loop.needs_operands(moves)

    def run(self, plan: Plan, schedule: Schedule, *operands: jax.Array) -> list[jax.Array]:
        given, results = self._split(operands), dict[int, Any]()
        if not schedule.shares_launch:
            plan = tuple(((n,), variant) for numbers, variant in plan for n in numbers)
        for numbers, variant in plan:
            found = self._launch(numbers, variant, schedule, _joined(given[n] for n in numbers))
            results.update(zip(numbers, _parts(found, len(numbers)), strict=True))
        return [
            typed_like(variable.aval, array)
            for n, equation in enumerate(self.equations)
            for variable, array in zip(equation.outvars, results[n], strict=True)
        ]

    def _launch(
        self, numbers: Sequence[int], variant: Variant | None, schedule: Schedule, operands: Any
    ) -> Sequence[Any]:
        """Maps the first loop over all their operands, so that their inputs' matmuls are one."""
        equations = [self.equations[n] for n in numbers]
        scan = jaxprs.scan_of(equations[0])

        def function_for(steps: Size) -> Function:
            # Stacked members and segments are copies, which put time first.
            outer = self.outer if len(equations) == 1 and steps == scan.length else None
            launch = Launch(self.is_named, schedule.copies, schedule.unroll, self.wrap)
            kernels = functools.partial(self._problem, scan), launch
            settings = scan._replace(length=steps), *kernels, outer
            return self.wrap(functools.partial(execute.run, self.loop, variant, *settings))

        def run(operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
            arrays = list(map(jnp.asarray, operands))
            return in_segments(function_for, scan, schedule, self.loop.policies, arrays)

        def in_order(equation: JaxprEqn, arrays: Sequence[Any], start: int) -> list[Any]:
            """Turns the arrays with an axis of steps, if the loop runs the other way."""
            if jaxprs.scan_of(equation).reverse == scan.reverse:
                return list(arrays)
            return [*arrays[:start], *(jnp.flip(array, 0) for array in arrays[start:])]

        def is_shared(n: int) -> bool:
            # Only constants may be shared: the kernels take a state and inputs for each member.
            may_be_shared = n < scan.constant_count and not self.loop.partition.nonlinear
            return may_be_shared and len({id(equation.invars[n]) for equation in equations}) == 1

        if len(equations) == 1:
            return run(operands)
        fixed = itertools.repeat(scan.constant_count + scan.carry_count)
        rows = map(in_order, equations, _parts(operands, len(equations)), fixed)
        columns = list(zip(*rows, strict=True))
        axes = [None if is_shared(n) else 0 for n in range(len(columns))]
        stacked = [
            a[0] if axis is None else jnp.stack(a) for a, axis in zip(columns, axes, strict=True)
        ]
        results = zip(*map(jnp.unstack, jax.vmap(run, (axes,))(stacked)), strict=True)
        return _joined(map(in_order, equations, results, itertools.repeat(scan.carry_count)))

    def _problem(self, scan: jaxprs.Scan, recurrence: Recurrence) -> Problem:
        return Problem(
            cell=recurrence.cell,
            dtype=recurrence.dtype,
            precision=recurrence.precision,
            hidden=recurrence.hidden,
            shapes=recurrence.shapes,
            is_reversed=(scan.reverse,),
            has_skips=False,
            has_resets=False,
            runner=Runner.KERNELS if self.is_named else Runner.FASTER,
            tiling=self.tiling,
            implementation_is_named=self.is_named,
            output_dtypes=recurrence.outputs,
        )

    def _split(self, items: Sequence[Any]) -> list[tuple[Any, ...]]:
        return _parts(items, len(self.equations))


def _parts(items: Sequence[Any], count: int) -> list[tuple[Any, ...]]:
    size = len(items) // count
    return [tuple(items[n * size : (n + 1) * size]) for n in range(count)]


def _joined(parts: Any) -> list[Any]:
    return list(itertools.chain.from_iterable(parts))
