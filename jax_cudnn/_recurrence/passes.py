"""A recurrence's two passes, each a compiled kernel or a scan, and the gradient that they make.

Every array starts with an axis of members, each with weights of its own. The axes are m members,
t steps, b sequences, d directions, h units, and g the units of several gates or sums.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn import _extension
from jax_cudnn._recurrence import device, scans
from jax_cudnn._recurrence.emit import emit_cell
from jax_cudnn._recurrence.problem import Kept, Problem, Runner, StepGradients
from jax_cudnn._recurrence.ranking import kernels_beat_scans
from jax_cudnn._shapes import resize_units
from jax_cudnn._transforms import DifferentiableKernel, Kernel, apply
from jax_cudnn._transforms.kernel import Arrays, BatchAxes, Gradients

_BATCH, _SHARED = 2, -1  # the axis of b in an array, and the mark of one that has none


# The handlers take the leaves of these trees, in order.
class Operands(NamedTuple):
    from_input: Any  # [m, t, b, d, g]
    matrices: tuple[Any, ...]  # [m, d, g, h], each as narrow as its product
    flags: Any  # [m, t, b, d], or None
    biases: Any  # [m, d, g], one for each sum
    state: tuple[Any, ...]  # [m, d, b, h]


class _Results(NamedTuple):
    y: Any  # [m, t, b, d, h]
    state: tuple[Any, ...]
    kept: Kept | None


class _BackwardOperands(NamedTuple):
    dy: Any
    matrices: tuple[Any, ...]
    flags: Any
    dstate: tuple[Any, ...]
    kept: Kept


class _BackwardResults(NamedTuple):
    """Nothing is summed over the batch, so per-example gradients are one launch too."""

    dbiases: Any  # [m, d, b, g]
    dstate: tuple[Any, ...]
    steps: StepGradients


def run(problem: Problem, operands: Operands) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    """y, and the final state. Biases and states have at least float32."""
    y, state, _ = _Recurrence(problem).on_trees(operands)
    return y, state


def _as_bits(flags: tuple[bool, ...]) -> int:
    return sum(each << n for n, each in enumerate(flags))


@dataclasses.dataclass(frozen=True)
class _Pass(Kernel):
    problem: Problem

    has_members = True
    is_backward: ClassVar[bool] = False
    is_training: ClassVar[bool] = True

    def _axes(self) -> tuple[Any, Any]:
        """The trees of the operands and of the results, with each array's batch axis."""
        problem, cell = self.problem, self.problem.cell
        matrices = (_SHARED,) * len(cell.products)
        flags, state = _BATCH if problem.has_flags else None, (_BATCH,) * cell.state_count
        kept = Kept(_BATCH, state)
        if not self.is_backward:
            results = _Results(_BATCH, state, kept if self.is_training else None)
            return Operands(_BATCH, matrices, flags, _SHARED, state), results
        own = tuple(_BATCH if is_own else None for is_own in cell.has_own_gradient)
        steps = StepGradients(_BATCH, own)
        operands = _BackwardOperands(_BATCH, matrices, flags, state, kept.read_by(cell))
        return operands, _BackwardResults(_BATCH, state, steps)

    @property
    def operand_axes(self) -> BatchAxes:
        return tuple(None if each == _SHARED else each for each in jax.tree.leaves(self._axes()[0]))

    @property
    def result_axes(self) -> BatchAxes:
        return tuple(jax.tree.leaves(self._axes()[1]))

    def _named(self, operands: Any) -> Any:
        return jax.tree.unflatten(jax.tree.structure(self._axes()[0]), operands)

    def on_trees(self, operands: Any) -> Any:
        results = apply(self, *jax.tree.leaves(operands))
        return jax.tree.unflatten(jax.tree.structure(self._axes()[1]), results)

    def runs_as_reference(self, *types: Any) -> bool:
        problem, (members, steps, batch, directions, _) = self.problem, types[0].shape
        if problem.runner != Runner.FASTER:
            return problem.runner == Runner.SCANS
        sizes = problem.hidden, steps, members * batch * directions
        return not kernels_beat_scans(problem.dtype, *sizes, self.is_training)

    def prepare(self, *types: Any) -> None:
        members, _, batch, *_ = types[0].shape
        device.compile_ahead(self.attributes(), members, batch)

    def attributes(self) -> dict[str, Any]:
        problem, cell = self.problem, self.problem.cell
        counts = {
            "directions": len(problem.is_reversed),
            "hidden": problem.hidden,
            "input_gates": cell.input_gates,
            "sums": cell.sum_count,
            "states": cell.state_count,
            "read_states": _as_bits(cell.reads_state),
            "products": len(cell.products),
            "own_gradients": _as_bits(cell.has_own_gradient),
        }
        for k, shape in enumerate(problem.shapes):
            counts |= {f"{name}_{k}": size for name, size in shape._asdict().items()}
        return {name: np.int64(count) for name, count in counts.items()} | {
            "cell_name": cell.name,
            "cell_source": emit_cell(cell),
            "dtype": problem.dtype.name,
            "input_dtype": problem.input_dtype.name,
            "is_backward": self.is_backward,
            "is_training": self.is_training,
            "starts_reversed": problem.is_reversed[0],
            "has_skips": problem.has_skips,
            "has_resets": problem.has_resets,
            "tiling": problem.tiling or "",
        }

    def _sequence_type(self, like: jax.Array, planes: int, dtype: Any = None) -> Any:
        shape = (*like.shape[:-1], planes * self.problem.hidden)
        return jax.ShapeDtypeStruct(shape, dtype or self.problem.dtype)

    def _call(self, results: Any, operands: Arrays) -> Arrays:
        handler = "fused_backward" if self.is_backward else "fused_forward"
        members, _, batch, directions, _ = operands[0].shape
        mail = device.mail_type(self.problem.shapes, self.is_backward, members * directions, batch)
        types = [*jax.tree.leaves(results), mail]
        return _extension.call(handler, types, *operands, **self.attributes())[:-1]

    def _scan(self, scan: Callable[..., Any], fixed: Any, sequences: Any) -> Any:
        """Runs one of `scans` for each member and direction. `fixed` holds `[m, d, ...]` arrays."""

        def one_direction(d: int, reverse: bool) -> Any:
            return jax.vmap(functools.partial(scan, self.problem, reverse))(
                jax.tree.map(lambda array: array[:, d], fixed),
                jax.tree.map(lambda array: array[:, :, :, d], sequences),
            )

        def stack(trees: Any, axis: int) -> Any:
            return jax.tree.map(lambda *arrays: jnp.stack(arrays, axis), *trees)

        runs = [one_direction(*each) for each in enumerate(self.problem.is_reversed)]
        states, steps = zip(*runs, strict=True)
        return stack(states, 1), stack(steps, 3)


