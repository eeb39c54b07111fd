"""One layer on the fused kernels, with the large matrix products around them left to XLA.

Every array starts with an axis of members, each with weights of its own. The axes are m members,
t steps, b sequences, d directions, i inputs, h units, and g the units of all gates.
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
from jax_cudnn._transforms import DifferentiableKernel, Kernel, apply
from jax_cudnn._transforms.kernel import Arrays, BatchAxes

_SKIP, _RESET = 1, 2
_ACTIVATIONS = {"lstm": 4, "gru": 4, "rnn": 0}  # kept for each unit; a plain cell's one is y
_NARROW_GATE_UNITS = 64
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
        w_ih, w_hh, b_ih, b_hh, valid, resets, x, *state = operands
        # With so few results a product is bound by memory, so all of float32's digits are free.
        is_narrow = x.dtype == jnp.float32 and w_ih.shape[2] <= _NARROW_GATE_UNITS
        precision = jax.lax.Precision.HIGHEST if is_narrow else self.problem.precision
        from_input = jnp.einsum("mtbi,mdgi->mtbdg", x, w_ih, precision=precision)
        y_type = jax.ShapeDtypeStruct((*from_input.shape[:-1], w_hh.shape[-1]), x.dtype)
        h, c = h_and_c(state)
        y, *rest = self._call(
            "fused_forward",
            (y_type, h, c, *self._kept_types(x, training)),
            *(from_input, w_hh, jnp.stack((b_ih, b_hh), axis=2), self._flags(valid, resets), h, c),
        )
        return jax.lax.collapse(y, 3), *(each for each in rest if each.size)

    def _kept_types(self, x: jax.Array, training: bool) -> list[jax.ShapeDtypeStruct]:
        """The activations, and the previous h and c. One that isn't needed has no units."""
        sizes = self.problem.architecture
        leading = (*x.shape[:3], len(sizes.directions))
        return [
            jax.ShapeDtypeStruct((*leading, training * planes * sizes.hidden_size), x.dtype)
            for planes in (_ACTIVATIONS[sizes.cell], 1, sizes.cell == "lstm")
        ]

    def _flags(self, valid: jax.Array, resets: jax.Array) -> jax.Array:
        def flags(direction: str) -> jax.Array:
            starts = resets
            if direction == "reverse" and self.problem.has_resets:
                starts = jax.vmap(xla.resets_in_reverse)(resets, valid)
            return jnp.where(valid, starts.astype(jnp.uint8) * _RESET, _SKIP)

        return jnp.stack(list(map(flags, self.problem.architecture.directions)), axis=-1)

    def _call(self, handler: str, results: Sequence[Any], *operands: jax.Array) -> Arrays:
        problem = self.problem
        low, high = problem.cell_clip or (0.0, 0.0)
        return _extension.call(
            handler,
            results,
            *operands,
            mode=problem.mode,
            starts_reversed=problem.architecture.directions[0] == "reverse",
            clip=problem.cell_clip is not None,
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
        if self.problem.architecture.cell == "rnn":
            kept = (results[0].reshape(kept[0].shape), *kept)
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
        count, (w_ih, w_hh, _, _, valid, resets, x) = self._data_count, operands[:7]
        (activations, *previous), (dy, *dstate) = operands[-2 * count : -count], operands[-count:]
        (dh, dc), gates = h_and_c(dstate), w_hh.shape[2]
        # Only in a GRU do the two products have different gradients.
        is_gru = self.problem.architecture.cell == "gru"
        gate_types = [
            jax.ShapeDtypeStruct((*activations.shape[:-1], n), x.dtype)
            for n in (gates, gates * is_gru)
        ]
        dfrom_input, dfrom_state, dbiases, *dstate = self._call(
            "fused_backward",
            (*gate_types, jax.ShapeDtypeStruct((*dh.shape[:-1], 2, gates), dh.dtype), dh, dc),
            *(activations, previous[-1], w_hh, self._flags(valid, resets)),
            *(dy.reshape(previous[0].shape), dh, dc),
        )
        product = functools.partial(jnp.einsum, precision=self.problem.precision)
        return (
            product("mtbdg,mtbi->mdgi", dfrom_input, x),
            product("mtbdg,mtbdh->mdgh", dfrom_state if is_gru else dfrom_input, previous[0]),
            *jnp.unstack(dbiases.sum(axis=2), axis=2),
            product("mtbdg,mdgi->mtbi", dfrom_input, w_ih),
            *dstate[: count - 1],
        )

    def reference(self, *operands: jax.Array) -> Arrays:
        def scan(*floating: jax.Array) -> Arrays:
            return self._scan(*floating[:4], *operands[4:6], *floating[4:])

        _, pullback = jax.vjp(scan, *operands[:4], *operands[6 : 6 + self._data_count])
        return pullback(operands[-self._data_count :])
