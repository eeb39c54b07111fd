"""The matrices' gradients, each of which is one matmul over all steps and sequences."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import Precision

from jax_cudnn import _extension
from jax_cudnn._precision import ResolvedPrecision, is_narrow
from jax_cudnn._recurrence import arrays, device
from jax_cudnn._recurrence.arrays import Sizes
from jax_cudnn._recurrence.parts import BATCH_AXIS, Kind, Part
from jax_cudnn._recurrence.problem import Problem
from jax_cudnn._select.thresholds import Gpu, Gradients
from jax_cudnn._shapes import is_symbolic, resize_units
from jax_cudnn._tiled.emit import TYPES
from jax_cudnn._tiled.launch import Source
from jax_cudnn._transforms.derivatives import spread
from jax_cudnn._transforms.kernel import Arrays

_TILE_GATES, _SLAB_BYTES, _QUAD = 256, 128, 4  # as in the kernel


class Product(NamedTuple):
    """What a matrix's gradient is made of."""

    matrix: jax.Array  # [m, d, g, i]
    dgates: jax.Array  # [m, t, b, d, g]
    factor: jax.Array  # [m, t, b, d or 1, i], which the matrix multiplied
    precision: ResolvedPrecision
    last_dgates: jax.Array | None = None  # which take the place of as many of `dgates`


def gradients(problem: Problem, products: Sequence[Product | None]) -> list[Any]:
    """Two neighbours with the same `dgates` may share a pass over them."""
    found = list[jax.Array]()
    for _, group in itertools.groupby(filter(None, products), lambda each: _key(problem, each)):
        alike = list(group)
        found += (a for n in range(0, len(alike), 2) for a in _gradients(problem, alike[n : n + 2]))
    for n, product in enumerate(filter(None, products)):
        if product.last_dgates is not None:
            (last,) = _gradients(problem, [product._replace(dgates=product.last_dgates)])
            found[n] = jnp.concatenate([found[n][:, :, : -last.shape[2]], last], axis=2)
    return spread(tuple(map(bool, products)), found)


def gains_by_sharing(problem: Problem, inputs: int, sizes: Sizes) -> bool:
    """Whether a matmul that adds to only some of the input's sums should share their gradients.

    That moves fewer bytes and saves a pass, but multiplies the input's other gates in vain.
    """
    one_pass = OnePass(problem, problem.cell.input_gates * problem.hidden, (inputs, problem.hidden))
    return (
        not is_symbolic(inputs)
        and inputs + problem.hidden <= Gradients.MOST_SHARING_WIDTH
        and one_pass.tiling(sizes) is not None
        and math.prod(sizes) * problem.hidden >= Gradients.MANY_UNITS
        and all(shape.result_units == problem.hidden for shape in problem.shapes)
        and not problem.layer.has_exact_matmuls
    )


def _key(problem: Problem, product: Product) -> Any:
    """What is equal for two that can share a pass, or None if only XLA can take it."""
    dgates, width = product.dgates, product.factor.shape[-1]
    # The gradients from quick matmuls have no more digits than TF32 anyway.
    needs_digits = problem.layer.has_exact_matmuls and is_narrow(width)
    allows_tf32 = product.precision in (Precision.DEFAULT, Precision.HIGH) and not needs_digits
    has_digits = dgates.itemsize == 2 or (dgates.itemsize == 4 and allows_tf32)
    fits = not is_symbolic(width) and width > 0 and dgates.shape[-1] * dgates.itemsize % 16 == 0
    return id(dgates) if has_digits and fits else None


def _gradients(problem: Problem, products: Sequence[Product]) -> Sequence[jax.Array]:
    dgates, widths = products[0].dgates, [each.factor.shape[-1] for each in products]
    kernel = OnePass(problem, dgates.shape[-1], tuple(n + -n % _QUAD for n in widths))
    if _key(problem, products[0]) and kernel.tiling(kernel.sizes([dgates])):
        factors = map(resize_units, (each.factor for each in products), widths, kernel.widths)
        return list(map(resize_units, kernel.on_trees([dgates, *factors]), kernel.widths, widths))
    # Explicit sharding won't guess that a sum over the batch is to be replicated.
    shardings = (jax.typeof(each.matrix).sharding for each in products)
    return [
        _on_xla(problem, *each[1:4], sharding if sharding.mesh.explicit_axes else None)
        for each, sharding in zip(products, shardings, strict=True)
    ]


def _on_xla(
    problem: Problem, dgates: Any, factor: Any, precision: ResolvedPrecision, sharding: Any = None
) -> jax.Array:
    inner = arrays.fitting_inner_batch(problem.inner_batch, dgates.shape[BATCH_AXIS])
    rows = "mabc" if inner else "mab"  # `einsum` sums in the order of the alphabet.
    dgates, factor = (arrays.to_storage(array, inner) for array in (dgates, factor))
    is_shared = factor.shape[-2] < dgates.shape[-2]
    return jnp.einsum(
        f"{rows}dg,{rows}{'' if is_shared else 'd'}h->mdgh",
        dgates,
        factor.squeeze(-2) if is_shared else factor,
        precision=precision,
        out_sharding=sharding,
    )


