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
from jax_cudnn._precision import is_narrow
from jax_cudnn._recurrence import device, scans
from jax_cudnn._recurrence.affine import is_affine
from jax_cudnn._recurrence.codegen.emit import emit_cell
from jax_cudnn._recurrence.problem import Problem, Residuals, Runner, StepGradients
from jax_cudnn._select.recurrence import reasons_xla_is_faster
from jax_cudnn._shapes import resize_units
from jax_cudnn._transforms import DifferentiableKernel, Kernel, apply
from jax_cudnn._transforms.kernel import Arrays, BatchAxes, Gradients

_BATCH, _SHARED = 2, -1  # the axis of b in an array, and the mark of one that has none


# The handlers take the leaves of these trees, in order. What a cell has none of is None.
class Operands(NamedTuple):
    from_input: Any  # [m, t, b, d, g]
    matrices: tuple[Any, ...]  # [m, d, g, h], each as narrow as its matmul
    flags: Any  # [m, t, b, d]
    biases: Any  # [m, d, g], one for each sum, if the cell has a stage
    state: tuple[Any, ...]  # [m, d, b, h]
    scalars: Any = None  # [m, t, b, d, scalars]
    constants: Any = None  # [m, d, b, g]


class _Results(NamedTuple):
    outputs: tuple[Any, ...]  # [m, t, b, d, h]
    state: tuple[Any, ...]
    residuals: Residuals | None


class _BackwardOperands(NamedTuple):
    doutputs: tuple[Any, ...]
    matrices: tuple[Any, ...]
    flags: Any
    dstate: tuple[Any, ...]
    scalars: Any
    constants: Any
    residuals: Residuals


class _BackwardResults(NamedTuple):
    """Nothing is summed over the batch, so per-example gradients are one launch too."""

    dbiases: Any  # [m, d, b, g]
    dstate: tuple[Any, ...]
    dconstants: Any
    steps: StepGradients


def run(problem: Problem, operands: Operands) -> tuple[tuple[jax.Array, ...], ...]:
    """The outputs and the final state. All but the input and matrices has float32 or more."""
    return _Recurrence(problem).on_trees(operands)[:2]


def _if_any(count: Any, axis: int = _BATCH) -> int | None:
    return axis if count else None


