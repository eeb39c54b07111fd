"""A recurrence as one differentiable call, made of its two passes and its matrices' gradients."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jax_cudnn._precision import is_narrow
from jax_cudnn._recurrence import arrays, matrices, scans
from jax_cudnn._recurrence.arrays import Array, Sizes
from jax_cudnn._recurrence.matrices import Product
from jax_cudnn._recurrence.parts import BATCH_AXIS
from jax_cudnn._recurrence.passes import (
    Backward,
    BackwardOperands,
    BackwardResults,
    Fixed,
    Forward,
    Operands,
    Results,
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


class Kept(NamedTuple):
    """What the backward pass is left."""

    fixed: Fixed
    residuals: Residuals
    clock: Any  # if there is no output


@dataclasses.dataclass(frozen=True)
class Recurrence(Forward, DifferentiableKernel):
    """A forward pass that saves no residuals unless it is differentiated."""

    shares_in_part: bool = False  # as in its backward pass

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
        return Backward(
            self.problem, self.inputs, dinputs, bool(moves.fixed.scalars), self.shares_in_part
        )

    def training_pass(self, sequel: Backward | None = None) -> Forward:
        return Forward(self.problem, self.inputs, sequel=sequel)

    def forward(self, wanted: tuple[bool, ...], *operands: jax.Array) -> tuple[Arrays, Any]:
        given, moves = self.named(operands), self.named(wanted)
        results = self.training_pass(self.backward_pass(moves)).on_trees(given)
        kept = self.kept(moves, given, results, Sizes.of(operands))
        return (*results.outputs, *results.state), kept

    def backward(self, wanted: tuple[bool, ...], residuals: Any, cotangents: Arrays) -> Gradients:
        moves, (doutputs, _, dstate) = self.named(wanted), self.named_results(cotangents)
        operands = self.backward_operands(moves, residuals, doutputs, dstate)
        results = self.backward_pass(moves).on_trees(operands)
        dmatrices = matrices.gradients(self.problem, self.products(moves, residuals, results))
        gradients = self.gradients(moves, residuals.fixed, results, dmatrices)
        layout: Any = jax.tree.structure(moves)
        return tuple(layout.flatten_up_to(gradients))

    def kept(self, moves: Operands, given: Operands, results: Results, sizes: Sizes) -> Kept:
        read, residuals = self.backward_pass(moves).lists, results.residuals
        assert residuals is not None
        if not self.problem.cell.stages:
            residuals = residuals._replace(sums=arrays.as_arrays(given.inputs, read.sums))
        if not any(moves.fixed.matrices):
            residuals = _with_states(residuals, read.old_states)
        return Kept(given.fixed, residuals, None if results.outputs else arrays.clock(*sizes[:2]))

    def backward_operands(
        self, moves: Operands, kept: Kept, doutputs: Any, dstate: Any
    ) -> BackwardOperands:
        read = _with_states(kept.residuals, self.backward_pass(moves).lists.old_states)
        return BackwardOperands(kept.clock, doutputs, kept.fixed, read, dstate)

    def gradients(
        self, moves: Operands, fixed: Fixed, results: BackwardResults, dmatrices: Sequence[Any]
    ) -> Operands:
        (steps, dbiases, dconstants, dstate), cell = results, self.problem.cell

        def of_input(array: Array, gradient: Any) -> Any:
            if gradient is not None and array.is_shared:
                gradient = gradient.sum(BATCH_AXIS, dstate[0].dtype, keepdims=True)
            return None if gradient is None else gradient.astype(array.dtype)

        dscalars = None
        if moves.fixed.scalars:
            shares = jnp.split(steps.scalars, cell.scalar_count, axis=-1)
            dscalars = jnp.stack([part.sum(-1, dtype=fixed.scalars.dtype) for part in shares], -1)
        return Operands(
            None,
            tuple(map(of_input, self.inputs, steps.inputs)),
            Fixed(tuple(dmatrices), None, dscalars, dconstants),
            None if dbiases is None else dbiases.sum(axis=BATCH_AXIS),
            dstate,
        )

    def products(self, moves: Operands, kept: Kept, results: BackwardResults) -> list[Any]:
        """What each matrix's gradient is made of, or None if it isn't wanted."""
        (fixed, residuals, _), steps, problem = kept, results.steps, self.problem
        if not any(moves.fixed.matrices):
            return [None] * len(fixed.matrices)
        batch = results.dstate[0].shape[BATCH_AXIS]
        inner_batch = arrays.fitting_inner_batch(problem.inner_batch, batch)
        # The factors are found again over the rows in the order of the memory.
        stored = functools.partial(arrays.to_storage, inner_batch=inner_batch)
        constants = None if fixed.constants is None else fixed.constants.swapaxes(1, 2)[:, None]
        given = residuals._replace(sums=residuals.sums[0]), fixed.scalars, constants
        factors = problem.cell.multiplied(scans.point_of(problem, *jax.tree.map(stored, given)))

        def product(k: int) -> Product:
            gates, operand_units, result_units = problem.shapes[k]
            own = steps.matmuls[k]
            is_all_own = own is not None and own.shape[-1] == gates * problem.hidden
            dgates, last = (own, None) if is_all_own else (steps.inputs[0], own)
            factor = factors[k][..., :operand_units].astype(problem.dtype)
            sizes = batch, gates * result_units, operand_units
            needs_digits = problem.layer.has_exact_matmuls and is_narrow(*sizes)
            return Product(
                fixed.matrices[k],
                resize_units(dgates, problem.hidden, result_units),
                arrays.from_storage(factor, inner_batch),
                jax.lax.Precision.HIGHEST if needs_digits else problem.precision,
                last,
            )

        return [product(k) if flag else None for k, flag in enumerate(moves.fixed.matrices)]


def _with_states(residuals: Residuals, old_states: Any) -> Residuals:
    return residuals._replace(states=arrays.as_arrays(residuals.states, old_states))
