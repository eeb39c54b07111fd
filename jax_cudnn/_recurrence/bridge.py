"""The matmul that feeds a layer in a chain, with the dropout before it, and its transpose."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn._precision import is_narrow
from jax_cudnn._recurrence import arrays, inputs
from jax_cudnn._recurrence.arrays import Sizes
from jax_cudnn._recurrence.matrices import Product
from jax_cudnn._recurrence.parts import BATCH_AXIS, Kind, Link
from jax_cudnn._select.thresholds import Gpu
from jax_cudnn._shapes import Size, is_symbolic
from jax_cudnn._transforms.kernel import Arrays


class Feed(NamedTuple):
    """A bridge's operands."""

    rows: Any  # [m, t, b, 1, i], or backward [m, t, b, d, g]
    matrix: Any  # [m, d, g, i]
    constant: Any = None  # [m, d, g], which is added before rounding and has no gradient
    mask: Any = None  # [m, t, b, 1, i], false for each value that is dropped


def in_tf32(array: jax.Array) -> jax.Array:
    return jax.lax.reduce_precision(array, exponent_bits=8, mantissa_bits=10)


@dataclasses.dataclass(frozen=True)
class Bridge(Link):
    """Its problem is that of the layer that it feeds. Where it runs alone, XLA runs it."""

    gates: int
    inputs: int
    has_constant: bool = False
    kept: float | None = None  # the share of the inputs that dropout keeps
    is_backward: bool = False

    @property
    def transposed(self) -> Self:
        return dataclasses.replace(self, has_constant=False, is_backward=True)

    @property
    def fits_kernel(self) -> bool:
        """Whether TF32 has as many digits as XLA would give it."""
        allows_tf32 = self.problem.precision != jax.lax.Precision.HIGHEST
        is_wide = self.gates > inputs.NARROW_GATE_UNITS and not is_narrow(self.inputs)
        return self.problem.dtype.itemsize == 2 or (allows_tf32 and is_wide)

    @property
    def result_dtype(self) -> np.dtype:
        return self.problem.dtype if self.is_backward else self.problem.input_dtype

    def kinds(self) -> tuple[Any, Any]:
        constant, mask = Kind.SHARED.if_any(self.has_constant), Kind.PER_STEP.if_any(self.kept)
        return Feed(Kind.PER_STEP, Kind.SHARED, constant, mask), Kind.PER_STEP

    def result_types(self, sizes: Sizes) -> Sequence[Any]:
        row = (1, self.inputs) if self.is_backward else (sizes.directions, self.gates)
        return [jax.ShapeDtypeStruct((*sizes[:3], *row), self.result_dtype)]

    def attributes(self, batch: Size) -> dict[str, Any]:
        return {
            "depth": np.int64(self.gates if self.is_backward else self.inputs),
            "columns": np.int64(self.inputs if self.is_backward else self.gates),
            "mask": np.int64(1 + self.is_backward if self.kept else 0),  # as `Mask` numbers them
            "factor": np.float32(1 / (self.kept or 1)),
            "inner_batch": np.int64(arrays.fitting_inner_batch(self.problem.inner_batch, batch)),
            "fits_kernel": self.fits_kernel,
            "has_biases": self.has_constant,
            "descends": self.problem.is_reversed[0] != self.is_backward,
            "dtype": self.problem.dtype.name,
            "result_dtype": self.result_dtype.name,
        }

    def microseconds(self, sizes: Sizes, copies: int) -> float:
        rows = 0 if is_symbolic(*sizes) else copies * math.prod(sizes)
        return rows * self.inputs * self.gates * self.problem.dtype.itemsize / Gpu.TENSOR_CORE_BYTES

    def sources(self, sizes: Sizes, limits: Any) -> list[str]:
        return []

    def for_kernel(self, feed: Feed) -> Feed:
        """Readies the operands for our own kernel, whose tensor cores would cut digits off."""
        matrix, constant = feed.matrix.mT if self.is_backward else feed.matrix, feed.constant
        return feed._replace(
            matrix=in_tf32(matrix) if matrix.itemsize == 4 else matrix,
            constant=None if constant is None else constant.astype(jnp.float32),
        )

    def launch(self, *operands: jax.Array) -> Arrays:
        return self.reference(*operands)

    def reference(self, *operands: jax.Array) -> Arrays:
        rows, matrix, constant, mask = self.named(operands)
        inner = arrays.fitting_inner_batch(self.problem.inner_batch, rows.shape[BATCH_AXIS])
        if self.is_backward:
            found = jnp.einsum(
                "m...dg,mdgi->m...i",
                arrays.to_storage(rows, inner),
                matrix,
                precision=self.problem.precision,
            )
            return [self.dropped(arrays.from_storage(found[..., None, :], inner), mask)]
        rows = arrays.to_storage(self.dropped(rows, mask), inner).squeeze(-2)
        multiply = jax.vmap(functools.partial(inputs.from_input, self.problem))
        return [arrays.from_storage(multiply(rows, matrix, constant), inner)]

    def product(self, feed: Feed, dgates: jax.Array) -> Product:
        factor = self.dropped(feed.rows, feed.mask)
        return Product(feed.matrix, dgates, factor, self.problem.precision)

    def dropped(self, values: jax.Array, mask: jax.Array) -> jax.Array:
        return jnp.where(mask, values / self.kept, 0) if self.kept else values
