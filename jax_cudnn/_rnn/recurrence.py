"""One layer as a recurrence, with the large matrix products around it left to XLA.

Each pass is a fused kernel or a scan, whichever is faster once its sizes are known. Every array
starts with an axis of members, each with weights of its own. The axes are m members, t steps,
b sequences, d directions, i inputs, h units, and g the units of all gates.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn import _extension
from jax_cudnn._arguments import accumulator_dtype
from jax_cudnn._rnn import cells, ranking, scans, xla
from jax_cudnn._rnn.problem import Inputs, Outputs, Problem, h_and_c
from jax_cudnn._rnn.weights import BIASES, Layer
from jax_cudnn._transforms import DifferentiableKernel, Kernel, apply
from jax_cudnn._transforms.kernel import Arrays, BatchAxes, Gradients

_NARROW_GATE_UNITS = 64
_BATCH = 2  # the axis of b, in sequences [m, t, b, d, ...] and in states [m, d, b, h]


def run_layer(problem: Problem, layer: Layer, inputs: Inputs) -> Outputs:
    """`problem` describes this layer alone."""
    shapes, wide = problem.architecture.shapes(0), accumulator_dtype(problem.dtype)

    def stacked(name: str) -> jax.Array:
        dtype = wide if name in BIASES else problem.dtype
        absent = jnp.zeros(shapes[name], dtype)
        return jnp.stack([each.get(name, absent).astype(dtype) for each in layer.values()])

    operands = (
        stacked("w_ih"),
        stacked("w_hh"),
        jnp.stack(list(map(stacked, BIASES)), axis=1),
        jnp.stack([_flags(inputs, direction) for direction in layer], axis=-1),
        inputs.x,
        *(each.astype(wide) for each in inputs.state),
        *([stacked("w_hr")] if "w_hr" in shapes else []),
    )
    y, *state = (each[0] for each in apply(Recurrence(problem), *(a[None] for a in operands)))
    return Outputs(y, tuple(state))


def _flags(inputs: Inputs, direction: str) -> jax.Array:
    flags, resets = jnp.zeros(inputs.x.shape[:2], jnp.uint8), inputs.resets
    if resets is not None:
        if direction == "reverse":
            resets = xla.resets_in_reverse(resets, inputs.valid)
        flags = resets.astype(jnp.uint8) * scans.RESET
    return flags if inputs.valid is None else jnp.where(inputs.valid, flags, scans.SKIP)


@dataclasses.dataclass(frozen=True)
class _Pass(Kernel):
    problem: Problem

    has_members = True

    @property
    def _state_count(self) -> int:
        return len(self.problem.architecture.state_sizes)

    @property
    def _has_projection(self) -> bool:
        return self.problem.architecture.proj_size is not None

    def _takes_scan(self, flags: Any, training: bool) -> bool:
        members, steps, batch, _ = flags.shape
        is_slower = not ranking.fused_beats_scan(self.problem, steps, batch, members, training)
        return self.problem.on_xla or (self.problem.is_free and is_slower)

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

    def _scan(self, scan: Callable[..., Any], fixed: Sequence[Any], *sequences: jax.Array) -> Any:
        """Runs one of `scans` for each member and direction. `fixed` holds `[m, d, ...]` arrays."""

        def run(d: int, direction: str) -> Any:
            own = jax.tree.map(lambda array: array[:, d], fixed)
            one_member = functools.partial(scan, self.problem, direction == "reverse")
            return jax.vmap(one_member)(*own, *(each[:, :, :, d] for each in sequences))

        def stack(trees: Sequence[Any], axis: int) -> Any:
            return jax.tree.map(lambda *arrays: jnp.stack(arrays, axis), *trees)

        runs = [run(*each) for each in enumerate(self.problem.architecture.directions)]
        states, steps = zip(*runs, strict=True)
        return stack(states, 1), stack(steps, 3)


@dataclasses.dataclass(frozen=True)
class _Forward(_Pass):
    """`(w_ih, w_hh, biases, flags, x, *state, [w_hr])` to `(y, *state, *kept)`."""

    keeps = True

    @property
    def operand_axes(self) -> BatchAxes:
        return (None,) * 3 + (_BATCH,) * (2 + self._state_count) + (None,) * self._has_projection

    @property
    def result_axes(self) -> BatchAxes:
        return (_BATCH,) * (1 + self._state_count + sum(map(bool, self._kept_sizes)))

    @property
    def _kept_sizes(self) -> tuple[int, ...]:
        """The features of each part of `scans.Kept`; 0 for one that isn't kept."""
        sizes = self.problem.architecture
        sums = 0 if sizes.cell == "rnn" else cells.SUM_COUNTS[sizes.cell] * sizes.hidden_size
        return tuple(self.keeps * each for each in (sums, *sizes.state_sizes, 0)[:3])

    def runs_as_reference(self, *types: Any) -> bool:
        return self._takes_scan(types[3], training=self.keeps)

    def launch(self, *operands: jax.Array) -> Arrays:
        w_ih, w_hh, biases, flags, x, *state = operands
        h, c = h_and_c(state)
        y_type, *kept_types = (
            jax.ShapeDtypeStruct((*flags.shape, features), x.dtype)
            for features in (h.shape[-1], *self._kept_sizes)
        )
        y, *rest = self._call(
            "fused_forward",
            (y_type, h, c, *kept_types),
            *(self._from_input(x, w_ih), w_hh, biases, flags, h, c),
        )
        return jax.lax.collapse(y, 3), *(each for each in rest if each.shape[-1])

    def reference(self, *operands: jax.Array) -> Arrays:
        w_ih, w_hh, biases, flags, x, *rest = operands
        fixed = scans.Matrices(w_hh, *rest[2:]), biases, tuple(rest[:2])
        state, (y, kept) = self._scan(scans.forward, fixed, flags, self._from_input(x, w_ih))
        return jax.lax.collapse(y, 3), *state, *jax.tree.leaves(kept if self.keeps else ())

    def _from_input(self, x: jax.Array, w_ih: jax.Array) -> jax.Array:
        # With so few results a product is bound by memory, so all of float32's digits are free.
        is_narrow = x.dtype == jnp.float32 and w_ih.shape[2] <= _NARROW_GATE_UNITS
        is_exact = is_narrow and not self.problem.on_xla
        precision = jax.lax.Precision.HIGHEST if is_exact else self.problem.precision
        return jnp.einsum("mtbi,mdgi->mtbdg", x, w_ih, precision=precision)


