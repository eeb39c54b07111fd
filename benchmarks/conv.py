"""Ten convolutions, channels last: forward, and forward with both gradients."""

import argparse
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

import jax_cudnn as jc
from benchmarks import data, report
from benchmarks.timing import Entry, TorchStep, is_wanted, jax_step, measure


class Shape(NamedTuple):
    x: tuple[int, ...]
    outputs: int
    window: int
    dtype: str
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    transposed: bool = False

    @property
    def rank(self) -> int:
        return len(self.x) - 2

    @property
    def padding(self) -> int:
        return 0 if self.transposed else self.dilation * (self.window // 2)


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
        report.print_speedup(table, "cudnn", ["lax", "torch"])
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
    w_shape = (*[shape.window] * shape.rank, shape.x[-1] // shape.groups, shape.outputs)
    w = data.normal(w_shape, shape.dtype, 0.05)
    ours = functools.partial(_ours, shape)
    dy = data.like(jax.eval_shape(ours, w, x), 1.0) if training else None
    yield Entry(name, "cudnn", jax_step(ours, w, x, dy), times_first_call=True)
    if peers:
        yield Entry(name, "lax", jax_step(functools.partial(_lax, shape), w, x, dy))
        yield Entry(name, "torch", functools.partial(_torch_step, shape, training))


def _ours(shape: Shape, w: jax.Array, x: jax.Array) -> jax.Array:
    function = jc.conv_transpose if shape.transposed else jc.conv
    geometry = {name: getattr(shape, name) for name in ("stride", "padding", "dilation", "groups")}
    return function(x, w, implementation="cudnn", **geometry)


def _lax(shape: Shape, w: jax.Array, x: jax.Array) -> jax.Array:
    spatial, ones, strides = "XYZ"[: shape.rank], (1,) * shape.rank, (shape.stride,) * shape.rank
    padding = shape.window - 1 if shape.transposed else shape.padding
    return jax.lax.conv_general_dilated(
        x,
        w,
        window_strides=ones if shape.transposed else strides,
        padding=[(padding, padding)] * shape.rank,
        lhs_dilation=strides if shape.transposed else ones,
        rhs_dilation=(shape.dilation,) * shape.rank,
        dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
        feature_group_count=shape.groups,
    )


def _torch_step(shape: Shape, training: bool) -> TorchStep:
    import torch

    torch.backends.cudnn.benchmark = True
    like = {"device": "cuda", "dtype": getattr(torch, shape.dtype)}
    kind = getattr(torch.nn, f"Conv{'Transpose' * shape.transposed}{shape.rank}d")
    geometry = {name: getattr(shape, name) for name in ("stride", "padding", "dilation", "groups")}
    module = kind(shape.x[-1], shape.outputs, shape.window, bias=False, **geometry, **like)
    x = torch.randn(shape.x, **like).movedim(-1, 1)
    if shape.rank == 1:
        x = x.contiguous()  # PyTorch has no channels-last form in one dimension
    else:
        module.to(memory_format=torch.channels_last if shape.rank == 2 else torch.channels_last_3d)
    dy = torch.randn_like(module(x)) if training else None
    return TorchStep(module, x, [module.weight], dy)
