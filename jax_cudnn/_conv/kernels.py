"""The three passes of a convolution, on cuDNN. The gradient of each is made of the other two."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn import _extension
from jax_cudnn._arguments import accumulator_dtype
from jax_cudnn._conv import cropping, xla
from jax_cudnn._conv.blocks import Blocks, blocks_for
from jax_cudnn._conv.geometry import Axis, adjoint
from jax_cudnn._conv.problem import Problem
from jax_cudnn._conv.restating import Restatement
from jax_cudnn._transforms import DifferentiableKernel, apply
from jax_cudnn._transforms.kernel import Arrays, BatchAxes, Gradients
from jax_cudnn._transforms.rules import apply_folded
from jax_cudnn._transforms.sharding import vary_alike
from jax_cudnn._tuning import tuning_attributes

PASSES = ("forward", "backward_data", "backward_weights")


@dataclasses.dataclass(frozen=True)
class Pass(DifferentiableKernel):
    """`x`, `w` and `y` share one layout, channels first or last. `w` starts with its outputs."""

    problem: Problem
    w_shape: tuple[int, ...]

    # Which of x, w and y the two operands are, and then the result.
    roles: ClassVar[str]
    adds_channels_when_mapped: ClassVar[bool] = True

    def runs_as_reference(self, *types: Any) -> bool:
        return self.problem.on_xla

    @property
    def xla_may_partition_reference(self) -> bool:
        return not self.problem.is_mapped

    def forward(self, wanted: tuple[bool, ...], *operands: jax.Array) -> tuple[Arrays, Any]:
        (result,) = apply(self, *operands)
        first, second = operands[:2]
        residuals = first if wanted[1] else None, second if wanted[0] else None
        return (result,), (*residuals, result if self.problem.relu else None)

    def transpose(self, operands: Sequence[jax.Array | None], cotangents: Arrays) -> Gradients:
        wanted = tuple(operand is None for operand in operands)
        if self.problem.relu or all(wanted[:2]):
            return super().transpose(operands, cotangents)
        return self.backward(wanted, (*operands[:2], None), cotangents)

    def mapped(self, operands: Arrays, dims: BatchAxes, size: int) -> Arrays | None:
        """Maps in one call, with a group for each member. Those that share x or y add channels."""
        channel, problem = self._channel_axis, self.problem
        shared = [role for role, dim in zip(self.roles, dims, strict=False) if dim is None]
        axes: dict[str, int | None] = {"x": channel, "w": 0, "y": channel}
        if problem.groups == 1 and shared and self.adds_channels_when_mapped:
            axes |= {"x": None} if shared == ["x"] else {"y": None, "w": channel}
        else:
            problem = dataclasses.replace(problem, groups=problem.groups * size)
        w_shape = tuple(n * size if i == axes["w"] else n for i, n in enumerate(self.w_shape))
        kernel = type(self)(dataclasses.replace(problem, is_mapped=True), w_shape)
        *operand_axes, axis = (axes[role] for role in self.roles)
        (result,) = apply_folded(kernel, operands, dims, size, tuple(operand_axes), (axis,))
        return (jnp.moveaxis(result, axis or 0, 0),)

    def _run(self, other: type["Pass"], *operands: Any) -> jax.Array:
        plain = dataclasses.replace(self.problem, relu=False)
        return apply(other(plain, self.w_shape), *operands)[0]

    @property
    def _channel_axis(self) -> int:
        return self.problem.dimension_numbers.lhs_spec[1]

    def _shape(self, batch: int, sizes: Sequence[int], channels: int) -> tuple[int, ...]:
        return (batch, channels, *sizes) if self._channel_axis == 1 else (batch, *sizes, channels)

    def _x_shape(self, batch: int, axes: Sequence[Axis], w: jax.Array) -> tuple[int, ...]:
        channels = self.problem.groups * w.shape[self._channel_axis]
        return self._shape(batch, [axis.size for axis in axes], channels)

    @property
    def _blocks(self) -> Blocks | None:
        return blocks_for(self.problem, self.w_shape[self._channel_axis], self.w_shape[0])

    def _call(
        self, name: str, axes: Sequence[Axis], shape: tuple[int, ...], *operands: jax.Array
    ) -> jax.Array:
        def each_axis(field: str) -> np.ndarray:
            return np.array([getattr(axis, field) for axis in axes], np.int64)

        return _extension.call(
            f"conv_{name}",
            [jax.ShapeDtypeStruct(shape, self.problem.dtype)],
            *operands,
            channels_last=self._channel_axis != 1,
            stride=each_axis("stride"),
            dilation=each_axis("dilation"),
            pad_before=each_axis("before"),
            pad_after=each_axis("after"),
            highest_precision=self.problem.precision == jax.lax.Precision.HIGHEST,
            **tuning_attributes(self.problem.tuning),
        )[0]

    def _transpose_reference(self, linear: Any, shape: tuple[int, ...], dy: jax.Array) -> Arrays:
        zeros, _ = vary_alike((jnp.zeros(shape, dy.dtype), dy))
        return jax.vjp(linear, zeros)[1](dy)


@dataclasses.dataclass(frozen=True)
class Forward(Pass):
    """`(x, w, [bias], [residual]) -> y`."""

    has_bias: bool = False
    has_residual: bool = False

    roles = "xwy"
    result_axes = (0,)

    @property
    def operand_axes(self) -> BatchAxes:
        return (0, None) + (None,) * self.has_bias + (0,) * self.has_residual

    def launch(self, *operands: jax.Array) -> Arrays:
        x, w, *terms = operands
        if self.problem.relu:  # cuDNN's own would turn a NaN into 0
            plain = Forward(dataclasses.replace(self.problem, relu=False), self.w_shape)
            (y,) = plain.launch(x, w)
            return (xla.epilogue(self.problem, y, *self._name_terms(terms, absent=None)),)
        sizes = [axis.output_size for axis in self.problem.axes]
        bias, residual = self._name_terms(terms, absent=jnp.zeros(0, x.dtype))
        shape = self._shape(x.shape[0], sizes, w.shape[0])
        form = Restatement(self.problem, self._blocks)
        x, w = form.to_input(x), form.to_kernel(w)
        return (self._call("forward", form.axes, shape, x, w, bias, residual),)

    def reference(self, *operands: jax.Array) -> Arrays:
        x, w, *terms = operands
        return (xla.run(self.problem, x, w, *self._name_terms(terms, absent=None)),)

    def mapped(self, operands: Arrays, dims: BatchAxes, size: int) -> Arrays | None:
        if len(operands) == 2 and not self.problem.relu:
            return super().mapped(operands, dims, size)

        def apart(x: jax.Array, w: jax.Array, *terms: jax.Array) -> Arrays:
            y = self._run(Forward, x, w)
            return (xla.epilogue(self.problem, y, *self._name_terms(terms, absent=None)),)

        return jax.vmap(apart, dims)(*operands)

    def backward(self, wanted: tuple[bool, ...], residuals: Any, cotangents: Arrays) -> Gradients:
        (x, w, y), (dy,) = residuals, cotangents
        if y is not None:
            dy = jnp.where(y > 0, dy, 0)
        gradients = [*self._gradients(wanted, x, w, dy)]
        if self.has_bias:
            total = dy.sum(range(dy.ndim - 1), dtype=accumulator_dtype(dy.dtype))
            gradients.append(total.astype(dy.dtype))
        return (*gradients, dy) if self.has_residual else tuple(gradients)

    def _gradients(self, wanted: tuple[bool, ...], x: Any, w: Any, dy: jax.Array) -> Gradients:
        return (
            self._run(BackwardData, dy, w) if wanted[0] else None,
            self._run(BackwardWeights, x, dy) if wanted[1] else None,
        )

    def _name_terms(self, terms: Arrays, absent: Any) -> tuple[Any, Any]:
        return terms[0] if self.has_bias else absent, terms[-1] if self.has_residual else absent


@dataclasses.dataclass(frozen=True)
class BackwardData(Pass):
    """`(dy, w) -> dx`, which is also a transposed convolution."""

    roles = "ywx"
    operand_axes = (0, None)
    result_axes = (0,)

    def launch(self, *operands: jax.Array) -> Arrays:
        (dy, w), problem = operands, self.problem
        is_depthwise = 1 != problem.groups == w.shape[0] and w.shape[self._channel_axis] == 1
        if is_depthwise and all(axis.stride == 1 for axis in problem.axes):
            # The same sums as a forward pass, for which cuDNN's kernel is twice as fast.
            axes = tuple(map(adjoint, problem.axes))
            flipped = jnp.flip(w, problem.dimension_numbers.rhs_spec[2:])
            return Forward(dataclasses.replace(problem, axes=axes), w.shape).launch(dy, flipped)
        blocks = self._blocks
        # Windows that overlap are rounded apart. A transposed layer's 16-bit values round once.
        rounds_twice = blocks and blocks.overlapping and problem.dtype.itemsize == 2
        form = Restatement(problem, None if rounds_twice and problem.transposed_strides else blocks)
        w = form.to_kernel(w)
        shape = self._x_shape(dy.shape[0], form.axes, w)
        return (form.from_input(self._call("backward_data", form.axes, shape, dy, w)),)

    def reference(self, *operands: jax.Array) -> Arrays:
        dy, w = operands
        shape = self._x_shape(dy.shape[0], self.problem.axes, w)
        return self._transpose_reference(lambda x: xla.run(self.problem, x, w), shape, dy)

    def backward(self, wanted: tuple[bool, ...], residuals: Any, cotangents: Arrays) -> Gradients:
        (dy, w, _), (x,) = residuals, cotangents
        return (
            self._run(Forward, x, w) if wanted[0] else None,
            self._run(BackwardWeights, x, dy) if wanted[1] else None,
        )


@dataclasses.dataclass(frozen=True)
class BackwardWeights(Pass):
    """`(x, dy) -> dw`."""

    roles = "xyw"
    operand_axes = (0, 0)
    result_axes = (None,)

    def launch(self, *operands: jax.Array) -> Arrays:
        x, dy = operands
        with_padding = functools.partial(self._launch_with_padding, x)
        return (cropping.weight_gradient(self.problem, with_padding, dy),)

    def _launch_with_padding(self, x: jax.Array, dy: jax.Array) -> jax.Array:
        form = Restatement(self.problem, self._blocks, needs_even_padding=True)
        shape = form.kernel_shape(self.w_shape)
        dw = self._call("backward_weights", form.axes, shape, form.to_input(x), dy)
        return form.from_kernel(dw)

    def reference(self, *operands: jax.Array) -> Arrays:
        x, dy = operands
        linear = functools.partial(xla.run, self.problem, x)

        def with_padding(dy: jax.Array) -> jax.Array:
            return self._transpose_reference(linear, self.w_shape, dy)[0]

        return (cropping.weight_gradient(self.problem, with_padding, dy),)

    def backward(self, wanted: tuple[bool, ...], residuals: Any, cotangents: Arrays) -> Gradients:
        (x, dy, _), (w,) = residuals, cotangents
        return (
            self._run(BackwardData, dy, w) if wanted[0] else None,
            self._run(Forward, x, w) if wanted[1] else None,
        )