class _Residuals(NamedTuple):
    """Each of the last three is None unless the gradient that it serves is wanted."""

    matrices: scans.Matrices
    flags: jax.Array
    sums: jax.Array  # or for a plain cell, y
    last: jax.Array  # the last part of each step's old state; a plain cell needs none
    h: jax.Array | None
    w_ih: jax.Array | None
    x: jax.Array | None


@dataclasses.dataclass(frozen=True)
class Recurrence(_Forward, DifferentiableKernel):
    """To `(y, *state)`. It keeps nothing unless it is differentiated."""

    keeps = False

    def forward(self, wanted: tuple[bool, ...], *operands: jax.Array) -> tuple[Arrays, Any]:
        w_ih, w_hh, _, flags, x, *rest = operands
        outputs = apply(_Forward(self.problem), *operands)
        results, kept = outputs[: 1 + self._state_count], outputs[1 + self._state_count :]
        if self.problem.architecture.cell == "rnn":
            y = results[0].reshape(kept[0].shape)
            kept = y, *kept, y
        return results, _Residuals(
            scans.Matrices(w_hh, *rest[2:]),
            flags,
            sums=kept[0],
            last=kept[-1],
            h=kept[1] if wanted[1] else None,
            w_ih=w_ih if wanted[4] else None,
            x=x if wanted[0] else None,
        )

    def backward(self, wanted: tuple[bool, ...], residuals: Any, cotangents: Arrays) -> Gradients:
        (w_hh, w_hr), flags, sums, last, h, w_ih, x = residuals
        dy, *dfinal = cotangents
        operands = w_hh, flags, sums, last, dy.reshape(*flags.shape, w_hh.shape[-1]), *dfinal
        dbiases, *rest = apply(_Backward(self.problem), *operands, *jax.tree.leaves(w_hr))
        dstate, dsteps = rest[: len(dfinal)], rest[len(dfinal) :]
        dfrom_input, dfrom_state = dsteps[0], dsteps[self.problem.mode == "gru"]
        product = functools.partial(jnp.einsum, precision=self.problem.precision)
        # Explicit sharding won't guess that a sum over the batch is to be replicated.
        sharding = jax.typeof(w_hh).sharding
        summed = functools.partial(
            product, out_sharding=sharding if sharding.mesh.explicit_axes else None
        )
        gradients = (
            summed("mtbdg,mtbi->mdgi", dfrom_input, x) if wanted[0] else None,
            summed("mtbdg,mtbdh->mdgh", dfrom_state, h) if wanted[1] else None,
            dbiases.sum(axis=_BATCH),
            None,
            product("mtbdg,mdgi->mtbi", dfrom_input, w_ih) if wanted[4] else None,
            *dstate,
        )
        if w_hr is None:
            return gradients
        unprojected = scans.unprojected(self.problem, sums, last)
        return *gradients, summed("mtbdp,mtbdh->mdph", dsteps[-1], unprojected)


@dataclasses.dataclass(frozen=True)
class _Backward(_Pass):
    """`(w_hh, flags, sums, last, dy, *dstate, [w_hr])` to `(dbiases, *dstate, *step gradients)`.

    Nothing is summed over the batch, so per-example gradients are one launch too.
    """

    @property
    def operand_axes(self) -> BatchAxes:
        return (None,) + (_BATCH,) * (4 + self._state_count) + (None,) * self._has_projection

    @property
    def result_axes(self) -> BatchAxes:
        steps = 1 + (self.problem.mode == "gru") + self._has_projection
        return (_BATCH,) * (1 + self._state_count + steps)

    def runs_as_reference(self, *types: Any) -> bool:
        return self._takes_scan(types[1], training=True)

    def launch(self, *operands: jax.Array) -> Arrays:
        w_hh, flags, sums, last, dy, *dstate = operands
        (dh, dc), gates = h_and_c(dstate), w_hh.shape[2]
        gate_types = [
            jax.ShapeDtypeStruct((*flags.shape, n), dy.dtype)
            for n in (gates, gates * (self.problem.mode == "gru"))
        ]
        dinput, dfrom_state, *rest = self._call(
            "fused_backward",
            (*gate_types, jax.ShapeDtypeStruct((*dh.shape[:-1], 2, gates), dh.dtype), dh, dc),
            *(sums, last, w_hh, flags, dy, dh, dc),
        )
        return [each for each in (*rest, dinput, dfrom_state) if each.shape[-1]]

    def reference(self, *operands: jax.Array) -> Arrays:
        w_hh, sequences, rest = operands[0], operands[1:5], operands[5:]
        fixed = scans.Matrices(w_hh, *rest[2:]), tuple(rest[:2])
        dstate, steps = self._scan(scans.backward, fixed, *sequences)
        dproducts = steps.from_input, steps[self.problem.mode == "gru"]
        dbiases = jnp.stack([each.sum(axis=1, dtype=dstate[0].dtype) for each in dproducts], 3)
        return dbiases.swapaxes(1, 2), *dstate, *jax.tree.leaves(steps)
