"""The three raw cuDNN calls on a dense stack: inference, and training's two passes."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn import _extension
from jax_cudnn._rnn import xla
from jax_cudnn._rnn.problem import Inputs, Problem
from jax_cudnn._rnn.weights import unflatten
from jax_cudnn._transforms import DifferentiableKernel, Kernel, apply
from jax_cudnn._transforms.kernel import Arrays, BatchAxes
from jax_cudnn._tuning import tuning_attributes

ALGORITHMS = ("standard", "persist_static", "persist_small_h", "persist_dynamic")

# The vectors of the hidden size that cuDNN saves for each step, layer and direction.
_SAVED_VECTORS = {"lstm": 5, "gru": 6, "rnn": 1}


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
        """Those of `(x or y, *state)`."""
        return (1,) * (1 + len(self.problem.architecture.state_sizes))

    def _call(
        self, handler: str, results: Sequence[Any], *operands: jax.Array, **more: Any
    ) -> Arrays:
        problem, sizes = self.problem, self.problem.architecture
        low, high = problem.cell_clip or (0.0, 0.0)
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
            **tuning_attributes(problem.tuning),
            **more,
        )

    def _y_type(self, x: jax.Array) -> jax.ShapeDtypeStruct:
        features = self.problem.architecture.output_features
        return jax.ShapeDtypeStruct((*x.shape[:2], features), x.dtype)

    def _scan(self, weights: jax.Array, x: jax.Array, *state: jax.Array) -> Arrays:
        layers = unflatten(weights, self.problem.architecture)
        y, final = xla.run(self.problem, layers, Inputs(x, self.problem.clip_state(state)))
        return _cast((y, *final), x.dtype)


@dataclasses.dataclass(frozen=True)
class Stack(_CudnnKernel, DifferentiableKernel):
    """`(weights, x, *state) -> (y, *state)`. It keeps no reserve unless it is differentiated."""

    @property
    def runs_as_reference(self) -> bool:
        """XLA runs one wide float32 layer faster than cuDNN, though it trains it slower."""
        problem, sizes = self.problem, self.problem.architecture
        is_free = not (problem.strict or problem.tuning.deterministic or problem.tuning.algorithm)
        is_single = sizes.num_layers == len(sizes.directions) == 1
        return is_free and is_single and sizes.hidden_size >= 1024 and problem.dtype == jnp.float32

    @property
    def operand_axes(self) -> BatchAxes:
        return (None, *self._data_axes)

    @property
    def result_axes(self) -> BatchAxes:
        return self._data_axes

    def launch(self, *operands: jax.Array) -> Arrays:
        weights, x, *state = _cast(operands, self._as_run(operands[1]).dtype)
        h, c = h_and_c(state)
        results = self._call("rnn_inference", (self._y_type(x), h, c), weights, x, h, c)
        return _cast(results[: 1 + len(state)], self.problem.dtype)

    def reference(self, *operands: jax.Array) -> Arrays:
        return self._scan(*operands)

    def forward(self, *operands: jax.Array) -> tuple[Arrays, Any]:
        problem = self._as_run(operands[1])
        operands = _cast(operands, problem.dtype)
        reserve, stamp, y, *state = apply(_Forward(problem), *operands)
        return _cast((y, *state), self.problem.dtype), (reserve, stamp, y, *operands)

    def backward(
        self, wanted: tuple[bool, ...], residuals: Any, cotangents: Arrays
    ) -> tuple[jax.Array | None, ...]:
        problem = self._in_dtype(residuals[-1].dtype)
        kernel = _Backward(problem, weight_gradient=wanted[0])
        gradients = apply(kernel, *residuals, *_cast(cotangents, problem.dtype))
        return (None,) * (not wanted[0]) + _cast(gradients, self.problem.dtype)

    def _as_run(self, x: jax.Array) -> Problem:
        """Widens small bfloat16 problems: the persistent algorithms are fast only in float32."""
        problem, sizes, (steps, batch, _) = self.problem, self.problem.architecture, x.shape
        may_persist = problem.tuning.algorithm != "standard" and not problem.tuning.deterministic
        is_small = sizes.hidden_size <= 128 and batch <= 64 and sizes.proj_size is None
        if problem.dtype == jnp.bfloat16 and may_persist and is_small and steps >= 16:
            return self._in_dtype(np.dtype(jnp.float32))
        return problem

    def _in_dtype(self, dtype: np.dtype) -> Problem:
        if dtype == self.problem.dtype:
            return self.problem
        # TF32 already has more digits than the problem's own dtype.
        return dataclasses.replace(self.problem, dtype=dtype, precision=jax.lax.Precision.DEFAULT)


@dataclasses.dataclass(frozen=True)
class _Forward(_CudnnKernel):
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
        h, c = h_and_c(state)
        types = (self._y_type(x), h, c, self._reserve_type(x), _algorithm_type(x))
        *results, reserve, algorithm = self._call("rnn_forward", types, weights, x, h, c)
        return reserve, _stamp(algorithm), *results[: 1 + len(state)]

    def reference(self, *operands: jax.Array) -> Arrays:
        shape = self._reserve_type(operands[1]).shape
        return jnp.zeros(shape, jnp.uint32), jnp.zeros(shape[0], jnp.uint32), *self._scan(*operands)

    def _reserve_type(self, x: jax.Array) -> jax.ShapeDtypeStruct:
        steps, batch, _ = x.shape
        return jax.ShapeDtypeStruct((batch, reserve_words(self.problem, steps)), jnp.uint32)


@dataclasses.dataclass(frozen=True)
class _Backward(_CudnnKernel):
    """`(reserve, stamp, y, weights, x, *state, dy, *dstate) -> ([dweights], dx, *dstate)`."""

    weight_gradient: bool

    opaque_operand = 0

    @property
    def operand_axes(self) -> BatchAxes:
        return (0, 0, 1, None, *self._data_axes, *self._data_axes)

    @property
    def result_axes(self) -> BatchAxes:
        return (None,) * self.weight_gradient + self._data_axes

    def launch(self, *operands: jax.Array) -> Arrays:
        reserve, stamp, y, weights, *data = operands
        (x, *state), (dy, *dstate) = data[: len(data) // 2], data[len(data) // 2 :]
        h, c = h_and_c(state)
        dweights = jax.ShapeDtypeStruct((weights.size * self.weight_gradient,), weights.dtype)
        *gradients, _, algorithm = self._call(
            "rnn_backward",
            (dweights, x, h, c, reserve, _algorithm_type(x)),
            *(weights, x, h, c, y, reserve, dy, *h_and_c(dstate)),
            aliases={5: 4},  # cuDNN overwrites the reserve, so XLA must copy one that is used again
        )
        readable = jnp.all(stamp == _stamp(algorithm))
        return [jnp.where(readable, each, jnp.nan) for each in gradients if each.size]

    def reference(self, *operands: jax.Array) -> Arrays:
        count = len(self._data_axes)
        _, pullback = jax.vjp(self._scan, *operands[3:-count])
        return pullback(operands[-count:])[not self.weight_gradient :]


def h_and_c(state: Arrays) -> tuple[jax.Array, jax.Array]:
    """The state as handlers take it, with an empty `c` if the cell has none.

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
    return algorithm.astype(jnp.uint32) + np.uint32(len(ALGORITHMS) * len(algorithm) % 2**32)


def _cast(arrays: Arrays, dtype: np.dtype) -> tuple[jax.Array, ...]:
    return tuple(each.astype(dtype) for each in arrays)
