"""Runs a cell that is stated in JAX over a sequence. It knows no cell by name."""

from jax_cudnn._recurrence.cell import Cell, Exchange, Kind, Point, Stage, product
from jax_cudnn._recurrence.passes import Operands, run
from jax_cudnn._recurrence.problem import RESET, SKIP, Layer, Problem, ProductShape, Runner

__all__ = [
    "RESET",
    "SKIP",
    "Cell",
    "Exchange",
    "Kind",
    "Layer",
    "Operands",
    "Point",
    "Problem",
    "ProductShape",
    "Runner",
    "Stage",
    "product",
    "run",
]
