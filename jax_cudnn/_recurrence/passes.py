"""A recurrence's two passes, each a compiled kernel or a scan.

Every array starts with an axis of members, each with weights of its own. The axes are m members,
t steps, b sequences, d directions, h units, and g the units of several gates or sums.
"""

import abc
import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn import _extension
from jax_cudnn._recurrence import arrays, device, scans
from jax_cudnn._recurrence.affine import is_affine
from jax_cudnn._recurrence.arrays import Array, Sizes
from jax_cudnn._recurrence.codegen.emit import emit_cell
from jax_cudnn._recurrence.problem import Problem, Residuals, Runner, StepGradients
from jax_cudnn._select.recurrence import reasons_xla_is_faster
from jax_cudnn._shapes import Size
from jax_cudnn._transforms import Kernel, apply
from jax_cudnn._transforms.kernel import Arrays, BatchAxes
from jax_cudnn._transforms.sharding import vary_alike

BATCH_AXIS = 2


# The handlers take the leaves of these trees, in order. What a cell has none of is None.
class Fixed(NamedTuple):
    """What both passes read."""

    matrices: tuple[Any, ...]  # [m, d, g, h], each as narrow as its matmul
    flags: Any = None  # [m, t, b, d]
    scalars: Any = None  # [m, t, b, d, scalars]
    constants: Any = None  # [m, d, b, g]


class Operands(NamedTuple):
    clock: Any  # [m, t], if there is no input
    inputs: tuple[Any, ...]  # [m, t, b, d, g], or with 1 for b; together they have all input gates
    fixed: Fixed
    biases: Any  # [m, d, g]
    state: tuple[Any, ...]  # [m, d, b, h]


class Results(NamedTuple):
    outputs: tuple[Any, ...]  # [m, t, b, d, h]
    residuals: Residuals | None
    state: tuple[Any, ...]


class BackwardOperands(NamedTuple):
    clock: Any  # if there is no output
    doutputs: tuple[Any, ...]
    fixed: Fixed
    residuals: Residuals
    dstate: tuple[Any, ...]


class BackwardResults(NamedTuple):
    """Nothing is summed over the batch, so per-example gradients are one launch too."""

    steps: StepGradients
    dbiases: Any  # [m, d, b, g]
    dconstants: Any
    dstate: tuple[Any, ...]


class _Kind(enum.Enum):
    """What an operand or a result is, if it is no `Array`."""

    SHARED = enum.auto()  # by all sequences
    PER_SEQUENCE = enum.auto()
    PER_STEP = enum.auto()  # of each sequence

    def if_any(self, count: object) -> "_Kind | None":
        return self if count else None


def _present(listed: Sequence[Array]) -> tuple[Array | None, ...]:
    return tuple(array if array.is_present else None for array in listed)


def _batch_axis(kind: Array | _Kind) -> int | None:
    is_shared = kind.is_shared if isinstance(kind, Array) else kind == _Kind.SHARED
    return None if is_shared else BATCH_AXIS


def _has_own_rows(kind: Array | _Kind) -> bool:
    return not kind.is_shared if isinstance(kind, Array) else kind == _Kind.PER_STEP


class _Lists(NamedTuple):
    """A pass's arrays, in the order of the kernels' `Role`."""

    inputs: Sequence[Array]  # backward, their gradients
    outputs: Sequence[Array]
    sums: Sequence[Array] = ()
    old_states: Sequence[Array] = ()
    matmul_gradients: Sequence[Array] = ()
    scalar_gradients: Sequence[Array] = ()


