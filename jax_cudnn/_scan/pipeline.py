"""The loop compiler's passes, in order, and the driver that runs them."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jax_cudnn import _dumps
from jax_cudnn._errors import UnsupportedError
from jax_cudnn._generic.source import TooLarge
from jax_cudnn._jax import jaxprs
from jax_cudnn._jax.sources import source_of
from jax_cudnn._recurrence.codegen.emit import emit_cell
from jax_cudnn._scan.ir import axes
from jax_cudnn._scan.ir.body import Body, NotACell, Packing, Partition, Source
from jax_cudnn._scan.ir.region import Flow, Region
from jax_cudnn._scan.ir.step import Recurrence
from jax_cudnn._scan.ir.tiled import TiledRecurrence
from jax_cudnn._scan.ir.whole import WholeStep
from jax_cudnn._scan.loop import Loop, TiledLoop, WholeLoop
from jax_cudnn._scan.passes.align_axes import RowTooLong, align_axes
from jax_cudnn._scan.passes.batch_axes import batch_axes
from jax_cudnn._scan.passes.build_cell import build_cell
from jax_cudnn._scan.passes.build_step import build_step
from jax_cudnn._scan.passes.canonicalize import canonicalize
from jax_cudnn._scan.passes.check_generic import check_generic, check_source
from jax_cudnn._scan.passes.check_operations import check_operations
from jax_cudnn._scan.passes.custom_derivatives import custom_derivatives
from jax_cudnn._scan.passes.element_graph import element_graph
from jax_cudnn._scan.passes.external_inputs import external_inputs
from jax_cudnn._scan.passes.find_units import find_units
from jax_cudnn._scan.passes.fold_sums import fold_sums
from jax_cudnn._scan.passes.fuse_producers import fuse_producers
from jax_cudnn._scan.passes.index_maps import index_maps
from jax_cudnn._scan.passes.merge_cycles import has_large_matrix, merge_cycles
from jax_cudnn._scan.passes.partition import partition
from jax_cudnn._scan.passes.scalarize import scalarize
from jax_cudnn._scan.passes.unbranch import unbranch
from jax_cudnn._scan.passes.unpack_carries import unpack_carries
from jax_cudnn._scan.whole import WholeRecurrence
from jax_cudnn._select.thresholds import Scan
from jax_cudnn._shapes import exceeds, is_symbolic
from jax_cudnn._transforms.x64 import needs_x64

Pass = Callable[[Any], Any]

# After `canonicalize` and `partition`, each cycle through a float state takes these.
CELL_PASSES: tuple[Pass, ...] = (
    fuse_producers,  # Region
    check_operations,
    batch_axes,
    external_inputs,
    custom_derivatives,
    element_graph,  # ElementGraph
    find_units,  # Units
    scalarize,  # UnitStep
    fold_sums,
    build_cell,  # Recurrence
    index_maps,
)
# A loop with complex values, a matrix state or an associative operator takes these, as a whole.
TILED_PASSES: tuple[Pass, ...] = (
    align_axes,  # Aligned
    build_step,  # TiledRecurrence
)
# Any other loop takes these, for the generic kernels or to be rescheduled.
WHOLE_PASSES: tuple[Pass, ...] = (
    check_source,
    unbranch,  # Source
    canonicalize,  # Body
    partition,  # Partition
    merge_cycles,  # WholeStep
)
MOST_RECURRENCES = 16
_LOOPS = {"scan", "while", "jax_cudnn", "jax_cudnn_choice", "jax_cudnn_loop"}
_NO_FLOAT_STATE = "the body has no float state that feeds back into itself"


def source_of_scan(equation: JaxprEqn) -> Source:
    scan = jaxprs.scan_of(equation)
    units = max((aval.size for aval in scan.body.out_avals[: scan.carry_count]), default=0)
    is_large = exceeds(units, Scan.MANY_UNITS) and exceeds(units * scan.length, Scan.MANY_STATES)
    sizes = (size for aval in scan.body.in_avals for size in getattr(aval, "shape", ()))
    packing = Packing((0,) * scan.carry_count)
    return Source(
        scan.body,
        scan.constant_count,
        packing,
        is_large=is_large,
        is_symbolic=is_symbolic(scan.length, *sizes),
    )


def compile_loop(equation: JaxprEqn, **choices: Any) -> Loop | str:
    """Compiles a scan's body, or returns why it can't be. `choices` are fields of its `Source`."""
    source = source_of_scan(equation)._replace(**choices)
    if folder := _dumps.folder():
        line = Path(source_of([equation], or_caller=True)).name.replace(":", "-")
        folder /= f"{line}-{_dumps.digest(f'{source} {source.copies}')}"
    # JAX may call a backward rule anew for the same body, and it may then read other settings.
    may_change = any(map(jaxprs.is_reverse_only, jaxprs.inner_equations(equation)))
    return (_compile.__wrapped__ if may_change else _compile)(source, folder)


def reschedule(equation: JaxprEqn, reason: str, copies: int = 1) -> WholeLoop | None:
    """The loop with less in it, if it has products with constant weights and holds no other."""
    names = set(map(jaxprs.name_of, jaxprs.inner_equations(equation)))
    if names.isdisjoint({"dot_general", "conv_general_dilated"}) or names & _LOOPS:
        return None
    loop = compile_loop(equation, copies=copies, rescheduled_for=reason)
    return loop if isinstance(loop, WholeLoop) and loop.recurrence.whole.products else None


@functools.lru_cache(maxsize=64)
def _compile(source: Source, folder: Path | None) -> Loop | str:
    driver = _Driver(folder)
    driver.dump("jaxpr.txt", source)
    try:
        with jax.enable_x64(needs_x64(source.program)):
            if source.rescheduled_for:
                return driver.rescheduled(source)
            return driver.generic(source) if source.is_generic else driver.fused(source)
    except UnsupportedError as reason:
        driver.dump("declined.txt", reason)
        return str(reason)


class _Driver:
    def __init__(self, folder: Path | None) -> None:
        self._folder, self._numbers = folder, itertools.count()

    def dump(self, name: str, form: object) -> None:
        if self._folder:
            _dumps.write(self._folder / f"{next(self._numbers):02}-{name}", form)

    def run(self, passes: Iterable[Pass], form: Any) -> Any:
        for apply in passes:
            form = apply(form)
            self.dump(f"{apply.__name__}.txt", form)
        return form

    def fused(self, source: Source) -> Loop:
        body = self.run([canonicalize], source)
        try:
            return self._special(body)
        except NotACell as reason:
            with contextlib.suppress(NotACell):
                return self._special(self.run([unpack_carries, canonicalize], source))
            # The generic kernels would keep such a matrix state at every step.
            is_too_large = isinstance(reason, RowTooLong) and not any(
                map(has_large_matrix, body.nodes)
            )
            if source.join or is_too_large:
                raise
            with contextlib.suppress(NotACell):
                if (flat := self.run([check_source, unbranch], source)) is not source:
                    return self._special(self.run([canonicalize], flat))
            if source.names_tiling:
                raise
            try:
                return self.generic(source)
            except UnsupportedError as other:
                raise _most_telling(reason, other) from None

    def rescheduled(self, source: Source) -> WholeLoop:
        """A branch that isn't taken may be costly, so it stays unless it holds all the products."""
        whole = self.run(WHOLE_PASSES, source._replace(keeps_branches=True))
        if not whole.products and any(node.name == "cond" for node in whole.cycle.nodes):
            whole = self.run(WHOLE_PASSES, source)
        return self._as_whole(whole)

    def generic(self, source: Source) -> WholeLoop:
        """Takes in the readouts too, unless the step is then too large or mixes its batch."""
        parts = self.run(WHOLE_PASSES[:-1], source)
        whole, least = self.run(WHOLE_PASSES[-1:], parts), merge_cycles(parts, takes_readouts=False)
        if least.cycle.nodes == whole.cycle.nodes:
            return self._in_kernels(whole)
        try:
            loop = self._in_kernels(whole)
        except UnsupportedError:
            return self._in_kernels(least)
        if not loop.recurrence.step.has_batch:
            with contextlib.suppress(UnsupportedError):
                if (other := self._in_kernels(least)).recurrence.step.has_batch:
                    return other
        return loop

    def _in_kernels(self, whole: WholeStep) -> WholeLoop:
        loop = self._as_whole(whole)
        check_generic(whole, loop.recurrence.step)
        return loop

    def _as_whole(self, whole: WholeStep) -> WholeLoop:
        return WholeLoop(whole.partition, {}, _never, self.dump, WholeRecurrence(whole))

    def _special(self, body: Body) -> Loop:
        """Compiles a loop of cells, or a linear recurrence."""
        parts = self.run([partition], body)
        count = sum(cycle.needs_kernel for cycle in parts.cycles)
        if not count:
            raise NotACell(_NO_FLOAT_STATE)
        if count > MOST_RECURRENCES:
            raise NotACell(f"the body has more than {MOST_RECURRENCES} separate recurrences")
        states = (value for cycle in parts.cycles if cycle.needs_kernel for value in cycle.old)
        if body.source.join or any(_is_complex(state.aval) for state in states):
            return self._as_loop(self._tiled(parts))
        if body.source.names_tiling:
            return self._of_cells(parts)
        try:
            # Most loops are cells, whose dumps should show only their own passes.
            if _is_better_tiled(_Driver(None)._tiled(parts)):
                return self._as_loop(self._tiled(parts))
        except RowTooLong as limit:
            try:
                return self._of_cells(parts)
            except NotACell as reason:
                is_matrix = any(value.aval.ndim > 2 for value in body.old)
                raise limit if is_matrix else reason from None
        except NotACell:
            pass
        return self._of_cells(parts)

    def _tiled(self, parts: Partition) -> TiledRecurrence:
        found: TiledRecurrence = self.run(TILED_PASSES, parts)
        if not any(map(found.is_state_sized, found.inputs)):
            if found.aligned.too_long:
                raise RowTooLong(found.aligned.too_long)
        elif found.aligned.row is not None:
            # A sum then saves little, and would put many units on few threads.
            return build_step(align_axes(parts, takes_readouts=False))
        return found

    def _as_loop(self, tiled: TiledRecurrence) -> TiledLoop:
        return TiledLoop(tiled.aligned.partition, {}, _never, self.dump, tiled)

    def _of_cells(self, parts: Partition) -> Loop:
        cycles = {cycle.carries: cycle for cycle in parts.cycles if cycle.needs_kernel}

        @functools.cache
        def recurrence(carries: tuple[int, ...], flow: Flow) -> Recurrence:
            found = self._recurrence(Region(parts, cycles[carries], flow))
            self.dump("cell.cu", emit_cell(found.cell).source)
            return found

        recurrences = {carries: recurrence(carries, Flow()) for carries in cycles}
        return Loop(parts, recurrences, recurrence, self.dump)

    def _recurrence(self, region: Region) -> Recurrence:
        """Compiles a cycle. Its heads run apart, unless a dense matmul or a norm joins them."""
        try:
            return self.run(CELL_PASSES, region)
        except NotACell:
            matmuls = (node for node in region.cycle.nodes if node.name == "dot_general")
            if any(axes.dot_of(node, 0).heads for node in matmuls):
                with contextlib.suppress(NotACell):
                    return self.run(CELL_PASSES, region._replace(joins_heads=True))
            raise


