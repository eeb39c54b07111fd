"""The loop compiler's passes, in order, and the driver that runs them."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from jax.extend.core import JaxprEqn

from jax_cudnn import _dumps
from jax_cudnn._jax import jaxprs
from jax_cudnn._jax.sources import source_of
from jax_cudnn._recurrence.codegen.emit import emit_cell
from jax_cudnn._scan.ir import axes
from jax_cudnn._scan.ir.body import Body, NotACell, Packing, Source
from jax_cudnn._scan.ir.region import Flow, Region
from jax_cudnn._scan.ir.step import Recurrence
from jax_cudnn._scan.loop import Loop
from jax_cudnn._scan.passes.batch_axes import batch_axes
from jax_cudnn._scan.passes.build_cell import build_cell
from jax_cudnn._scan.passes.canonicalize import canonicalize
from jax_cudnn._scan.passes.check_operations import check_operations
from jax_cudnn._scan.passes.custom_derivatives import custom_derivatives
from jax_cudnn._scan.passes.element_graph import element_graph
from jax_cudnn._scan.passes.external_inputs import external_inputs
from jax_cudnn._scan.passes.find_units import find_units
from jax_cudnn._scan.passes.fold_sums import fold_sums
from jax_cudnn._scan.passes.fuse_producers import fuse_producers
from jax_cudnn._scan.passes.index_maps import index_maps
from jax_cudnn._scan.passes.partition import partition
from jax_cudnn._scan.passes.scalarize import scalarize
from jax_cudnn._scan.passes.unpack_carries import unpack_carries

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


def source_of_scan(equation: JaxprEqn, copies: int = 1) -> Source:
    scan = jaxprs.scan_of(equation)
    return Source(scan.body, scan.constant_count, Packing((0,) * scan.carry_count), copies)


def compile_loop(equation: JaxprEqn, copies: int = 1) -> Loop | str:
    """Compiles a scan's body, or returns why it can't be fused."""
    source, folder = source_of_scan(equation, copies), _dumps.folder()
    if folder:
        line = Path(source_of([equation], or_caller=True)).name.replace(":", "-")
        folder /= f"{line}-{_dumps.digest(f'{source} {copies}')}"
    # JAX may call a backward rule anew for the same body, and it may then read other settings.
    may_change = any(map(jaxprs.is_reverse_only, jaxprs.inner_equations(equation)))
    return (_compile.__wrapped__ if may_change else _compile)(source, folder)


@functools.lru_cache(maxsize=64)
def _compile(source: Source, folder: Path | None) -> Loop | str:
    driver = _Driver(folder)
    driver.dump("jaxpr.txt", source)
    try:
        body = driver.run([canonicalize], source)
        try:
            return driver.loop(body)
        except NotACell:
            with contextlib.suppress(NotACell):
                return driver.loop(driver.run([unpack_carries, canonicalize], source))
            raise
    except NotACell as reason:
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

    def loop(self, body: Body) -> Loop:
        parts = self.run([partition], body)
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
