"""A short causal depthwise convolution with SiLU or resets, as one kernel in each direction."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_cudnn._conv import fused, packed, xla
from jax_cudnn._conv.problem import Problem
from jax_cudnn._shapes import is_symbolic
from jax_cudnn._tiled.emit import TYPES
from jax_cudnn._tiled.launch import Grid, Source, launch
from jax_cudnn._transforms import DifferentiableKernel, Kernel, apply
from jax_cudnn._transforms.kernel import Arrays, BatchAxes, Gradients

_MOST_TAPS = 8
_THREADS, _FULL_THREADS = 128, 65536
# Each chunk reads its neighbours' edges again, and writes a share of the weights' gradient.
_CHUNK_STEPS = 256, 128, 64, 32


def refusals(problem: Problem, outputs: int, has_residual: bool) -> Iterator[str]:
    yield from fused.refusals(problem)
    axis = problem.axes[0]
    is_plain = axis.stride == axis.dilation == 1 and outputs == problem.groups and not has_residual
    is_plain &= not problem.relu
    is_known = len(problem.axes) == 1 and not is_symbolic(*axis) and axis.window <= _MOST_TAPS
    if not (is_plain and is_known and (axis.before, axis.after) == (axis.window - 1, 0)):
        yield (
            f"the fused kernels take resets only with up to {_MOST_TAPS} taps and a known length, "
            "and with no stride, dilation, channel multiplier, residual or ReLU"
        )
    if problem.tuning.algorithm:
        yield "with resets there is no algorithm to name"


def run(
    problem: Problem, has_silu: bool, x: jax.Array, w: jax.Array, bias: Any, resets: Any
) -> jax.Array:
    """`x` is `[batch, steps, channels]`."""
    taps = w[:, 0].astype(problem.dtype).astype(jnp.float32)
    bias = jnp.zeros(x.shape[-1], jnp.float32) if bias is None else bias.astype(jnp.float32)
    flags = jnp.zeros(x.shape[:2], bool) if resets is None else resets
    kernel = Forward(problem, has_silu, resets is not None)
    return apply(kernel, x.astype(problem.dtype), taps, bias, flags)[0]


@dataclasses.dataclass(frozen=True)
class _Pass(Kernel):
    """Its operands start with `x`, the taps and the bias in float32, and the resets."""

    problem: Problem
    has_silu: bool
    has_resets: bool

    def prepare(self, *types: Any) -> None:
        self.source(types).compile_ahead()

    def mapped(self, operands: Arrays, dims: BatchAxes, size: int) -> Arrays:
        return jax.vmap(self.reference, dims)(*operands)

    def _convolve(self, x: jax.Array, taps: jax.Array, bias: jax.Array, resets: Any) -> jax.Array:
        wide = dataclasses.replace(self.problem, dtype=taps.dtype)
        y = packed.run(wide, x, taps[:, None], bias, None, resets)
        return xla.silu(y).astype(x.dtype) if self.has_silu else y.astype(x.dtype)

    @property
    def _vector(self) -> int:
        most = 4 if self.problem.axes[0].window <= 4 else 2  # A window is held four times over.
        return next(n for n in (most, 2, 1) if self.problem.groups % n == 0)

    def source(self, types: Sequence[Any]) -> Source:
        problem, is_backward, (x, *_) = self.problem, isinstance(self, Backward), types
        sizes = x.shape[-1], problem.axes[0].window, self._vector, _THREADS
        form = ", ".join(f"{n:d}" for n in (*sizes, is_backward, self.has_silu, self.has_resets))
        code = (
            f'#include "tiled/form.h"\nconstexpr CausalForm kForm = {{{form}}};\n'
            f'#include "tiled/machine.cuh"\nusing Stored = {TYPES[problem.dtype.name]};\n'
            '#include "tiled/causal.cuh"\n'
        )
        return Source(f"depthwise_causal_{'backward' if is_backward else 'forward'}", code)

    def _launch(self, *operands: jax.Array) -> Arrays:
        x, w, bias, resets, *dy = operands
        (batch, steps, channels), taps = x.shape, len(w)
        weights = jnp.concatenate([w, bias[None]])
        threads = (1 if is_symbolic(batch) else batch) * channels // self._vector
        chunk = next((n for n in _CHUNK_STEPS if threads * steps >= n * _FULL_THREADS), 32)
        grid = Grid(steps, chunk, 1, -(-channels // (self._vector * _THREADS)), _THREADS)
        shares = jax.ShapeDtypeStruct((batch, -(-steps // chunk), taps + 1, channels), jnp.float32)
        x, *others = (array[:, :, None] for array in (x, *dy))
        return launch(
            self.source([x]),
            grid,
            [x, weights[None, None], resets[..., None, None], *others],
            [x, shares] if dy else [x],
            [1, steps, 1, 1, 1, chunk] if dy else [1, steps, 1, 1],
            description=f"causal depthwise {x.dtype} channels={channels} window={taps}",
            tiling=f"vector={self._vector}",
        )


@dataclasses.dataclass(frozen=True)
class Forward(_Pass, DifferentiableKernel):
    operand_axes = (0, None, None, 0)
    result_axes = (0,)

    def launch(self, *operands: jax.Array) -> Arrays:
        return (self._launch(*operands)[0][:, :, 0],)

    def reference(self, *operands: jax.Array) -> Arrays:
        return (self._convolve(*operands),)

    def forward(self, wanted: tuple[bool, ...], *operands: jax.Array) -> tuple[Arrays, Any]:
        return apply(self, *operands), operands

    def backward(self, wanted: tuple[bool, ...], residuals: Any, cotangents: Arrays) -> Gradients:
        kernel = Backward(self.problem, self.has_silu, self.has_resets)
        dx, dweights = apply(kernel, *residuals, *cotangents)
        total = dweights.sum(0)
        return dx, total[:-1], total[-1], None

    def transpose(self, operands: Any, cotangents: Arrays) -> Gradients:
        (x, taps, _, resets), (dy,) = operands, cotangents
        if self.has_silu or (x is None and taps is None):
            return super().transpose(operands, cotangents)
        zeros = jnp.zeros((self.problem.axes[0].window, dy.shape[-1]), jnp.float32)
        known = jnp.zeros_like(dy) if x is None else x, zeros if taps is None else taps
        return self.backward((), (*known, zeros[0], resets), cotangents)


@dataclasses.dataclass(frozen=True)
class Backward(_Pass):
    """Also takes `dy`. It gives `dx`, and each sequence's gradients of the taps and the bias."""

    operand_axes = (0, None, None, 0, 0)
    result_axes = (0, 0)

    def launch(self, *operands: jax.Array) -> Arrays:
        dx, shares = self._launch(*operands)
        return dx[:, :, 0], shares.sum(1)

    def reference(self, *operands: jax.Array) -> Arrays:
        x, taps, bias, resets, dy = operands

        def of_sequence(x: jax.Array, resets: jax.Array, dy: jax.Array) -> Any:
            convolve = functools.partial(self._convolve, resets=resets)
            dx, dtaps, dbias = jax.vjp(convolve, x, taps, bias)[1](dy)
            return dx, jnp.concatenate([dtaps, dbias[None]])

        return jax.vmap(of_sequence)(x, resets, dy)
