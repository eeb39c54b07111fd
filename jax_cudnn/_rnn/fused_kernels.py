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
from jax_cudnn._rnn.kernels import h_and_c
from jax_cudnn._rnn.problem import Inputs, Problem
from jax_cudnn._rnn.weights import GATES
from jax_cudnn._transforms import DifferentiableKernel, Kernel, apply
from jax_cudnn._transforms.kernel import Arrays, BatchAxes
from jax_cudnn._transforms.sharding import vary_alike

_SKIP, _RESET = 1, 2
_NAMES = ("w_ih", "w_hh", "b_ih", "b_hh")


@dataclasses.dataclass(frozen=True)
class _FusedKernel(Kernel):
    """The operands start with `(w_ih, w_hh, b_ih, b_hh, valid, resets, x, *state)`."""

    problem: Problem

    has_members = True

    @property
    def _data_count(self) -> int:
        """That of `(x or y, *state)`."""
        return 1 + len(self.problem.architecture.state_sizes)

    @property
    def operand_axes(self) -> BatchAxes:
        return (None,) * 4 + (2,) * (2 + self._data_count)

    def _forward(self, operands: Arrays, training: bool) -> Arrays:
        valid, resets, x, *state = operands[4:]
        w_input, w_state, bias = _interleave_gates(self.problem, *operands[:4])
        from_input = self._product("mtbi,mdhgi->mtbdhg", x, w_input)
        y_type, (h, c) = jax.ShapeDtypeStruct(from_input.shape[:-1], x.dtype), h_and_c(state)
        y, *rest = self._call(
            "fused_forward",
            (y_type, h, c, *self._kept_types(x, training)),
            *(from_input, *_in_16_bits(w_state), bias, self._flags(valid, resets), h, c),
        )
        return jax.lax.collapse(y, 3), *(each for each in rest if each.size)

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
            parameters, (valid, resets, x, *state) = operands[:4], operands[4:]
            layer = {
                direction: {name: each[n] for name, each in zip(_NAMES, parameters, strict=True)}
                for n, direction in enumerate(self.problem.architecture.directions)
            }
            y, final = xla.run(self.problem, [layer], Inputs(x, tuple(state), valid, resets))
            return y, *final

        return jax.vmap(one_member)(*operands)


@dataclasses.dataclass(frozen=True)
class Recurrence(_FusedKernel, DifferentiableKernel):
    """To `(y, *state)`. It keeps nothing unless it is differentiated."""

    @property
    def result_axes(self) -> BatchAxes:
        return (2,) * self._data_count

    def launch(self, *operands: jax.Array) -> Arrays:
        return self._forward(operands, training=False)

    def reference(self, *operands: jax.Array) -> Arrays:
        return self._scan(*operands)

    def forward(self, *operands: jax.Array) -> tuple[Arrays, Any]:
        outputs = apply(_Forward(self.problem), *operands)
        results, kept = outputs[: self._data_count], outputs[self._data_count :]
        if self.problem.architecture.cell == "rnn":  # its one activation is y
            kept = (results[0].reshape(*kept[0].shape, 1), *kept)
        return results, (*operands, *kept)

    def backward(
        self, wanted: tuple[bool, ...], residuals: Any, cotangents: Arrays
    ) -> tuple[jax.Array | None, ...]:
        # XLA drops the product behind any gradient that goes unused.
        gradients = apply(_Backward(self.problem), *residuals, *cotangents)
        return (*gradients[:4], None, None, *gradients[4:])


@dataclasses.dataclass(frozen=True)
class _Forward(_FusedKernel):
    """To `(y, *state, [activations], *previous states)`."""

    @property
    def result_axes(self) -> BatchAxes:
        return (2,) * (2 * self._data_count - (self.problem.architecture.cell == "rnn"))

    def launch(self, *operands: jax.Array) -> Arrays:
        return self._forward(operands, training=True)

    def reference(self, *operands: jax.Array) -> Arrays:
        # The backward pass's reference starts from the operands, and reads none of what is kept.
        x, results = operands[6], self._scan(*operands)
        kept = self._kept_types(x, training=True)
        return (*results, *(jnp.zeros_like(x, shape=each.shape) for each in kept if each.size))


@dataclasses.dataclass(frozen=True)
class _Backward(_FusedKernel):
    """With `(activations, *previous states, dy, *dstate)`, to the floating operands' gradients."""

    @property
    def operand_axes(self) -> BatchAxes:
        return super().operand_axes + (2,) * (2 * self._data_count)

    @property
    def result_axes(self) -> BatchAxes:
        return (None,) * 4 + (2,) * self._data_count

    def launch(self, *operands: jax.Array) -> Arrays:
        count, (valid, resets, x) = self._data_count, operands[4:7]
        (activations, *previous), (dy, *dstate) = operands[-2 * count : -count], operands[-count:]
        interleave = functools.partial(_interleave_gates, self.problem)
        (w_input, w_state, bias), separate_gates = jax.vjp(interleave, *operands[:4])
        dh, dc = h_and_c(dstate)
        dgates, dbias, *dstate = self._call(
            "fused_backward",
            (activations, jax.ShapeDtypeStruct((*dh.shape, bias.shape[-1]), bias.dtype), dh, dc),
            *(activations, previous[-1], *_in_16_bits(jnp.moveaxis(w_state, -1, 2))),
            *(self._flags(valid, resets), dy.reshape(previous[0].shape), dh, dc),
        )
        dparameters = (
            self._product("mtbdhg,mtbi->mdhgi", dgates, x),
            self._product("mtbdhg,mtbdk->mdhgk", dgates, previous[0]),
            dbias.sum(axis=2),
        )
        dx = self._product("mtbdhg,mdhgi->mtbi", dgates, w_input)
        return (*separate_gates(vary_alike((*dparameters, x))[:3]), dx, *dstate[: count - 1])

    def reference(self, *operands: jax.Array) -> Arrays:
        def scan(*floating: jax.Array) -> Arrays:
            return self._scan(*floating[:4], *operands[4:6], *floating[4:])

        _, pullback = jax.vjp(scan, *operands[:4], *operands[6 : 6 + self._data_count])
        return pullback(operands[-self._data_count :])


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
