"""Restates one pass in the form that cuDNN gets, and brings its result back."""

import dataclasses
from collections.abc import Sequence

import jax

from jax_cudnn._conv import geometry, xla
from jax_cudnn._conv.blocks import Blocks
from jax_cudnn._conv.geometry import Axis, Translation
from jax_cudnn._conv.problem import Problem


@dataclasses.dataclass(frozen=True)
class Restatement:
    """Another form of a convolution, which gives the same `y`."""

    problem: Problem
    blocks: Blocks | None
    # Some of cuDNN's engines take uneven padding, and then give a wrong weight gradient.
    needs_even_padding: bool = False

    @property
    def steps(self) -> Sequence[Translation]:
        if self.blocks:
            return self.blocks.steps  # which leave cuDNN no padding
        steps = [geometry.translate(axis) for axis in self.problem.axes]
        return [_evened(step) for step in steps] if self.needs_even_padding else steps

    @property
    def axes(self) -> list[Axis]:
        return [step.axis for step in self.steps]

    def kernel_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if self.blocks is None:
            return shape
        return shape[0], *(axis.window for axis in self.axes), self.blocks.aligned_depth

    def to_input(self, x: jax.Array) -> jax.Array:
        x = xla.pad(self.problem, x, [step.margins for step in self.steps])
        return self.blocks.gather_input(x) if self.blocks else x

    def from_input(self, dx: jax.Array) -> jax.Array:
        dx = self.blocks.scatter_input(dx) if self.blocks else dx
        return xla.pad(self.problem, dx, [(-a, -b) for (a, b), *_ in self.steps])

    def to_kernel(self, w: jax.Array) -> jax.Array:
        return self.blocks.gather(w) if self.blocks else w

    def from_kernel(self, dw: jax.Array) -> jax.Array:
        return self.blocks.scatter(dw) if self.blocks else dw


def _evened(step: Translation) -> Translation:
    (before, after), axis, _ = geometry.even_out(step.axis)
    return Translation((step.margins[0] + before, step.margins[1] + after), axis)
