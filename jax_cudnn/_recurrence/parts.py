"""What the passes and the matmuls between them share: trees of arrays, and their order in memory.

Every array starts with an axis of members, each with weights of its own. The axes are m members,
t steps, b sequences, d directions, h units, and g the units of several gates or sums.
"""

import abc
import dataclasses
import enum
from collections.abc import Sequence
from typing import Any

import jax

from jax_cudnn import _extension
from jax_cudnn._recurrence import arrays, device
from jax_cudnn._recurrence.arrays import Array, Sizes
from jax_cudnn._recurrence.problem import Problem
from jax_cudnn._shapes import Size
from jax_cudnn._transforms import Kernel, apply
from jax_cudnn._transforms.kernel import Arrays, BatchAxes

BATCH_AXIS = 2


class Kind(enum.Enum):
    """What an operand or a result is, if it is no `Array`."""

    SHARED = enum.auto()  # by all sequences
    PER_SEQUENCE = enum.auto()
    PER_STEP = enum.auto()  # of each sequence

    def if_any(self, count: object) -> "Kind | None":
        return self if count else None


def _batch_axis(kind: Array | Kind) -> int | None:
    is_shared = kind.is_shared if isinstance(kind, Array) else kind == Kind.SHARED
    return None if is_shared else BATCH_AXIS


def has_own_rows(kind: Array | Kind) -> bool:
    return not kind.is_shared if isinstance(kind, Array) else kind == Kind.PER_STEP


def with_first(tree: Any, first: Any) -> Any:
    """Replaces the first array of a part's operands or results, which may be None."""
    leaves, layout = jax.tree.flatten(tree, lambda node: node is None)
    # A pass's operands start with a clock, which it has none of in a chain.
    leaves[int(hasattr(tree, "clock"))] = first
    return jax.tree.unflatten(layout, leaves)


@dataclasses.dataclass(frozen=True)
class Part(Kernel):
    """A kernel whose operands and results are the leaves of two trees."""

    problem: Problem
    # What is likely to run next. Compiling the two at once halves the wait.
    sequel: "Part | None" = dataclasses.field(default=None, kw_only=True, compare=False, repr=False)

    has_members = True

    @abc.abstractmethod
    def kinds(self) -> tuple[Any, Any]:
        """The trees of the operands and of the results, with an `Array` or a `Kind` for each."""

    @abc.abstractmethod
    def microseconds(self, sizes: Sizes, copies: int) -> float:
        """Estimates the time of its arithmetic, apart from its bytes."""

    @abc.abstractmethod
    def sources(self, sizes: Sizes, limits: Any) -> list[str]:
        """The source of each kernel that `launch` will run on a GPU with these limits."""

    def prepare(self, *types: Any) -> None:
        sizes = self.sizes(types)
        for limits in device.gpu_limits():
            later = self.sequel.sources(sizes, limits) if self.sequel else []
            device.compile_ahead(self.sources(sizes, limits), later, limits)

    def sizes(self, operands: Sequence[Any]) -> Sizes:
        members, steps, batch, *_ = operands[0].shape
        return Sizes(members, steps, batch, len(self.problem.is_reversed))

    def scratch_bytes(self, sizes: Sizes) -> int:
        """What it holds besides its operands and results."""
        return 0

    def is_slower_than_reference(self, sizes: Sizes) -> bool:
        return False

    def runs_as_reference(self, *types: Any) -> bool:
        return self.is_slower_than_reference(self.sizes(types))

    @property
    def operand_axes(self) -> BatchAxes:
        return tuple(map(_batch_axis, jax.tree.leaves(self.kinds()[0])))

    @property
    def result_axes(self) -> BatchAxes:
        return tuple(map(_batch_axis, jax.tree.leaves(self.kinds()[1])))

    def named(self, operands: Any) -> Any:
        return jax.tree.unflatten(jax.tree.structure(self.kinds()[0]), operands)

    def named_results(self, results: Any) -> Any:
        return jax.tree.unflatten(jax.tree.structure(self.kinds()[1]), results)

    def on_trees(self, operands: Any) -> Any:
        return self.named_results(apply(self, *jax.tree.leaves(operands)))


@dataclasses.dataclass(frozen=True)
class Link(Part):
    """A part that can be in a chain."""

    @abc.abstractmethod
    def attributes(self, batch: Size) -> dict[str, Any]: ...

    @abc.abstractmethod
    def result_types(self, sizes: Sizes) -> Sequence[Any]: ...

    def call(self, handler: str, operands: Arrays, scratch: Any, **attributes: Any) -> Arrays:
        """Calls a handler on arrays in the order of the memory. Its last result is `scratch`.

        That is a type, or else an array that is also the last operand.
        """
        sizes = self.sizes(operands)
        inner = arrays.fitting_inner_batch(self.problem.inner_batch, sizes.batch)
        operand_kinds, result_kinds = map(jax.tree.leaves, self.kinds())

        def moved(move: Any, values: Sequence[Any], kinds: Sequence[Array | Kind]) -> Arrays:
            pairs = zip(values, kinds, strict=True)
            return [move(value, inner) if has_own_rows(kind) else value for value, kind in pairs]

        in_place = [scratch] * isinstance(scratch, jax.Array)
        *results, _ = _extension.call(
            handler,
            [*moved(arrays.stored_type, self.result_types(sizes), result_kinds), scratch],
            *moved(arrays.to_storage, operands, operand_kinds),
            *in_place,
            aliases={len(operands): len(result_kinds)} if in_place else None,
            **attributes,
        )
        return moved(arrays.from_storage, results, result_kinds)
