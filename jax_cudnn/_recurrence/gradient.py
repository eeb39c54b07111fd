"""A recurrence as one differentiable call, made of its two passes and its matrices' gradients."""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp

from jax_cudnn._precision import is_narrow
from jax_cudnn._recurrence import arrays, scans
from jax_cudnn._recurrence.arrays import Array, Sizes
from jax_cudnn._recurrence.passes import (
    BATCH_AXIS,
    Backward,
    BackwardOperands,
    Fixed,
    Forward,
    Operands,
)
from jax_cudnn._recurrence.problem import Problem, Residuals
from jax_cudnn._shapes import resize_units
from jax_cudnn._transforms import DifferentiableKernel
from jax_cudnn._transforms.kernel import Arrays, BatchAxes, Gradients


def run(problem: Problem, operands: Operands) -> tuple[Arrays, Arrays]:
    """The outputs and the final state. All but the inputs and matrices has float32 or more."""
    batch = operands.state[0].shape[BATCH_AXIS]
    inputs = tuple(
        Array(array.dtype, array.shape[-1] // problem.hidden, array.shape[BATCH_AXIS] != batch)
        for array in operands.inputs
    )
    outputs, _, state = Recurrence(problem, inputs).on_trees(operands)
    return outputs, state


@dataclasses.dataclass(frozen=True)
class Recurrence(Forward, DifferentiableKernel):
    """A forward pass that saves no residuals unless it is differentiated."""

    is_training = False

    def for_vmap(self, operands: Arrays, dims: BatchAxes) -> tuple[Self, Arrays]:
        """Widens an input that all the copies read, so that their gradients add up unrounded."""
        operands, inputs, dtype = list(operands), list(self.inputs), self.problem.dtype
        for k, n in enumerate(self.named(range(len(operands))).inputs):
            if dims[n] is None and inputs[k].dtype.itemsize < dtype.itemsize:
                operands[n] = operands[n].astype(dtype)
                inputs[k] = dataclasses.replace(inputs[k], dtype=dtype)
        return Forward.for_vmap(dataclasses.replace(self, inputs=tuple(inputs)), operands, dims)

    def backward_pass(self, moves: Operands) -> Backward:
        dtype, has_stages = self.problem.dtype, bool(self.problem.cell.stages)

        def gradient_of(array: Array, is_wanted: bool) -> Array:
            # It is rounded once: a shared one's after its sum, and a wide one's for the matmuls.
            is_narrower = array.dtype.itemsize < dtype.itemsize and not array.is_shared
            gradient = Array(array.dtype if is_narrower else dtype, array.planes)
            return gradient.only_if(is_wanted or has_stages)

        dinputs = tuple(map(gradient_of, self.inputs, moves.inputs))
        return Backward(self.problem, self.inputs, dinputs, bool(moves.fixed.scalars))

    def forward(self, wanted: tuple[bool, ...], *operands: jax.Array) -> tuple[Arrays, Any]:
        given, moves = self.named(operands), self.named(wanted)
        sequel = self.backward_pass(moves)
        outputs, residuals, state = Forward(self.problem, self.inputs, sequel=sequel).on_trees(
            given
        )
        read = sequel.lists
        if not self.problem.cell.stages:
            residuals = residuals._replace(sums=arrays.as_arrays(given.inputs, read.sums))
        if not any(moves.fixed.matrices):
            residuals = _with_states(residuals, read.old_states)
        clock = None if outputs else arrays.clock(*Sizes.of(operands)[:2])
        return (*outputs, *state), (given.fixed, residuals, clock)

    def backward(self, wanted: tuple[bool, ...], residuals: Any, cotangents: Arrays) -> Gradients:
        (fixed, of_steps, clock), cell, moves = residuals, self.problem.cell, self.named(wanted)
        count, kernel = cell.output_count, self.backward_pass(moves)
        doutputs, dfinal = tuple(cotangents[:count]), tuple(cotangents[count:])
        read = _with_states(of_steps, kernel.lists.old_states)
        steps, dbiases, dconstants, dstate = kernel.on_trees(
            BackwardOperands(clock, doutputs, fixed, read, dfinal)
        )

        def of_input(array: Array, gradient: Any) -> Any:
            if gradient is not None and array.is_shared:
                gradient = gradient.sum(BATCH_AXIS, dstate[0].dtype, keepdims=True)
            return None if gradient is None else gradient.astype(array.dtype)

        dmatrices: Any = (None,) * len(fixed.matrices)
        if any(moves.fixed.matrices):
            dgates = [steps.inputs[0] if own is None else own for own in steps.matmuls]
            found = zip(self._dmatrices(fixed, of_steps, dgates), moves.fixed.matrices, strict=True)
            dmatrices = tuple(gradient if is_wanted else None for gradient, is_wanted in found)
        dscalars = None
        if moves.fixed.scalars:
            shares = jnp.split(steps.scalars, cell.scalar_count, axis=-1)
            dscalars = jnp.stack([part.sum(-1, dtype=fixed.scalars.dtype) for part in shares], -1)
        gradients = Operands(
            None,
            tuple(map(of_input, self.inputs, steps.inputs)),
            Fixed(dmatrices, None, dscalars, dconstants),
            None if dbiases is None else dbiases.sum(axis=BATCH_AXIS),
            dstate,
        )
        layout: Any = jax.tree.structure(moves)
        return tuple(layout.flatten_up_to(gradients))

    def _dmatrices(self, fixed: Fixed, residuals: Residuals, dgates: Arrays) -> Arrays:
        """Takes each matrix's gradient as one matmul, over the rows in the order of the memory."""
        problem, batch = self.problem, dgates[0].shape[BATCH_AXIS]
        inner_batch = arrays.fitting_inner_batch(problem.inner_batch, batch)
        stored = functools.partial(arrays.to_storage, inner_batch=inner_batch)
        constants = None if fixed.constants is None else fixed.constants.swapaxes(1, 2)[:, None]
        given = residuals._replace(sums=residuals.sums[0]), fixed.scalars, constants
        operands = problem.cell.multiplied(scans.point_of(problem, *jax.tree.map(stored, given)))
        rows = "mabcd" if inner_batch else "mabd"  # `einsum` sums in the order of the alphabet.

        def of_matrix(matrix: jax.Array, shape: Any, dgates: jax.Array, operand: jax.Array) -> Any:
            gates, operand_units, result_units = shape
            # Explicit sharding won't guess that a sum over the batch is to be replicated.
            sharding = jax.typeof(matrix).sharding
            sizes = batch, gates * result_units, operand_units
            needs_digits = problem.layer.has_exact_matmuls and is_narrow(*sizes)
            return jnp.einsum(
                f"{rows}g,{rows}h->mdgh",
                resize_units(stored(dgates), problem.hidden, result_units),
                operand[..., :operand_units].astype(problem.dtype),
                precision=jax.lax.Precision.HIGHEST if needs_digits else problem.precision,
                out_sharding=sharding if sharding.mesh.explicit_axes else None,
            )

        return list(map(of_matrix, fixed.matrices, problem.shapes, dgates, operands))


def _with_states(residuals: Residuals, old_states: Any) -> Residuals:
    return residuals._replace(states=arrays.as_arrays(residuals.states, old_states))