class Tiling(NamedTuple):
    tile_columns: int
    split_rows: int  # Each so many rows have blocks of their own, whose shares are then added up.

    def source(self, dtype: np.dtype) -> Source:
        code = f"""#include "recurrence/gradients/layout.h"
#include "common/types.cuh"
using namespace jax_cudnn::recurrence;
using Element = {TYPES[dtype.name]};
constexpr int kColumns = {self.tile_columns};
#include "recurrence/gradients/kernel.cuh"
"""
        return Source("recurrence_gradients", code)


@dataclasses.dataclass(frozen=True)
class OnePass(Part):
    """From `dgates` and one or two factors to their matrices' gradients, on Hopper."""

    gates: int
    widths: tuple[int, ...]
    may_launch: bool = True

    def kinds(self) -> tuple[Any, Any]:
        return [Kind.PER_STEP] * (1 + len(self.widths)), [Kind.SHARED] * len(self.widths)

    def for_any_gpu(self) -> Self:
        return dataclasses.replace(self, may_launch=False)

    def microseconds(self, sizes: Sizes, copies: int) -> float:
        products = 0 if is_symbolic(*sizes) else math.prod(sizes) * self.gates * sum(self.widths)
        return copies * products * self.problem.dtype.itemsize / Gpu.TENSOR_CORE_BYTES

    def tiling(self, sizes: Sizes) -> Tiling | None:
        """The tiling that should finish first, or None if this is better left to XLA."""
        if not self.may_launch or is_symbolic(*sizes) or not device.all_are_hopper():
            return None
        rows = sizes.steps * sizes.batch
        itemsize, width = self.problem.dtype.itemsize, sum(self.widths)
        is_large = Gradients.FEWEST_ROWS <= rows < 2**30 and self.gates >= Gradients.FEWEST_GATES
        is_bound_by_memory = (
            width <= Gradients.MOST_16_BIT_WIDTH
            and math.prod(sizes) * self.gates >= Gradients.FEWEST_16_BIT_VALUES
        )
        if sizes.members > 1 or not is_large or (itemsize == 2 and not is_bound_by_memory):
            return None
        resident = min(limits.resident_clusters[0] for limits in device.limits_or_h100())
        gate_tiles, slab = sizes.directions * -(-self.gates // _TILE_GATES), _SLAB_BYTES // itemsize
        values = sizes.directions * self.gates * width

        def microseconds(tiling: Tiling) -> float:
            columns, split_rows = tiling
            splits, slabs = -(-rows // split_rows), split_rows // slab
            waves = -(-splits * gate_tiles * -(-width // columns) // resident)
            block = Gradients.START + slabs * (Gradients.SLAB + columns * Gradients.COLUMN)
            adding = Gpu.LAUNCH_MICROSECONDS + 8 * splits * values / Gpu.BYTES_A_MICROSECOND
            return waves * block + (splits > 1) * adding

        counts = range(1, min(max(Gradients.MOST_SHARED_VALUES // values, 1), resident) + 1)
        lengths = sorted({-(-rows // (splits * slab)) * slab for splits in counts})
        return min(
            (Tiling(n, length) for n in (128, 64, 32) for length in lengths), key=microseconds
        )

    def sources(self, sizes: Sizes, limits: Any) -> list[str]:
        source = (tiling := self.tiling(sizes)) and tiling.source(self.problem.dtype)
        return [device.dumped(source.name, source.text)] if source else []

    def launch(self, *operands: jax.Array) -> Arrays:
        if not (tiling := self.tiling(sizes := self.sizes(operands))):
            return self.reference(*operands)
        inner = arrays.fitting_inner_batch(self.problem.inner_batch, sizes.batch)
        rows = sizes.steps * sizes.batch
        shape = -(-rows // tiling.split_rows), sizes.directions, self.gates
        shares = _extension.call(
            "fused_gradients",
            [jax.ShapeDtypeStruct((*shape, width), jnp.float32) for width in self.widths],
            *(arrays.to_storage(a, inner).reshape(rows, *a.shape[-2:]) for a in operands),
            source=tiling.source(self.problem.dtype).code,
            dtype=self.problem.dtype.name,
            **jax.tree.map(np.int64, tiling._asdict()),
        )
        return [each.sum(axis=0, keepdims=True).astype(self.problem.dtype) for each in shares]

    def reference(self, *operands: jax.Array) -> Arrays:
        dgates, *factors = operands
        return [_on_xla(self.problem, dgates, factor, self.problem.precision) for factor in factors]
