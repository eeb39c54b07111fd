"""Passes and bridges that may run side by side, each a few steps behind the one before."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn import _extension
from jax_cudnn._recurrence import device
from jax_cudnn._recurrence.arrays import Sizes
from jax_cudnn._recurrence.bridge import Bridge
from jax_cudnn._recurrence.fed import Fed
from jax_cudnn._recurrence.parts import Link, with_first
from jax_cudnn._recurrence.passes import Pass
from jax_cudnn._shapes import Size, is_symbolic
from jax_cudnn._transforms.kernel import Arrays, Function


@dataclasses.dataclass(frozen=True)
class Chain(Link):
    """Each part's first operand is the first result of the one before, and is None in its tree.

    That result is None too, unless training needs it or the chain is a run.
    """

    parts: tuple[Link, ...]
    may_overlap: bool = True
    is_run: bool = False  # whether it is settled that one call runs all the parts side by side

    def kinds(self) -> tuple[Any, Any]:
        operands, results = zip(*(part.kinds() for part in self.parts), strict=True)
        later = (with_first(tree, None) for tree in operands[1:])
        return [operands[0], *later], self._given_out(results)

    def _given_out(self, results: Sequence[Any]) -> list[Any]:
        def of_part(part: Link, tree: Any) -> Any:
            is_given = self.is_run or (isinstance(part, Pass) and part.is_training)
            return tree if is_given else with_first(tree, None)

        return [*map(of_part, self.parts[:-1], results), results[-1]]

    def sizes(self, operands: Sequence[Any]) -> Sizes:
        return self.parts[0].sizes(operands[: len(self.parts[0].operand_axes)])

    def result_types(self, sizes: Sizes) -> Sequence[Any]:
        types = [part.named_results(part.result_types(sizes)) for part in self.parts]
        return jax.tree.leaves(self._given_out(types))

    def attributes(self, batch: Size) -> dict[str, Any]:
        is_bridge = np.array([isinstance(part, Bridge) for part in self.parts], np.int64)
        return {
            "batch": np.int64(batch),
            "is_bridge": is_bridge,
        } | {
            f"part{n}_{name}": value
            for n, part in enumerate(self.parts)
            for name, value in part.attributes(batch).items()
        }

    def _solvable(self, sizes: Sizes) -> Any:
        return _extension.load().fused.Chain(self.attributes(sizes.batch) | {"steps": sizes.steps})

    def runs(self, sizes: Sizes) -> list[Link]:
        """Cuts it into the parts that are best alone, and those that are best in one call."""
        widths = (part.inputs for part in self.parts if isinstance(part, Bridge))
        if not self.may_overlap or not device.all_are_hopper() or is_symbolic(*sizes, *widths):
            return list(self.parts)
        runs = list[Link]()
        for run in self._side_by_side(sizes):
            fed = runs and Fed.if_faster(runs[-1], run, sizes)
            runs = [*runs[:-1], fed] if fed else [*runs, run]
        return runs

    def _side_by_side(self, sizes: Sizes) -> list[Link]:
        if sizes.members * sizes.directions > 1:
            return list(self.parts)
        lengths, *on_others = map(self._solvable(sizes).runs, device.limits_or_h100())
        if any(other != lengths for other in on_others):
            return list(self.parts)
        rest = iter(self.parts)
        runs = (tuple(itertools.islice(rest, length)) for length in lengths)
        return [Chain(self.problem, run, is_run=True) if run[1:] else run[0] for run in runs]

    def for_any_gpu(self) -> Self:
        return dataclasses.replace(self, may_overlap=False)

    def is_slower_than_reference(self, sizes: Sizes) -> bool:
        return any(part.is_slower_than_reference(sizes) for part in self.parts)

    def microseconds(self, sizes: Sizes, copies: int) -> float:
        return sum(part.microseconds(sizes, copies) for part in self.parts)

    def scratch_bytes(self, sizes: Sizes) -> int:
        if is_symbolic(*sizes):
            return 0
        every, given = (
            each.result_types(sizes) for each in (dataclasses.replace(self, is_run=True), self)
        )
        return sum(t.size * t.dtype.itemsize for t in every) - sum(
            t.size * t.dtype.itemsize for t in given
        )

    def sources(self, sizes: Sizes, limits: Any) -> list[str]:
        if self.is_run:
            return list(itertools.starmap(device.dumped, self._solvable(sizes).sources(limits)))
        return [source for run in self.runs(sizes) for source in run.sources(sizes, limits)]

    def launch(self, *operands: jax.Array) -> Arrays:
        sizes = self.sizes(operands)
        if not self.is_run:
            return self._in_turn(self.runs(sizes), lambda run: run.launch, operands)
        pairs = zip(self.parts, self.named(operands), strict=True)
        given = [part.for_kernel(own) if isinstance(part, Bridge) else own for part, own in pairs]
        counts = jnp.zeros(self._solvable(sizes).counts, jnp.uint32)
        attributes = self.attributes(sizes.batch) | {"steps": np.int64(sizes.steps)}
        return self.call("fused_chain", jax.tree.leaves(given), counts, **attributes)

    def reference(self, *operands: jax.Array) -> Arrays:
        return self._in_turn(self.parts, lambda part: part.reference, operands)

    def _in_turn(
        self, runs: Sequence[Link], function_of: Callable[[Link], Function], operands: Arrays
    ) -> Arrays:
        given, found = iter(self.named(operands)), list[Any]()
        for run in runs:
            parts = run.parts if isinstance(run, Chain | Fed) else (run,)
            own = list(itertools.islice(given, len(parts)))
            handed_on = jax.tree.leaves(found[-1:])[:1]
            results = run.named_results(function_of(run)(*handed_on, *jax.tree.leaves(own)))
            found += results if parts[1:] else [results]
        return jax.tree.leaves(self._given_out(found))