def _never(*_: Any) -> Any:
    raise AssertionError("only a loop of cells is compiled again")


def _most_telling(as_cell: NotACell, as_whole: UnsupportedError) -> NotACell:
    """A whole step may hold all that a cell may, so what is in its way is in a cell's too."""
    if not isinstance(as_whole, TooLarge):
        is_ours = isinstance(as_whole, NotACell) or "the operation" not in str(as_whole)
        return NotACell(
            f"{as_whole}" + ("" if is_ours else "; keep it out of the carry if you can")
        )
    cause = f"it is no cell, as {as_cell}; and " * (str(as_cell) != _NO_FLOAT_STATE)
    return NotACell(f"{cause}it is no small state or deep cell, as {as_whole}")


def _is_better_tiled(recurrence: TiledRecurrence) -> bool:
    """Whether a loop that may also be a cell gains from keeping no step's state."""
    body = recurrence.aligned.partition.body
    streams = (operand.value for operand in (*recurrence.inputs, *recurrence.outputs))
    is_whole = all(value in body.inputs or value in body.outputs for value in streams)
    is_plain = recurrence.row is None and all(map(recurrence.is_state_sized, recurrence.inputs))
    is_streamed = bool(recurrence.inputs and recurrence.outputs) and is_whole and is_plain
    return recurrence.has_matrix_state or (body.source.is_large and is_streamed)


def _is_complex(aval: Any) -> bool:
    return jax.dtypes.issubdtype(aval.dtype, np.complexfloating)
