"""Each distinct convolution of ResNet-50 and MobileNetV2, with None beside `jax.lax`."""

import argparse
import functools
from types import ModuleType
from typing import Any

import jax

import jax_cudnn as jc
from benchmarks import report
from benchmarks.conv import Shape, in_lax, many_calls, operand_sets, per_call
from benchmarks.stock import imagenet
from benchmarks.timing import Entry, JaxStep, is_wanted, measure


def run(options: argparse.Namespace) -> dict[str, Any]:
    models = [model for name, model in imagenet.MODELS.items() if is_wanted(name, options)]
    shapes = {_name(shape): shape for model in models for shape in convolutions(model)}
    sets = {name: operand_sets(shape) for name, shape in shapes.items() if _leaves_xla(shape)}
    print(f"None is jax.lax itself for {len(shapes) - len(sets)} of {len(shapes)} layers")
    tables = {}
    for mode in options.modes:
        entries = (
            Entry(name, column, _step(shapes[name], lax, sets[name], mode))
            for name in sets
            for column, lax in (("None", jc.lax), ("lax", jax.lax))
        )
        table = tables[mode] = {
            name: {column: per_call(cell, sets[name]) for column, cell in row.items()}
            for name, row in measure(entries).items()
        }
        report.print_table(f"layers {mode}, ms", table)
        report.print_speedup(table, "None", ["lax"])
    return tables


def convolutions(model: Any) -> list[Shape]:
    images = jax.ShapeDtypeStruct(imagenet.IMAGES, imagenet.DTYPE)
    program = jax.make_jaxpr(model.init)(jax.random.key(0), images)
    shapes = []
    for equation in program.eqns:
        if equation.primitive is jax.lax.conv_general_dilated_p:
            (x, w), given = (each.aval.shape for each in equation.invars), equation.params
            stride, groups = given["window_strides"][0], given["feature_group_count"]
            shapes.append(Shape(x, w[-1], w[0], imagenet.DTYPE, stride, groups=groups))
    return shapes


def _name(shape: Shape) -> str:
    sizes = f"{'x'.join(map(str, shape.x))} to {shape.outputs}, window {shape.window}"
    return (
        sizes + f", stride {shape.stride}" * (shape.stride > 1) + ", depthwise" * (shape.groups > 1)
    )


def _leaves_xla(shape: Shape) -> bool:
    w, x = (jax.ShapeDtypeStruct(each, shape.dtype) for each in (shape.w, shape.x))
    (entry,) = jc.explain(functools.partial(in_lax, shape, jc.lax), w, x)
    return entry.implementation != "xla"


def _step(shape: Shape, lax: ModuleType, sets: Any, mode: str) -> JaxStep:
    return many_calls(functools.partial(in_lax, shape, lax), sets, mode == "training")
