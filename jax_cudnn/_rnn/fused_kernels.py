"""One layer on the fused kernels, with the large matrix products around them left to XLA.

Every array starts with an axis of members, each with weights of its own. The axes are m members,
t steps, b sequences, d directions, i inputs, h and k units, and g gates.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn import _extension
from jax_cudnn._rnn import xla
from jax_cudnn._rnn.problem import Inputs, Problem
from jax_cudnn._rnn.weights import GATES
from jax_cudnn._transforms import DifferentiableKernel, Kernel, apply
from jax_cudnn._transforms.kernel import Arrays
from jax_cudnn._transforms.sharding import vary_alike

_SKIP, _RESET = 1, 2
_NAMES = ("w_ih", "w_hh", "b_ih", "b_hh")
_OPERAND_AXES = (None, None, None, None, 2, 2, 2, 2, 2)


@dataclasses.dataclass(frozen=True)
class _FusedKernel(Kernel):
    """The operands start with `(w_ih, w_hh, b_ih, b_hh, x, h, c, valid, resets)`."""

    problem: Problem

    has_members = True

    def _forward(self, operands: Arrays, training: bool) -> Arrays:
        *parameters, x, h, c, valid, resets = operands
        w_input, w_state, bias = _interleave_gates(self.problem, *parameters)
        from_input = self._product("mtbi,mdhgi->mtbdhg", x, w_input)
        y = jax.ShapeDtypeStruct(from_input.shape[:-1], x.dtype)
        y, *rest = self._call(
            "fused_forward",
            (y, h, c, *self._kept_types(x, training)),
            *(from_input, *_in_16_bits(w_state), bias, self._flags(valid, resets), h, c),
        )
        return jax.lax.collapse(y, 3), *rest

    def _product(self, subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.einsum(subscripts, a, b, precision=self.problem.precision)

    def _kept_types(self, x: jax.Array, training: bool) -> list[jax.ShapeDtypeStruct]:
        """The activations, and the previous h and c. One that isn't needed has no units."""
        sizes = self.problem.architecture
        needed = (sizes.cell != "rnn", True, sizes.cell == "lstm")
        shapes = [
            (*x.shape[:3], len(sizes.directions), sizes.hidden_size * (training and each))
            for each in needed
        ]
        shapes[0] += (4,)
        return [jax.ShapeDtypeStruct(shape, x.dtype) for shape in shapes]

    def _flags(self, valid: jax.Array, resets: jax.Array) -> jax.Array:
        def flags(direction: str) -> jax.Array:
            starts = resets
            if direction == "reverse" and self.problem.has_resets:
                starts = jax.vmap(xla.resets_in_reverse)(resets, valid)
            return jnp.where(valid, starts.astype(jnp.uint8) * _RESET, _SKIP)

        return jnp.stack(list(map(flags, self.problem.architecture.directions)), axis=-1)

    def _call(self, handler: str, results: Sequence[Any], *operands: jax.Array) -> Arrays:
        problem = self.problem
        low, high = problem.cell_clip or (-np.inf, np.inf)
        return _extension.call(
            handler,
            results,
            *operands,
            mode=problem.mode,
            starts_reversed=problem.architecture.directions[0] == "reverse",
            clip_low=np.float32(low),
            clip_high=np.float32(high),
            clip_nan=problem.clip_nan,
            tiling=problem.tuning.algorithm or "",
        )

    def _scan(self, *operands: jax.Array) -> Arrays:
        def one_member(*operands: jax.Array) -> Arrays:
            *parameters, x, h, c, valid, resets = operands
            layer = {
                direction: {name: each[n] for name, each in zip(_NAMES, parameters, strict=True)}
                for n, direction in enumerate(self.problem.architecture.directions)
            }
            return tuple(xla.run(self.problem, [layer], Inputs(x, h, c, valid, resets)))

        return jax.vmap(one_member)(*operands)