@dataclasses.dataclass(frozen=True)
class Pass(Kernel):
    problem: Problem
    inputs: tuple[Array, ...]
    # The pass that is likely to follow. Compiling the two at once halves the wait.
    sequel: "Pass | None" = dataclasses.field(default=None, kw_only=True, compare=False, repr=False)

    has_members = True
    is_backward: ClassVar[bool] = False
    is_training: ClassVar[bool] = True

    @property
    @abc.abstractmethod
    def lists(self) -> _Lists: ...

    @abc.abstractmethod
    def _kinds(self) -> tuple[Any, Any]:
        """The trees of the operands and of the results, with an `Array` or a `_Kind` for each."""

    @abc.abstractmethod
    def _inputs_among(self, operands: Any) -> Sequence[Any]:
        """Finds the inputs in a tree of operands, with None for any that the pass doesn't read."""

    def _common_kinds(self) -> tuple[Fixed, Residuals, tuple[_Kind, ...]]:
        cell, lists = self.problem.cell, self.lists
        fixed = Fixed(
            (_Kind.SHARED,) * len(cell.matmuls),
            _Kind.PER_STEP.if_any(self.problem.has_flags),
            _Kind.PER_STEP.if_any(cell.scalar_count),
            _Kind.PER_SEQUENCE.if_any(cell.constant_count),
        )
        totals = _Kind.PER_STEP.if_any(cell.total_count)
        residuals = Residuals(_present(lists.sums), totals, _present(lists.old_states))
        return fixed, residuals, (_Kind.PER_SEQUENCE,) * cell.state_count

    @property
    def operand_axes(self) -> BatchAxes:
        return tuple(map(_batch_axis, jax.tree.leaves(self._kinds()[0])))

    @property
    def result_axes(self) -> BatchAxes:
        return tuple(map(_batch_axis, jax.tree.leaves(self._kinds()[1])))

    def named(self, operands: Any) -> Any:
        return jax.tree.unflatten(jax.tree.structure(self._kinds()[0]), operands)

    def on_trees(self, operands: Any) -> Any:
        results = apply(self, *jax.tree.leaves(operands))
        return jax.tree.unflatten(jax.tree.structure(self._kinds()[1]), results)

    def for_vmap(self, operands: Arrays, dims: BatchAxes) -> tuple[Self, Arrays]:
        """An input that is mapped stops being shared, and a lone sequence's that isn't starts."""
        operands, inputs = list(operands), list(self.inputs)

        def batch_axis(dim: int | None) -> int:
            return BATCH_AXIS + (dim is not None and dim <= BATCH_AXIS)

        batch = operands[-1].shape[batch_axis(dims[-1])]
        for k, n in enumerate(self._inputs_among(self.named(range(len(operands))))):
            if n is None:
                continue
            if dims[n] is not None and inputs[k].is_shared:
                operands[n] = jnp.repeat(operands[n], batch, batch_axis(dims[n]))
            is_shared = dims[n] is None and (inputs[k].is_shared or batch == 1)
            inputs[k] = dataclasses.replace(inputs[k], is_shared=is_shared)
        return dataclasses.replace(self, inputs=tuple(inputs)), operands

    def runs_as_reference(self, *types: Any) -> bool:
        problem, (members, steps, batch, directions) = self.problem, Sizes.of(types)
        if problem.runner != Runner.FASTER or not problem.cell.matmuls:
            return False
        sizes = steps, members * directions, batch
        kind = problem.layer, problem.dtype, problem.precision
        return any(reasons_xla_is_faster(*kind, *sizes, self.is_training))

    def prepare(self, *types: Any) -> None:
        members, _, batch, _ = Sizes.of(types)
        passes = (self, self.sequel) if self.sequel else (self,)
        device.compile_ahead([kernel.attributes(batch) for kernel in passes], members, batch)

    def attributes(self, batch: Size) -> dict[str, Any]:
        problem, cell = self.problem, self.problem.cell
        counts = {
            "directions": len(problem.is_reversed),
            "hidden": problem.hidden,
            "inner_batch": arrays.fitting_inner_batch(problem.inner_batch, batch),
            "sums": cell.sum_count,
            "biases": cell.bias_count,
            "states": cell.state_count,
            "outputs": cell.output_count,
            "scalars": cell.scalar_count,
            "constants": cell.constant_count,
            "totals": cell.total_count,
            "reductions": cell.reduction_shape.stages,
            "reduction_size": cell.reduction_shape.size,
            "matmuls": len(cell.matmuls),
        }
        for k, shape in enumerate(problem.shapes):
            counts |= {f"{name}_{k}": size for name, size in shape._asdict().items()}
        fields = [
            (role, arrays.DTYPES.index(a.dtype), a.planes, a.is_shared, a.is_present)
            for role, listed in enumerate(self.lists)
            for a in listed
        ]
        return {name: np.int64(count) for name, count in counts.items()} | {
            "arrays": np.array(fields, np.int64).ravel(),
            "cell_name": cell.name,
            "cell_source": emit_cell(cell).source,
            "dtype": problem.dtype.name,
            "is_affine": is_affine(cell),
            "has_exact_matmuls": problem.layer.has_exact_matmuls,
            "is_backward": self.is_backward,
            "is_training": self.is_training,
            "starts_reversed": problem.is_reversed[0],
            "has_skips": problem.has_skips,
            "has_resets": problem.has_resets,
            "tiling": problem.tiling or "",
        }

    def _launch(self, handler: str, operands: Arrays, others: Sequence[Any]) -> Arrays:
        """Calls a handler. `others` has the type of each result that has no steps."""
        members, steps, batch, directions = Sizes.of(operands)
        inner = arrays.fitting_inner_batch(self.problem.inner_batch, batch)
        rows = (batch // inner, steps, inner) if inner else (steps, batch)
        operand_kinds, result_kinds = map(jax.tree.leaves, self._kinds())
        rest = iter(jax.tree.leaves(others))

        def stored_type(kind: Array | _Kind) -> Any:
            if kind == _Kind.PER_SEQUENCE:
                return next(rest)
            if isinstance(kind, Array):
                shape = members, *rows, directions, kind.planes * self.problem.hidden
                return jax.ShapeDtypeStruct(shape, kind.dtype)
            totals = members, *rows, directions, self.problem.cell.total_count
            return jax.ShapeDtypeStruct(totals, jnp.float32)

        def moved(move: Any, values: Arrays, kinds: Sequence[Array | _Kind]) -> Arrays:
            pairs = zip(values, kinds, strict=True)
            return [move(value, inner) if _has_own_rows(kind) else value for value, kind in pairs]

        mail = device.mail_type(self.problem, self.is_backward, members * directions, batch)
        *results, _ = _extension.call(
            handler,
            [*map(stored_type, result_kinds), mail],
            *moved(arrays.to_storage, operands, operand_kinds),
            **self.attributes(batch),
        )
        return moved(arrays.from_storage, results, result_kinds)

    def _joined(self, values: Sequence[Any], listed: Sequence[Array], operands: Arrays) -> Any:
        plane = jax.ShapeDtypeStruct((*Sizes.of(operands), self.problem.hidden), self.problem.dtype)
        # Under `shard_map`, the gradient at zeros that don't vary would be summed over devices.
        return vary_alike((arrays.side_by_side(values, listed, plane), operands[-1]))[0]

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

    @property
    def _own_sums(self) -> list[Array]:
        """The sums as a residual. Without a stage they are just the inputs, which need no copy."""
        count = self.problem.cell.bias_count
        return [Array(self.problem.dtype, count)] if count else []


@dataclasses.dataclass(frozen=True)
class Forward(Pass):
    @property
    def lists(self) -> _Lists:
        keeps = emit_cell(self.problem.cell).keeps_state
        states = [Array(self.problem.dtype).only_if(flag and self.is_training) for flag in keeps]
        sums = self._own_sums if self.is_training else ()
        return _Lists(self.inputs, self.problem.outputs, sums, states)

    def _kinds(self) -> tuple[Any, Any]:
        fixed, residuals, state = self._common_kinds()
        biases = _Kind.SHARED.if_any(self.problem.cell.bias_count)
        return (
            Operands(_Kind.SHARED.if_any(not self.inputs), self.inputs, fixed, biases, state),
            Results(self.problem.outputs, residuals if self.is_training else None, state),
        )

    def _inputs_among(self, operands: Any) -> Sequence[Any]:
        return operands.inputs

    def launch(self, *operands: jax.Array) -> Arrays:
        return self._launch("fused_forward", operands, self.named(operands).state)

    def reference(self, *operands: jax.Array) -> Arrays:
        _, inputs, (matrices, flags, scalars, constants), biases, state = self.named(operands)
        sequences = flags, scalars, self._joined(inputs, self.inputs, operands)
        scan = functools.partial(scans.forward, is_training=self.is_training)
        state, (outputs, found) = self._scan(scan, (matrices, biases, constants, state), sequences)
        states = arrays.as_arrays(found.states, self.lists.old_states)
        residuals = found._replace(states=states) if self.is_training else None
        outputs = arrays.as_arrays(outputs, self.problem.outputs)
        return jax.tree.leaves(Results(outputs, residuals, state))


@dataclasses.dataclass(frozen=True)
class Backward(Pass):
    dinputs: tuple[Array, ...]
    finds_dscalars: bool

    is_backward = True

    @property
    def has_own_gradient(self) -> tuple[bool, ...]:
        """For each matmul, whether it needs another array than the first input's gradient."""
        is_whole = self.dinputs == (Array(self.problem.dtype, self.problem.cell.input_gates),)
        return tuple(flag or not is_whole for flag in self.problem.cell.has_own_gradient)

    @property
    def lists(self) -> _Lists:
        cell, dtype = self.problem.cell, self.problem.dtype
        emitted, first, inputs = emit_cell(cell), 0, []
        for array in self.inputs:
            inputs.append(array.only_if(any(emitted.reads_sum[first : first + array.planes])))
            first += array.planes
        pairs = zip(cell.matmuls, self.has_own_gradient, strict=True)
        return _Lists(
            self.dinputs,
            self.problem.outputs,
            self._own_sums if cell.stages else inputs,
            list(map(Array(dtype).only_if, emitted.reads_state)),
            [Array(dtype, len(stage.sums)).only_if(is_own) for stage, is_own in pairs],
            [Array(dtype, cell.scalar_count)] if self.finds_dscalars else [],
        )

    def _kinds(self) -> tuple[Any, Any]:
        cell, lists, (fixed, residuals, state) = self.problem.cell, self.lists, self._common_kinds()
        dscalars = lists.scalar_gradients[0] if self.finds_dscalars else None
        steps = StepGradients(_present(lists.inputs), _present(lists.matmul_gradients), dscalars)
        dbiases = _Kind.PER_SEQUENCE.if_any(cell.bias_count)
        clock = _Kind.SHARED.if_any(not cell.output_count)
        return (
            BackwardOperands(clock, self.problem.outputs, fixed, residuals, state),
            BackwardResults(steps, dbiases, fixed.constants, state),
        )

    def _inputs_among(self, operands: Any) -> Sequence[Any]:
        return () if self.problem.cell.stages else operands.residuals.sums

    def launch(self, *operands: jax.Array) -> Arrays:
        given, width = self.named(operands), self.problem.cell.bias_count * self.problem.hidden
        dbiases = jax.ShapeDtypeStruct((*given.dstate[0].shape[:-1], width), jnp.float32)
        others = dbiases if width else None, given.fixed.constants, given.dstate
        return self._launch("fused_backward", operands, others)

    def reference(self, *operands: jax.Array) -> Arrays:
        _, doutputs, (matrices, flags, scalars, constants), residuals, dstate = self.named(operands)
        lists = self.lists
        residuals = residuals._replace(sums=self._joined(residuals.sums, lists.sums, operands))
        fixed, sequences = (matrices, constants, dstate), (flags, scalars, residuals, doutputs)
        scan = functools.partial(scans.backward, has_own_gradient=self.has_own_gradient)
        (dstate, dconstants), steps = self._scan(scan, fixed, sequences)
        dbiases = self._dbiases(steps, dstate[0]) if self.problem.cell.bias_count else None
        dinputs = arrays.apart(steps.inputs, self.dinputs, self.problem.hidden)
        steps = StepGradients(
            dinputs, steps.matmuls, steps.scalars if self.finds_dscalars else None
        )
        return jax.tree.leaves(BackwardResults(steps, dbiases, dconstants, dstate))

    def _dbiases(self, steps: StepGradients, like: jax.Array) -> jax.Array:
        """Sums the biases' gradients. A sum that is only a residual has no bias, and gets 0."""
        cell, dsums = self.problem.cell, dict[int, jax.Array]()
        targets = range(cell.input_gates), *(stage.sums for stage in cell.matmuls)
        for sums, gradients in zip(targets, (steps.inputs, *steps.matmuls), strict=True):
            if gradients is not None:
                gates = jnp.split(gradients.sum(axis=1, dtype=like.dtype), len(sums), axis=-1)
                dsums = dict(zip(sums, gates, strict=True)) | dsums
        zeros = jnp.zeros_like(like.swapaxes(1, 2))
        planes = [dsums.get(n, zeros) for n in range(cell.sum_count)]
        return jnp.concatenate(planes, axis=-1).swapaxes(1, 2)
