"""The passes of a depthwise convolution. They follow the same rules as cuDNN's."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jax_cudnn._conv import kernels
from jax_cudnn._conv.fused import call, tiling
from jax_cudnn._conv.fused.work import Work
from jax_cudnn._conv.geometry import Axis
from jax_cudnn._shapes import is_symbolic
from jax_cudnn._transforms import apply
from jax_cudnn._transforms.kernel import Arrays, BatchAxes, Gradients


class _Depthwise(kernels.Pass):
    """Channels come last. A group has either one input or one output."""

    name: ClassVar[str]

    adds_channels_when_mapped = False

    def prepare(self, *types: Any) -> None:
        call.compile_ahead(self.attributes)

    def mapped(self, operands: Arrays, dims: BatchAxes, size: int) -> Arrays | None:
        # The kernels are compiled for their channels.
        return None if is_symbolic(size) else super().mapped(operands, dims, size)

    @property
    def work(self) -> Work:
        problem, (outputs, *_, inputs) = self.problem, self.w_shape
        rows, columns = (Axis(size=1, window=1), *problem.axes)[-2:]
        rows, columns = (a if a.window > 1 else a._replace(dilation=1) for a in (rows, columns))
        channels = problem.groups * inputs, outputs
        return Work(self.name, rows, columns, *channels, problem.dtype)

    @property
    def attributes(self) -> dict[str, Any]:
        return call.attributes(self.work, self.problem.tuning)

    def _run(self, other: type[kernels.Pass], *operands: Any) -> jax.Array:
        own = (kind for kind in (Forward, BackwardData, BackwardWeights) if issubclass(kind, other))
        return super()._run(next(own), *operands)

    def _to_image(self, array: jax.Array) -> jax.Array:
        return array[:, None] if len(self.problem.axes) == 1 else array

    def _from_image(self, image: jax.Array) -> jax.Array:
        return image[:, 0] if len(self.problem.axes) == 1 else image

    def _to_taps(self, w: jax.Array) -> jax.Array:
        return jnp.moveaxis(w, 0, -2).reshape(self.work.taps, -1)

    def _from_taps(self, w: jax.Array) -> jax.Array:
        outputs, *window, inputs = self.w_shape
        return jnp.moveaxis(w.reshape(*window, outputs, inputs), -2, 0)

    def _launch_backward(self, dy: jax.Array, *others: jax.Array) -> Arrays:
        return call.backward(self.work, self.problem.tuning, self._to_image(dy), *others)


class Forward(_Depthwise, kernels.Forward):
    name = "forward"

    @property
    def attributes(self) -> dict[str, Any]:
        epilogue = self.has_bias, self.has_residual, self.problem.relu
        return call.attributes(self.work, self.problem.tuning, *epilogue)

    def launch(self, *operands: jax.Array) -> Arrays:
        x, w, *terms = operands
        if self.has_residual:
            terms[-1] = self._to_image(terms[-1])
        y = call.forward(self.work, self.attributes, self._to_image(x), self._to_taps(w), *terms)
        return (self._from_image(y),)

    def _gradients(self, wanted: tuple[bool, ...], x: Any, w: Any, dy: jax.Array) -> Gradients:
        if all(wanted[:2]) and tiling.shares_a_pass(self.work, self.problem.tuning.algorithm):
            plain = dataclasses.replace(self.problem, relu=False)
            return tuple(apply(Backward(plain, self.w_shape), x, w, dy))
        return super()._gradients(wanted, x, w, dy)


class BackwardData(_Depthwise, kernels.BackwardData):
    name = "backward_data"

    def launch(self, *operands: jax.Array) -> Arrays:
        dy, w = operands
        (dx,) = self._launch_backward(dy, self._to_taps(w))
        return (self._from_image(dx),)


class BackwardWeights(_Depthwise, kernels.BackwardWeights):
    name = "backward_weights"

    def _launch_with_padding(self, x: jax.Array, dy: jax.Array) -> jax.Array:
        (dw,) = self._launch_backward(dy, self._to_image(x))
        return self._from_taps(dw)


class Backward(_Depthwise):
    """`(x, w, dy) -> (dx, dw)`."""

    name = "backward"
    operand_axes = (0, None, 0)
    result_axes = (0, None)

    def launch(self, *operands: jax.Array) -> Arrays:
        x, w, dy = operands
        dx, dw = self._launch_backward(dy, self._to_taps(w), self._to_image(x))
        return self._from_image(dx), self._from_taps(dw)

    def reference(self, *operands: jax.Array) -> Arrays:
        (x, w, dy), fields = operands, (self.problem, self.w_shape)
        return *BackwardData(*fields).reference(dy, w), *BackwardWeights(*fields).reference(x, dy)

    def mapped(self, operands: Arrays, dims: BatchAxes, size: int) -> Arrays:
        return jax.vmap(self._apart, dims)(*operands)

    def forward(self, wanted: tuple[bool, ...], *operands: jax.Array) -> tuple[Arrays, Any]:
        return apply(self, *operands), operands

    def backward(self, wanted: tuple[bool, ...], residuals: Any, cotangents: Arrays) -> Gradients:
        (x, w, dy), (like_x, like_w) = residuals, cotangents
        return (
            self._run(BackwardData, dy, like_w) if wanted[0] else None,
            self._run(BackwardWeights, like_x, dy) if wanted[1] else None,
            self._run(Forward, like_x, w) + self._run(Forward, x, like_w) if wanted[2] else None,
        )

    def transpose(self, operands: Sequence[jax.Array | None], cotangents: Arrays) -> Gradients:
        return self.backward(tuple(operand is None for operand in operands), operands, cotangents)

    def _apart(self, x: jax.Array, w: jax.Array, dy: jax.Array) -> Arrays:
        return self._run(BackwardData, dy, w), self._run(BackwardWeights, x, dy)