@dataclasses.dataclass(frozen=True)
class Recurrence(_FusedKernel, DifferentiableKernel):
    """To `(y, h, c)`. It keeps nothing unless it is differentiated."""

    operand_axes = _OPERAND_AXES
    result_axes = (2, 2, 2)

    def launch(self, *operands: jax.Array) -> Arrays:
        return self._forward(operands, training=False)[:3]

    def reference(self, *operands: jax.Array) -> Arrays:
        return self._scan(*operands)

    def forward(self, *operands: jax.Array) -> tuple[Arrays, Any]:
        y, h, c, activations, *previous = apply(_Forward(self.problem), *operands)
        if self.problem.architecture.cell == "rnn":
            activations = y.reshape(*previous[0].shape, 1)
        return (y, h, c), (*operands, activations, *previous)

    def backward(
        self, wanted: tuple[bool, ...], residuals: Any, cotangents: Arrays
    ) -> tuple[jax.Array | None, ...]:
        # XLA drops the product behind any gradient that goes unused.
        return (*apply(_Backward(self.problem), *residuals, *cotangents), None, None)


@dataclasses.dataclass(frozen=True)
class _Forward(_FusedKernel):
    """To `(y, h, c, activations, previous h, previous c)`."""

    operand_axes = _OPERAND_AXES
    result_axes = (2,) * 6

    def launch(self, *operands: jax.Array) -> Arrays:
        return self._forward(operands, training=True)

    def reference(self, *operands: jax.Array) -> Arrays:
        # The backward pass's reference starts from the operands, and reads none of what is kept.
        x, results = operands[4], self._scan(*operands)
        kept = self._kept_types(x, training=True)
        return (*results, *(jnp.zeros_like(x, shape=each.shape) for each in kept))


@dataclasses.dataclass(frozen=True)
class _Backward(_FusedKernel):
    """With what `_Forward` kept and `(dy, dh, dc)`, to the first seven operands' gradients."""

    operand_axes = _OPERAND_AXES + (2,) * 6
    result_axes = _OPERAND_AXES[:7]

    def launch(self, *operands: jax.Array) -> Arrays:
        *parameters, x, h, c, valid, resets = operands[:9]
        activations, previous_h, previous_c, dy, dh, dc = operands[9:]
        interleave = functools.partial(_interleave_gates, self.problem)
        (w_input, w_state, bias), separate_gates = jax.vjp(interleave, *parameters)
        dgates, dbias, dh, dc = self._call(
            "fused_backward",
            (activations, jax.ShapeDtypeStruct((*h.shape, bias.shape[-1]), bias.dtype), h, c),
            activations,
            previous_c if previous_c.size else previous_h,
            *_in_16_bits(jnp.moveaxis(w_state, -1, 2)),
            *(self._flags(valid, resets), dy.reshape(previous_h.shape), dh, dc),
        )
        dparameters = (
            self._product("mtbdhg,mtbi->mdhgi", dgates, x),
            self._product("mtbdhg,mtbdk->mdhgk", dgates, previous_h),
            dbias.sum(axis=2),
        )
        dx = self._product("mtbdhg,mdhgi->mtbi", dgates, w_input)
        return (*separate_gates(vary_alike((*dparameters, x))[:3]), dx, dh, dc)

    def reference(self, *operands: jax.Array) -> Arrays:
        _, pullback = jax.vjp(lambda *first: self._scan(*first, *operands[7:9]), *operands[:7])
        return pullback(operands[-3:])


def _interleave_gates(
    problem: Problem, w_ih: jax.Array, w_hh: jax.Array, b_ih: jax.Array, b_hh: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Puts each unit's gates side by side, as `[m, d, h, g, ...]`, and sums the biases."""
    cell = problem.architecture.cell

    def interleave(array: jax.Array, idle_gate: int) -> jax.Array:
        gates = jnp.split(array, GATES[cell], axis=2)
        if cell == "gru":  # the input's and the state's shares of n stay apart
            gates.insert(idle_gate, jnp.zeros_like(gates[0]))
        return jnp.stack(gates, axis=3)

    return interleave(w_ih, 3), interleave(w_hh, 2), interleave(b_ih, 3) + interleave(b_hh, 2)


def _in_16_bits(weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The recurrent weights as the kernels hold them, and the `[m, d]` scale that undoes that."""
    if weights.dtype != jnp.float32:
        return weights, jnp.ones(weights.shape[:2], jnp.float32)
    # A power of two, built from its bits, that brings the largest weight below 2^15.
    _, exponent = jnp.frexp(jnp.abs(weights).max(axis=(2, 3, 4)))
    scale = jax.lax.bitcast_convert_type((jnp.maximum(exponent, -60) - 15 + 127) << 23, jnp.float32)
    return (weights / scale[..., None, None, None]).astype(jnp.float16), scale