def _only(wanted: tuple[bool, ...], values: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(
        value if is_wanted else None for value, is_wanted in zip(values, wanted, strict=True)
    )


def _as_bits(flags: tuple[bool | None, ...]) -> int:
    return sum(bool(flag) << n for n, flag in enumerate(flags))


@dataclasses.dataclass(frozen=True)
class _Pass(Kernel):
    problem: Problem
    finds_dscalars: bool = False

    has_members = True
    is_backward: ClassVar[bool] = False
    is_training: ClassVar[bool] = True

    def _axes(self) -> tuple[Any, Any]:
        """The trees of the operands and of the results, with each array's batch axis."""
        problem, cell = self.problem, self.problem.cell
        matrices, flags = (_SHARED,) * len(cell.matmuls), _if_any(problem.has_flags)
        state, outputs = (_BATCH,) * cell.state_count, (_BATCH,) * cell.output_count
        scalars, constants, totals = map(
            _if_any, (cell.scalar_count, cell.constant_count, cell.total_count)
        )
        if not self.is_backward:
            residuals = (
                Residuals(_if_any(cell.stages), totals, self._residual_states(state))
                if self.is_training
                else None
            )
            biases = _if_any(cell.stages, _SHARED)
            operands = Operands(_BATCH, matrices, flags, biases, state, scalars, constants)
            return operands, _Results(outputs, state, residuals)
        own = tuple(map(_if_any, cell.has_own_gradient))
        steps = StepGradients(_BATCH, own, _if_any(self.finds_dscalars))
        residuals = Residuals(_BATCH, totals, self._residual_states(state))
        return (
            _BackwardOperands(outputs, matrices, flags, state, scalars, constants, residuals),
            _BackwardResults(_if_any(cell.stages), state, constants, steps),
        )

    @property
    def operand_axes(self) -> BatchAxes:
        return tuple(None if axis == _SHARED else axis for axis in jax.tree.leaves(self._axes()[0]))

    @property
    def result_axes(self) -> BatchAxes:
        return tuple(jax.tree.leaves(self._axes()[1]))

    def _residual_states(self, states: tuple[Any, ...]) -> tuple[Any, ...]:
        """Puts None for each old state that this pass doesn't write or read as a residual."""
        emitted = emit_cell(self.problem.cell)
        return _only(emitted.reads_state if self.is_backward else emitted.keeps_state, states)

    def _named(self, operands: Any) -> Any:
        return jax.tree.unflatten(jax.tree.structure(self._axes()[0]), operands)

    def on_trees(self, operands: Any) -> Any:
        results = apply(self, *jax.tree.leaves(operands))
        return jax.tree.unflatten(jax.tree.structure(self._axes()[1]), results)

    def runs_as_reference(self, *types: Any) -> bool:
        problem, (members, steps, batch, directions, _) = self.problem, types[0].shape
        if problem.runner != Runner.FASTER or not problem.cell.matmuls:
            return problem.runner == Runner.SCANS
        sizes = steps, members * directions, batch
        kind = problem.layer, problem.dtype, problem.precision
        return any(reasons_xla_is_faster(*kind, *sizes, self.is_training))

    def prepare(self, *types: Any) -> None:
        members, _, batch, *_ = types[0].shape
        device.compile_ahead(self.attributes(), members, batch)

    def attributes(self) -> dict[str, Any]:
        problem, cell = self.problem, self.problem.cell
        emitted, (reductions, reduction_size) = emit_cell(cell), cell.reduction_shape
        counts = {
            "directions": len(problem.is_reversed),
            "hidden": problem.hidden,
            "input_gates": cell.input_gates,
            "sums": cell.sum_count,
            "states": cell.state_count,
            "kept_states": _as_bits(self._residual_states((True,) * cell.state_count)),
            "outputs": cell.output_count,
            "scalars": cell.scalar_count,
            "constants": cell.constant_count,
            "totals": cell.total_count,
            "reductions": reductions,
            "reduction_size": reduction_size,
            "products": len(cell.matmuls),
            "own_gradients": _as_bits(cell.has_own_gradient),
        }
        for k, shape in enumerate(problem.shapes):
            counts |= {f"{name}_{k}": size for name, size in shape._asdict().items()}
        return {name: np.int64(count) for name, count in counts.items()} | {
            "cell_name": cell.name,
            "cell_source": emitted.source,
            "dtype": problem.dtype.name,
            "input_dtype": problem.input_dtype.name,
            "is_affine": is_affine(cell),
            "has_exact_products": problem.layer.has_exact_matmuls,
            "is_backward": self.is_backward,
            "is_training": self.is_training,
            "finds_dscalars": self.finds_dscalars,
            "starts_reversed": problem.is_reversed[0],
            "has_skips": problem.has_skips,
            "has_resets": problem.has_resets,
            "tiling": problem.tiling or "",
        }

    def _sequence_type(self, like: jax.Array, planes: int, dtype: Any = None) -> Any:
        shape = (*like.shape[:-1], planes * self.problem.hidden)
        return jax.ShapeDtypeStruct(shape, dtype or self.problem.dtype) if planes else None

    def _call(self, results: Any, operands: Arrays) -> Arrays:
        handler = "fused_backward" if self.is_backward else "fused_forward"
        members, _, batch, directions, _ = operands[0].shape
        mail = device.mail_type(self.problem, self.is_backward, members * directions, batch)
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

        runs = [one_direction(*direction) for direction in enumerate(self.problem.is_reversed)]
        states, steps = zip(*runs, strict=True)
        return stack(states, 1), stack(steps, 3)


@dataclasses.dataclass(frozen=True)
class _Forward(_Pass):
    def launch(self, *operands: jax.Array) -> Arrays:
        given, cell = self._named(operands), self.problem.cell
        y = self._sequence_type(given.from_input, 1)
        sums = self._sequence_type(y, cell.sum_count if cell.stages else 0)
        totals = jax.ShapeDtypeStruct((*y.shape[:-1], cell.total_count), jnp.float32)
        residuals = Residuals(
            sums,
            totals if cell.total_count else None,
            self._residual_states((y,) * cell.state_count),
        )
        results = _Results(
            (y,) * cell.output_count, given.state, residuals if self.is_training else None
        )
        return self._call(results, operands)

    def reference(self, *operands: jax.Array) -> Arrays:
        from_input, matrices, flags, biases, state, scalars, constants = self._named(operands)
        fixed, sequences = (matrices, biases, constants, state), (flags, scalars, from_input)
        scan = functools.partial(scans.forward, is_training=self.is_training)
        state, (outputs, residuals) = self._scan(scan, fixed, sequences)
        residuals = residuals._replace(states=self._residual_states(residuals.states))
        return jax.tree.leaves(_Results(outputs, state, residuals if self.is_training else None))


@dataclasses.dataclass(frozen=True)
class _Backward(_Pass):
    is_backward = True

    def launch(self, *operands: jax.Array) -> Arrays:
        given, cell = self._named(operands), self.problem.cell
        planes = functools.partial(self._sequence_type, given.doutputs[0])
        own = _only(cell.has_own_gradient, tuple(planes(len(stage.sums)) for stage in cell.matmuls))
        dscalars = planes(cell.scalar_count * self.finds_dscalars)
        steps = StepGradients(planes(cell.input_gates), own, dscalars)
        biases = cell.sum_count if cell.stages else 0
        dbiases = self._sequence_type(given.dstate[0], biases, jnp.float32)
        return self._call(_BackwardResults(dbiases, given.dstate, given.constants, steps), operands)

    def reference(self, *operands: jax.Array) -> Arrays:
        doutputs, matrices, flags, dstate, scalars, constants, residuals = self._named(operands)
        fixed, sequences = (matrices, constants, dstate), (flags, scalars, residuals, doutputs)
        (dstate, dconstants), steps = self._scan(scans.backward, fixed, sequences)
        steps = steps._replace(scalars=steps.scalars if self.finds_dscalars else None)
        dbiases = self._dbiases(steps, dstate[0].dtype) if self.problem.cell.stages else None
        return jax.tree.leaves(_BackwardResults(dbiases, dstate, dconstants, steps))

    def _dbiases(self, steps: StepGradients, dtype: Any) -> jax.Array:
        """Sums the biases' gradients. A sum that is only a residual has no bias, and gets 0."""
        cell, dsums = self.problem.cell, dict[int, jax.Array]()
        targets = range(cell.input_gates), *(stage.sums for stage in cell.matmuls)
        for sums, gradients in zip(targets, (steps.from_input, *steps.from_matmuls), strict=True):
            if gradients is not None:
                gates = jnp.split(gradients.sum(axis=1, dtype=dtype), len(sums), axis=-1)
                dsums = dict(zip(sums, gates, strict=True)) | dsums
        planes = [dsums.get(n, jnp.zeros_like(dsums[0])) for n in range(cell.sum_count)]
        return jnp.concatenate(planes, axis=-1).swapaxes(1, 2)


@dataclasses.dataclass(frozen=True)
class _Recurrence(_Forward, DifferentiableKernel):
    """A forward pass that saves no residuals unless it is differentiated."""

    is_training = False

    def forward(self, wanted: tuple[bool, ...], *operands: jax.Array) -> tuple[Arrays, Any]:
        given, cell = self._named(operands), self.problem.cell
        outputs, state, residuals = _Forward(self.problem).on_trees(given)
        if not cell.stages:
            residuals = residuals._replace(sums=given.from_input)
        if not any(self._named(wanted).matrices):
            residuals = residuals._replace(
                states=_only(emit_cell(cell).reads_state, residuals.states)
            )
        fixed = given.matrices, given.flags, given.scalars, given.constants
        return (*outputs, *state), (*fixed, residuals)

    def backward(self, wanted: tuple[bool, ...], residuals: Any, cotangents: Arrays) -> Gradients:
        matrices, flags, scalars, constants, of_steps = residuals
        problem, cell, moves = self.problem, self.problem.cell, self._named(wanted)
        count = cell.output_count
        doutputs, dfinal = tuple(cotangents[:count]), tuple(cotangents[count:])
        read = of_steps._replace(states=_only(emit_cell(cell).reads_state, of_steps.states))
        dbiases, dstate, dconstants, steps = _Backward(problem, bool(moves.scalars)).on_trees(
            _BackwardOperands(doutputs, matrices, flags, dfinal, scalars, constants, read)
        )

        def of_matrix(k: int, operand: jax.Array) -> jax.Array:
            dgates = steps.from_input if steps.from_matmuls[k] is None else steps.from_matmuls[k]
            gates, operand_units, result_units = problem.shapes[k]
            # Explicit sharding won't guess that a sum over the batch is to be replicated.
            sharding = jax.typeof(matrices[k]).sharding
            sizes = operand.shape[_BATCH], gates * result_units, operand_units
            needs_digits = problem.layer.has_exact_matmuls and is_narrow(*sizes)
            return jnp.einsum(
                "mtbdg,mtbdh->mdgh",
                resize_units(dgates, problem.hidden, result_units),
                operand[..., :operand_units].astype(problem.dtype),
                precision=jax.lax.Precision.HIGHEST if needs_digits else problem.precision,
                out_sharding=sharding if sharding.mesh.explicit_axes else None,
            )

        dmatrices: list[Any] = [None] * len(matrices)
        if any(moves.matrices):
            at_each_step = None if constants is None else constants.swapaxes(1, 2)[:, None]
            operands = cell.multiplied(scans.point_of(problem, of_steps, scalars, at_each_step))
            dmatrices = [of_matrix(*pair) for pair in enumerate(operands)]
        dscalars = None
        if moves.scalars:
            shares = jnp.split(steps.scalars, cell.scalar_count, axis=-1)
            dscalars = jnp.stack([share.sum(-1, dtype=scalars.dtype) for share in shares], axis=-1)
        gradients = Operands(
            steps.from_input.astype(problem.input_dtype),
            _only(moves.matrices, tuple(dmatrices)),
            None,
            None if dbiases is None else dbiases.sum(axis=_BATCH),
            dstate,
            dscalars,
            dconstants,
        )
        layout: Any = jax.tree.structure(moves)
        return tuple(layout.flatten_up_to(gradients))
