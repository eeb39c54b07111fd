"""Runs a cell that is stated in JAX over a sequence. It knows no cell by name."""

from jax_cudnn._recurrence.arrays import Array, clock
from jax_cudnn._recurrence.cell import Cell, Exchange, Kind, Point, Stage, matmul
from jax_cudnn._recurrence.gradient import run
from jax_cudnn._recurrence.passes import Fixed, Operands
from jax_cudnn._recurrence.problem import RESET, SKIP, Layer, MatmulShape, Problem, Runner

__all__ = [
    "RESET",
    "SKIP",
    "Array",
    "Cell",
    "Exchange",
    "Fixed",
    "Kind",
    "Layer",
    "MatmulShape",
    "Operands",
    "Point",
    "Problem",
    "Runner",
    "Stage",
    "clock",
    "matmul",
    "run",
]
