"""The three raw cuDNN calls on a dense stack: inference, and training's two passes."""

import dataclasses
import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import max_dim, min_dim

from jax_cudnn import _extension
from jax_cudnn._arguments import MAX_SIZE
from jax_cudnn._rnn import loop, xla
from jax_cudnn._rnn.cudnn.accuracy import is_named
from jax_cudnn._rnn.problem import Inputs, Problem
from jax_cudnn._rnn.weights import unflatten
from jax_cudnn._shapes import Size, is_symbolic
from jax_cudnn._transforms import DifferentiableKernel, Kernel, apply, mapping
from jax_cudnn._transforms.kernel import Arrays, BatchAxes, Function, Gradients
from jax_cudnn._tuning import tuning_attributes

ALGORITHMS = ("standard", "persist_static", "persist_small_h", "persist_dynamic")

# The vectors of the hidden size that cuDNN saves for each step, layer and direction.
_SAVED_VECTORS = {"lstm": 5, "gru": 6, "rnn": 1}

# cuDNN adds up a bias's gradient in long float32 runs. Over 2^30 positions, one came out 6% short.
_MOST_POSITIONS = 2**26


def largest_batch(problem: Problem, steps: Size) -> Size:
    """The most sequences for which cuDNN's 32-bit indices hold, and its sums stay accurate.

    The indices run over one step's gates and saved vectors, over a whole state, and over the steps
    of all sequences. In a persistent algorithm they run over all steps' gates. `problem.cc` checks
    them too.
    """
    sizes = problem.architecture
    ways, layers = len(sizes.directions), sizes.num_layers
    if problem.tuning.algorithm in ALGORITHMS[1:]:
        per_direction = 8 * sizes.hidden_size * layers * steps
    else:
        per_direction = max_dim(sizes.hidden_size * max(8, layers), layers * steps)
    return max_dim(
        min_dim(MAX_SIZE // (ways * per_direction), _MOST_POSITIONS // max_dim(steps, 1)), 1
    )


def reserve_words(problem: Problem, steps: int) -> int:
    """A bound on cuDNN's reserve for one sequence, in 32-bit words. The handlers check it.

    cuDNN's own query needs a GPU, and a program must compile the same without one.
    """
    sizes = problem.architecture
    per_layer = _SAVED_VECTORS[sizes.cell] + 1 + 2 * (sizes.proj_size is not None)
    vectors = len(sizes.directions) * (per_layer * sizes.num_layers - 1)
    nbytes = problem.dtype.itemsize * steps * sizes.hidden_size * vectors
    # cuDNN adds 256 bytes and the handler 8. Whole blocks keep a stacked reserve's slices aligned.
    return (nbytes // 256 + 3) * 64


@dataclasses.dataclass(frozen=True)
class _CudnnKernel(Kernel):
    problem: Problem

    @property
    def _data_axes(self) -> BatchAxes:
        """The batch axes of `(x or y, *state)`."""
        return (1,) * (1 + len(self.problem.architecture.state_sizes))

    def _call(
        self, handler: str, results: Sequence[Any], *operands: jax.Array, **more: Any
    ) -> Arrays:
        problem, sizes = self.problem, self.problem.architecture
        low, high = problem.cell_clip or (0.0, 0.0)
        tuning = problem.tuning
        if not is_named(problem):  # the others' tanh is approximate, so small signals lose digits
            tuning = dataclasses.replace(tuning, algorithm="standard")
        return _extension.call(
            handler,
            results,
            *operands,
            mode=problem.mode,
            hidden=np.int64(sizes.hidden_size),
            layers=np.int64(sizes.num_layers),
            directions=np.int64(len(sizes.directions)),
            highest_precision=problem.precision == jax.lax.Precision.HIGHEST,
            clip=problem.cell_clip is not None,
            clip_low=np.float64(low),
            clip_high=np.float64(high),
            clip_nan=problem.clip_nan,
            **tuning_attributes(tuning),
            **more,
        )

    def _y_type(self, x: jax.Array) -> jax.ShapeDtypeStruct:
        features = self.problem.architecture.output_features
        return jax.ShapeDtypeStruct((*x.shape[:2], features), x.dtype)

    def _scan(
        self, scans: ModuleType, weights: jax.Array, x: jax.Array, *state: jax.Array
    ) -> Arrays:
        layers = unflatten(weights, self.problem.architecture)
        y, final = scans.run(self.problem, layers, Inputs(x, self.problem.clip_state(state)))
        return _cast((y, *final), x.dtype)

    def largest_batch(self, *types: Any) -> Size:
        return largest_batch(self.problem, types[-len(self._data_axes)].shape[0])


@dataclasses.dataclass(frozen=True)
class Stack(_CudnnKernel, DifferentiableKernel):
    """`(weights, x, *state) -> (y, *state)`. It keeps no reserve unless it is differentiated."""

    @property
    def operand_axes(self) -> BatchAxes:
        return (None, *self._data_axes)

    @property
    def result_axes(self) -> BatchAxes:
        return self._data_axes

    def launch(self, *operands: jax.Array) -> Arrays:
        weights, x, *state = _cast(operands, self._as_run(operands[1]).dtype)
        h, c = _h_and_c(state)
        results = self._call("rnn_inference", (self._y_type(x), h, c), weights, x, h, c)
        return _cast(results[: 1 + len(state)], self.problem.dtype)

    def reference(self, *operands: jax.Array) -> Arrays:
        return self._scan(xla, *operands)

    def forward(self, wanted: tuple[bool, ...], *operands: jax.Array) -> tuple[Arrays, Any]:
        problem = self._as_run(operands[1])
        operands = _cast(operands, problem.dtype)
        reserve, stamp, y, *state = apply(_Forward(problem, wanted[0]), *operands)
        return _cast((y, *state), self.problem.dtype), (reserve, stamp, y, *operands)

    def backward(self, wanted: tuple[bool, ...], residuals: Any, cotangents: Arrays) -> Gradients:
        problem = self._in_dtype(residuals[-1].dtype)
        kernel = _Backward(problem, weight_gradient=wanted[0])
        gradients = apply(kernel, *residuals, *_cast(cotangents, problem.dtype))
        return (None,) * (not wanted[0]) + _cast(gradients, self.problem.dtype)

    def _as_run(self, x: jax.Array) -> Problem:
        """Widens 16 bits, in which cuDNN rounds its state at each step, unless cuDNN was named.

        Then it widens only small bfloat16 problems, on which the persistent algorithms are slow.
        """
        problem, sizes, (steps, batch, _) = self.problem, self.problem.architecture, x.shape
        may_persist = problem.tuning.algorithm != "standard" and not problem.tuning.deterministic
        is_small = sizes.hidden_size <= 128 and sizes.proj_size is None
        gains = is_small and not is_symbolic(steps, batch) and batch <= 64 and steps >= 16
        is_faster = problem.dtype == jnp.bfloat16 and may_persist and gains
        if is_faster or (problem.dtype.itemsize == 2 and not is_named(problem)):
            return self._in_dtype(np.dtype(jnp.float32))
        return problem

    def _in_dtype(self, dtype: np.dtype) -> Problem:
        if dtype == self.problem.dtype:
            return self.problem
        # TF32 already has the digits of the problem's own dtype.
        return dataclasses.replace(self.problem, dtype=dtype, precision=jax.lax.Precision.DEFAULT)


@dataclasses.dataclass(frozen=True)
class _TrainingPass(_CudnnKernel):
    """Under `vmap`, one call's reserve can't give each example or member gradients of its own."""

    weight_gradient: bool

    def _mapped_stack(self, maps_weights: bool) -> Function | None:
        """The same function as `Stack` in a form that `vmap` needn't loop over, if one may run."""
        if not (maps_weights or self.weight_gradient):
            return functools.partial(apply, Stack(self.problem))
        return functools.partial(self._scan, loop) if self.problem.auto_select else None


@dataclasses.dataclass(frozen=True)
class _Forward(_TrainingPass):
    """`(weights, x, *state) -> (reserve, stamp, y, *state)`."""

    opaque_result = 0

    @property
    def operand_axes(self) -> BatchAxes:
        return (None, *self._data_axes)

    @property
    def result_axes(self) -> BatchAxes:
        return (0, 0, *self._data_axes)

    def launch(self, *operands: jax.Array) -> Arrays:
        weights, x, *state = operands
        h, c = _h_and_c(state)
        types = (self._y_type(x), h, c, self._reserve_type(x), _algorithm_type(x))
        *results, reserve, algorithm = self._call("rnn_forward", types, weights, x, h, c)
        return reserve, _stamp(algorithm), *results[: 1 + len(state)]

    def reference(self, *operands: jax.Array) -> Arrays:
        shape = self._reserve_type(operands[1]).shape
        return (
            jnp.zeros(shape, jnp.uint32),
            jnp.zeros(shape[0], jnp.uint32),
            *self._scan(xla, *operands),
        )

    def mapped(self, operands: Arrays, dims: BatchAxes, size: int) -> Arrays | None:
        stack = self._mapped_stack(maps_weights=dims[0] is not None)
        if stack is None:
            return None
        # A backward pass under the same `vmap` starts over, and JAX then drops this loop.
        reserve, stamp, *_ = mapping.loop(functools.partial(apply, self), operands, dims)
        return reserve, stamp, *jax.vmap(stack, dims)(*operands)

    def _reserve_type(self, x: jax.Array) -> jax.ShapeDtypeStruct:
        steps, batch, _ = x.shape
        return jax.ShapeDtypeStruct((batch, reserve_words(self.problem, steps)), jnp.uint32)


@dataclasses.dataclass(frozen=True)
class _Backward(_TrainingPass):
    """`(reserve, stamp, y, weights, x, *state, dy, *dstate) -> ([dweights], dx, *dstate)`."""

    opaque_operand = 0

    @property
    def operand_axes(self) -> BatchAxes:
        return (0, 0, 1, None, *self._data_axes, *self._data_axes)

    @property
    def result_axes(self) -> BatchAxes:
        return (None,) * self.weight_gradient + self._data_axes

    def launch(self, *operands: jax.Array) -> Arrays:
        gradients, is_readable = self._from_reserve(*operands)
        # A branch makes the host wait for the device, and only several devices can reshard.
        if is_named(self.problem) or jax.device_count() == 1:
            return [jnp.where(is_readable, gradient, jnp.nan) for gradient in gradients]

        def from_a_new_reserve() -> Arrays:
            inputs = operands[3 : 4 + len(self._data_axes)]
            residuals = _Forward(self.problem, self.weight_gradient).launch(*inputs)[:3]
            return self._from_reserve(*residuals, *operands[3:])[0]

        return jax.lax.cond(is_readable, lambda: gradients, from_a_new_reserve)

    def _from_reserve(self, *operands: jax.Array) -> tuple[Arrays, jax.Array]:
        """The results, and whether the reserve was laid out as this call reads it."""
        reserve, stamp, y, weights, *data = operands
        (x, *state), (dy, *dstate) = data[: len(data) // 2], data[len(data) // 2 :]
        h, c = _h_and_c(state)
        dweights = jax.ShapeDtypeStruct((weights.size * self.weight_gradient,), weights.dtype)
        *gradients, _, algorithm = self._call(
            "rnn_backward",
            (dweights, x, h, c, reserve, _algorithm_type(x)),
            *(weights, x, h, c, y, reserve, dy, *_h_and_c(dstate)),
            aliases={5: 4},  # cuDNN overwrites the reserve, so XLA must copy one that is used again
        )
        is_readable = jnp.all(stamp == _stamp(algorithm))
        return [gradient for gradient in gradients if gradient.shape[-1]], is_readable

    def reference(self, *operands: jax.Array) -> Arrays:
        return self._from_operands(functools.partial(self._scan, xla), *operands[3:])

    def mapped(self, operands: Arrays, dims: BatchAxes, size: int) -> Arrays | None:
        operands, dims = operands[3:], dims[3:]
        maps_weights = dims[0] is not None
        stack = self._mapped_stack(maps_weights)
        if stack is None:
            return None
        if maps_weights or self.weight_gradient:
            return jax.vmap(functools.partial(self._from_operands, stack), dims, axis_size=size)(
                *operands
            )
        data = (mapping.fold(*pair, 1, size) for pair in zip(operands[1:], dims[1:], strict=True))
        gradients = self._from_operands(stack, operands[0], *data)
        return [jnp.moveaxis(mapping.unfold(gradient, 1, size), 1, 0) for gradient in gradients]

    def _from_operands(self, stack: Function, weights: jax.Array, *data: jax.Array) -> Arrays:
        """The results without the reserve, by running `stack` forward again."""
        inputs, cotangents = data[: len(data) // 2], data[len(data) // 2 :]
        if self.weight_gradient:
            return jax.vjp(stack, weights, *inputs)[1](cotangents)
        return jax.vjp(functools.partial(stack, weights), *inputs)[1](cotangents)


def _h_and_c(state: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """The state as the handlers take it, with an empty `c` if the cell has none.

    An empty array must go no further than its call: XLA crashes on one that enters a `shard_map`.
    """
    h, *c = state
    return h, c[0] if c else jnp.zeros((*h.shape[:-1], 0), h.dtype)


def _algorithm_type(x: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((x.shape[1],), jnp.uint8)


def _stamp(algorithm: jax.Array) -> jax.Array:
    """Marks each sequence with the algorithm and the local batch size, which lay out the reserve.

    Resharded between the passes, a reserve is garbage that would give plausible gradients.
    """
    return algorithm.astype(jnp.uint32) + jnp.uint32(algorithm.shape[0]) * len(ALGORITHMS)


def _cast(arrays: Arrays, dtype: np.dtype) -> tuple[jax.Array, ...]:
    return tuple(array.astype(dtype) for array in arrays)