@dataclasses.dataclass(frozen=True)
class _Forward(_Pass):
    def launch(self, *operands: jax.Array) -> Arrays:
        given, cell = self._named(operands), self.problem.cell
        y, sums = (self._sequence_type(given.from_input, n) for n in (1, cell.sum_count))
        kept = Kept(sums, (y,) * cell.state_count) if self.is_training else None
        return self._call(_Results(y, given.state, kept), operands)

    def reference(self, *operands: jax.Array) -> Arrays:
        from_input, matrices, flags, biases, state = self._named(operands)
        state, (y, kept) = self._scan(scans.forward, (matrices, biases, state), (flags, from_input))
        return jax.tree.leaves(_Results(y, state, kept if self.is_training else None))


@dataclasses.dataclass(frozen=True)
class _Backward(_Pass):
    is_backward = True

    def launch(self, *operands: jax.Array) -> Arrays:
        given, cell = self._named(operands), self.problem.cell
        own = tuple(
            self._sequence_type(given.dy, len(each.sums)) if is_own else None
            for each, is_own in zip(cell.products, cell.has_own_gradient, strict=True)
        )
        steps = StepGradients(self._sequence_type(given.dy, cell.input_gates), own)
        dbiases = self._sequence_type(given.dstate[0], cell.sum_count, jnp.float32)
        return self._call(_BackwardResults(dbiases, given.dstate, steps), operands)

    def reference(self, *operands: jax.Array) -> Arrays:
        dy, matrices, flags, dstate, kept = self._named(operands)
        dstate, steps = self._scan(scans.backward, (matrices, dstate), (flags, kept, dy))
        cell = self.problem.cell

        def summed(gradients: jax.Array, gates: int) -> list[jax.Array]:
            return jnp.split(gradients.sum(axis=1, dtype=dstate[0].dtype), gates, axis=-1)

        dsums = dict(enumerate(summed(steps.from_input, cell.input_gates)))
        for product, own in zip(cell.products, steps.from_products, strict=True):
            if own is not None:
                dsums = dict(zip(product.sums, summed(own, len(product.sums)), strict=True)) | dsums
        dbiases = jnp.concatenate([dsums[n] for n in range(cell.sum_count)], axis=-1)
        return jax.tree.leaves(_BackwardResults(dbiases.swapaxes(1, 2), dstate, steps))


@dataclasses.dataclass(frozen=True)
class _Recurrence(_Forward, DifferentiableKernel):
    """It keeps nothing unless it is differentiated."""

    is_training = False

    def forward(self, wanted: tuple[bool, ...], *operands: jax.Array) -> tuple[Arrays, Any]:
        given = self._named(operands)
        y, state, kept = _Forward(self.problem).on_trees(given)
        h = scans.operand(self.problem, 0, kept) if self._named(wanted).matrices[0] else None
        return (y, *state), (given.matrices, given.flags, kept.read_by(self.problem.cell), h)

    def backward(self, wanted: tuple[bool, ...], residuals: Any, cotangents: Arrays) -> Gradients:
        (matrices, flags, kept, h), (dy, *dfinal) = residuals, cotangents
        problem, operands = (
            self.problem,
            _BackwardOperands(dy, matrices, flags, tuple(dfinal), kept),
        )
        dbiases, dstate, steps = _Backward(problem).on_trees(operands)

        def of_matrix(k: int) -> jax.Array | None:
            if not self._named(wanted).matrices[k]:
                return None
            dgates = steps.from_input if steps.from_products[k] is None else steps.from_products[k]
            # Explicit sharding won't guess that a sum over the batch is to be replicated.
            sharding = jax.typeof(matrices[k]).sharding
            return jnp.einsum(
                "mtbdg,mtbdh->mdgh",
                resize_units(dgates, problem.hidden, problem.shapes[k].result_units),
                h if k == 0 else scans.operand(problem, k, kept),
                precision=problem.precision,
                out_sharding=sharding if sharding.mesh.explicit_axes else None,
            )

        dfrom_input, dflags = (
            steps.from_input.astype(problem.input_dtype),
            [None] * problem.has_flags,
        )
        dmatrices = map(of_matrix, range(len(matrices)))
        return dfrom_input, *dmatrices, *dflags, dbiases.sum(axis=_BATCH), *dstate
