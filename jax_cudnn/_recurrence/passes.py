"""A recurrence's two passes, each a compiled kernel or a scan. `parts.py` names the axes."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn._recurrence import arrays, device, scans
from jax_cudnn._recurrence.affine import is_affine
from jax_cudnn._recurrence.arrays import Array, Sizes
from jax_cudnn._recurrence.codegen.emit import emit_cell
from jax_cudnn._recurrence.parts import BATCH_AXIS, Kind, Link
from jax_cudnn._recurrence.problem import Residuals, Runner, StepGradients
from jax_cudnn._select.recurrence import pass_microseconds, reasons_xla_is_faster
from jax_cudnn._shapes import Size
from jax_cudnn._transforms.kernel import Arrays, BatchAxes
from jax_cudnn._transforms.sharding import vary_alike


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


def _present(listed: Sequence[Array]) -> tuple[Array | None, ...]:
    return tuple(array if array.is_present else None for array in listed)


class _Lists(NamedTuple):
    """A pass's arrays, in the order of the kernels' `Role`."""

    inputs: Sequence[Array]  # backward, their gradients
    outputs: Sequence[Array]
    sums: Sequence[Array] = ()
    old_states: Sequence[Array] = ()
    matmul_gradients: Sequence[Array] = ()
    scalar_gradients: Sequence[Array] = ()


@dataclasses.dataclass(frozen=True)
class Pass(Link):
    inputs: tuple[Array, ...]

    is_backward: ClassVar[bool] = False
    is_training: ClassVar[bool] = True

    @property
    @abc.abstractmethod
    def lists(self) -> _Lists: ...

    @abc.abstractmethod
    def _inputs_among(self, operands: Any) -> Sequence[Any]:
        """Finds the inputs in a tree of operands, with None for any that the pass doesn't read."""

    def _common_kinds(self) -> tuple[Fixed, Residuals, tuple[Kind, ...]]:
        cell, lists = self.problem.cell, self.lists
        fixed = Fixed(
            (Kind.SHARED,) * len(cell.matmuls),
            Kind.PER_STEP.if_any(self.problem.has_flags),
            Kind.PER_STEP.if_any(cell.scalar_count),
            Kind.PER_SEQUENCE.if_any(cell.constant_count),
        )
        totals = Kind.PER_STEP.if_any(cell.total_count)
        residuals = Residuals(_present(lists.sums), totals, _present(lists.old_states))
        return fixed, residuals, (Kind.PER_SEQUENCE,) * cell.state_count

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

    def sizes(self, operands: Sequence[Any]) -> Sizes:
        return Sizes.of(operands)

    def microseconds(self, sizes: Sizes, copies: int) -> float:
        return pass_microseconds(self.problem, sizes, copies)

    def is_slower_than_reference(self, sizes: Sizes) -> bool:
        problem, (members, steps, batch, directions) = self.problem, sizes
        if problem.runner != Runner.FASTER or not problem.cell.matmuls:
            return False
        kind, work = (
            (problem.layer, problem.dtype, problem.precision),
            (members * directions, batch),
        )
        return any(reasons_xla_is_faster(*kind, steps, *work, self.is_training))

    def sources(self, sizes: Sizes, limits: Any) -> list[str]:
        return [device.source(self.attributes(sizes.batch), limits, sizes)]

    def attributes(self, batch: Size) -> dict[str, Any]:
        problem, cell = self.problem, self.problem.cell
        counts = {
            "directions": len(problem.is_reversed),
            "hidden": problem.hidden,
            "inner_batch": arrays.fitting_inner_batch(problem.inner_batch, batch),
            "feed_inputs": 0,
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

    def launch(self, *operands: jax.Array) -> Arrays:
        sizes = Sizes.of(operands)
        attributes = self.attributes(sizes.batch)
        mail = device.mail_type(self.problem, attributes, sizes)
        handler = "fused_backward" if self.is_backward else "fused_forward"
        return self.call(handler, operands, mail, **attributes)

    def result_types(self, sizes: Sizes) -> Sequence[Any]:
        cell, hidden = self.problem.cell, self.problem.hidden
        summed = filter(None, (cell.bias_count, cell.constant_count) if self.is_backward else ())
        planes = iter((*summed, *[1] * cell.state_count))

        def type_of(kind: Array | Kind) -> Any:
            if isinstance(kind, Array):
                return jax.ShapeDtypeStruct((*sizes, kind.planes * hidden), kind.dtype)
            if kind == Kind.PER_STEP:
                return jax.ShapeDtypeStruct((*sizes, cell.total_count), jnp.float32)
            shape = sizes.members, sizes.directions, sizes.batch, next(planes) * hidden
            return jax.ShapeDtypeStruct(shape, jnp.float32)

        return list(map(type_of, jax.tree.leaves(self.kinds()[1])))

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

    def kinds(self) -> tuple[Any, Any]:
        fixed, residuals, state = self._common_kinds()
        biases = Kind.SHARED.if_any(self.problem.cell.bias_count)
        return (
            Operands(Kind.SHARED.if_any(not self.inputs), self.inputs, fixed, biases, state),
            Results(self.problem.outputs, residuals if self.is_training else None, state),
        )

    def _inputs_among(self, operands: Any) -> Sequence[Any]:
        return operands.inputs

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
    # Whether a matmul that adds to most of the input's sums takes their gradients from there.
    shares_in_part: bool = False

    is_backward = True

    @property
    def own_gates(self) -> tuple[int, ...]:
        """For each matmul, how many of its last gates the first input's gradient doesn't serve."""
        cell, every = self.problem.cell, tuple(range(self.problem.cell.input_gates))

        def shared(sums: tuple[int, ...]) -> int:
            if self.dinputs != (Array(self.problem.dtype, len(every)),) or len(sums) != len(every):
                return 0
            alike = max(n for n in range(len(sums) + 1) if sums[:n] == every[:n])
            return alike if sums == every or (self.shares_in_part and 2 * alike > len(sums)) else 0

        return tuple(len(stage.sums) - shared(stage.sums) for stage in cell.matmuls)

    @property
    def lists(self) -> _Lists:
        cell, dtype = self.problem.cell, self.problem.dtype
        emitted, first, inputs = emit_cell(cell), 0, []
        for array in self.inputs:
            inputs.append(array.only_if(any(emitted.reads_sum[first : first + array.planes])))
            first += array.planes
        dmatmuls = [
            array
            for stage, own in zip(cell.matmuls, self.own_gates, strict=True)
            for array in (Array(dtype, len(stage.sums) - own, is_present=False), Array(dtype, own))
            if array.planes
        ]
        return _Lists(
            self.dinputs,
            self.problem.outputs,
            self._own_sums if cell.stages else inputs,
            list(map(Array(dtype).only_if, emitted.reads_state)),
            dmatmuls,
            [Array(dtype, cell.scalar_count)] if self.finds_dscalars else [],
        )

    def kinds(self) -> tuple[Any, Any]:
        cell, lists, (fixed, residuals, state) = self.problem.cell, self.lists, self._common_kinds()
        dscalars = lists.scalar_gradients[0] if self.finds_dscalars else None
        dmatmuls = tuple(Array(self.problem.dtype, n) if n else None for n in self.own_gates)
        steps = StepGradients(_present(lists.inputs), dmatmuls, dscalars)
        dbiases = Kind.PER_SEQUENCE.if_any(cell.bias_count)
        clock = Kind.SHARED.if_any(not cell.output_count)
        return (
            BackwardOperands(clock, self.problem.outputs, fixed, residuals, state),
            BackwardResults(steps, dbiases, fixed.constants, state),
        )

    def _inputs_among(self, operands: Any) -> Sequence[Any]:
        return () if self.problem.cell.stages else operands.residuals.sums

    def reference(self, *operands: jax.Array) -> Arrays:
        _, doutputs, (matrices, flags, scalars, constants), residuals, dstate = self.named(operands)
        lists = self.lists
        residuals = residuals._replace(sums=self._joined(residuals.sums, lists.sums, operands))
        fixed, sequences = (matrices, constants, dstate), (flags, scalars, residuals, doutputs)
        scan = functools.partial(scans.backward, own_gates=self.own_gates)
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
        pairs = zip(cell.matmuls, self.own_gates, strict=True)
        targets = range(cell.input_gates), *(stage.sums[-own:] for stage, own in pairs)
        for sums, gradients in zip(targets, (steps.inputs, *steps.matmuls), strict=True):
            if gradients is not None:
                gates = jnp.split(gradients.sum(axis=1, dtype=like.dtype), len(sums), axis=-1)
                dsums = dict(zip(sums, gates, strict=True)) | dsums
        zeros = jnp.zeros_like(like.swapaxes(1, 2))
        planes = [dsums.get(n, zeros) for n in range(cell.sum_count)]
        return jnp.concatenate(planes, axis=-1).swapaxes(1, 2)
