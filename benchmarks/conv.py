"""Ten convolutions, channels last: forward, and forward with both gradients."""

import argparse
import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jax_cudnn as jc
from benchmarks import data, report
from benchmarks.timing import (
    Entry,
    GraphedTorchStep,
    JaxStep,
    TorchStep,
    is_wanted,
    jax_step,
    measure,
    with_gradients,
)

MOST_CALLS, BYTES_OF_MANY_CALLS = 16, 1 << 30


class Shape(NamedTuple):
    x: tuple[int, ...]
    outputs: int
    window: int
    dtype: str
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    transposed: bool = False
    causal: bool = False

    @property
    def rank(self) -> int:
        return len(self.x) - 2

    @property
    def w(self) -> tuple[int, ...]:
        return (*[self.window] * self.rank, self.x[-1] // self.groups, self.outputs)

    @property
    def padding(self) -> tuple[int, int]:
        if self.causal:
            return self.dilation * (self.window - 1), 0
        return (0, 0) if self.transposed else (self.dilation * (self.window // 2),) * 2


SHAPES = {
    "resnet-3x3": Shape((128, 56, 56, 64), 64, 3, "bfloat16"),
    "resnet-stem": Shape((128, 224, 224, 3), 64, 7, "bfloat16", stride=2),
    "depthwise": Shape((128, 56, 56, 96), 96, 7, "bfloat16", groups=96),
    "wide-11x11": Shape((100, 96, 96, 8), 64, 11, "float32"),
    "dilated-1d": Shape((16, 16000, 128), 128, 3, "float32", dilation=8),
    "unet-3d": Shape((2, 64, 64, 64, 32), 64, 3, "bfloat16"),
    "up-2d": Shape((128, 32, 32, 256), 128, 4, "bfloat16", stride=2, transposed=True),
    "up-1d": Shape((16, 1024, 256), 128, 16, "float32", stride=8, transposed=True),
    "up-3d": Shape((1, 64, 64, 32, 64), 1, 3, "bfloat16", stride=2, transposed=True),
    "up-grouped": Shape((32, 32, 32, 256), 256, 4, "bfloat16", 2, groups=32, transposed=True),
}


def run(options: argparse.Namespace) -> dict[str, Any]:
    names = [name for name in SHAPES if is_wanted(name, options)]
    tables = {}
    for mode in options.modes:
        table = tables[mode] = measure(
            entry for name in names for entry in _entries(name, mode == "training", options.peers)
        )
        report.print_table(f"convolution {mode}, ms", table)
        report.print_speedup(table, "None", ["lax", "torch", "graphed"])
        report.print_speedup(table, "None", ["lax"])
        report.print_slowest_first_call(table, "cudnn")
        peaks = [
            (row["cudnn"]["peak_bytes"] / row["lax"]["peak_bytes"], name)
            for name, row in table.items()
            if "lax" in row
        ]
        if peaks:
            print(f"peak memory over lax's, at most: {max(peaks)[0]:.2f}x ({max(peaks)[1]})")
    return tables


def _entries(name: str, training: bool, peers: bool) -> Iterator[Entry]:
    shape = SHAPES[name]
    x = data.normal(shape.x, shape.dtype)
    w = data.normal(shape.w, shape.dtype, 0.05)
    on_cudnn = functools.partial(ours, shape, "cudnn")
    dy = data.like(jax.eval_shape(on_cudnn, w, x), 1.0) if training else None
    yield Entry(name, "cudnn", jax_step(on_cudnn, w, x, dy), times_first_call=True)
    yield Entry(name, "None", jax_step(functools.partial(ours, shape, None), w, x, dy))
    if peers:
        yield Entry(name, "lax", jax_step(functools.partial(in_lax, shape, jax.lax), w, x, dy))
        yield Entry(name, "torch", functools.partial(torch_step, shape, training))
        yield Entry(name, "graphed", lambda: GraphedTorchStep(torch_step(shape, training)))


def operand_sets(shape: Shape) -> list[tuple[jax.Array, ...]]:
    """`(w, dy, x)` for each call of a program. Together they are far larger than the cache."""
    w, x = data.normal(shape.w, shape.dtype, 0.05), data.normal(shape.x, shape.dtype)
    dy = data.like(jax.eval_shape(functools.partial(in_lax, shape, jax.lax), w, x), 1.0)
    count = min(max(BYTES_OF_MANY_CALLS // (x.nbytes + dy.nbytes), 2), MOST_CALLS)
    return [jax.tree.map(jnp.copy, (w, dy, x)) for _ in range(count)]


def many_calls(function: Callable[..., jax.Array], sets: Any, training: bool) -> JaxStep:
    """One program for them all, since a dispatch can cost more than a call."""
    call = with_gradients(function) if training else lambda w, dy, x: function(w, x)
    return JaxStep(lambda sets: sample_of([call(*each) for each in sets]), (sets,), tuple)


def sample_of(results: Any) -> jax.Array:
    """Has all the results written in full, but spares the host an allocation for each."""
    written = jax.lax.optimization_barrier([each.ravel() for each in jax.tree.leaves(results)])
    return jnp.stack([each[0] for each in written])


def per_call(cell: dict[str, float], sets: Any) -> dict[str, float]:
    return {unit: value / len(sets) for unit, value in cell.items()}


def ours(shape: Shape, implementation: str | None, w: jax.Array, x: jax.Array) -> jax.Array:
    function = jc.conv_transpose if shape.transposed else jc.conv
    geometry = {name: getattr(shape, name) for name in ("stride", "dilation", "groups")}
    padding = [shape.padding] * shape.rank
    return function(x, w, padding=padding, implementation=implementation, **geometry)


def in_lax(
    shape: Shape, lax: ModuleType, w: jax.Array, x: jax.Array, layout: str = "N{}C"
) -> jax.Array:
    """`lax` is JAX's or ours."""
    spatial, ones, strides = "XYZ"[: shape.rank], (1,) * shape.rank, (shape.stride,) * shape.rank
    padding = (shape.window - 1,) * 2 if shape.transposed else shape.padding
    return lax.conv_general_dilated(
        x,
        w,
        window_strides=ones if shape.transposed else strides,
        padding=[padding] * shape.rank,
        lhs_dilation=strides if shape.transposed else ones,
        rhs_dilation=(shape.dilation,) * shape.rank,
        dimension_numbers=(layout.format(spatial), f"{spatial}IO", layout.format(spatial)),
        feature_group_count=shape.groups,
    )


def torch_step(shape: Shape, training: bool) -> TorchStep:
    import torch

    torch.backends.cudnn.benchmark = True
    like = {"device": "cuda", "dtype": getattr(torch, shape.dtype)}
    kind = getattr(torch.nn, f"Conv{'Transpose' * shape.transposed}{shape.rank}d")
    geometry = {name: getattr(shape, name) for name in ("stride", "dilation", "groups")}
    geometry["padding"] = shape.padding[0]
    module = kind(shape.x[-1], shape.outputs, shape.window, bias=False, **geometry, **like)
    x = torch.randn(shape.x, **like).movedim(-1, 1)
    if shape.rank == 1:
        x = x.contiguous()  # PyTorch has no channels-last form in one dimension
    else:
        module.to(memory_format=torch.channels_last if shape.rank == 2 else torch.channels_last_3d)
    # It pads both ends alike.
    function = (lambda x: module(x)[..., : shape.x[1]]) if shape.causal else module
    dy = torch.randn_like(function(x)) if training else None
    return TorchStep(function, x, [module.weight], dy)
