"""Stands in for the fused handlers with the emitted code itself, for cells without flags."""

import contextlib
import ctypes
import functools
from pathlib import Path
from unittest import mock

import jax
import numpy as np

from jax_cudnn._recurrence.arrays import Sizes
from tests import stand_in
from tests.recurrence.on_host import compiled

_ARRAYS = "biases scalars constants state from_input outputs sums old dsums dscalars dconstants"


class _Sequence(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int) for name in ("steps", "hidden")),
        ("weights", ctypes.c_void_p * 4),
        *((name, ctypes.c_void_p) for name in _ARRAYS.split()),
    )


@contextlib.contextmanager
def installed():
    with stand_in.installed(), mock.patch.object(stand_in, "_fused_pass", _call):
        yield


def _call(kernel, types, operands, source):
    library = compiled(source + Path(__file__).with_suffix(".cc").read_text())

    def run(*operands):
        one = functools.partial(_backward if kernel.is_backward else _forward, kernel, library)
        given = kernel.named([np.asarray(each, np.float32) for each in operands])
        members, _, batch, _ = Sizes.of(operands)
        runs = [[jax.tree.leaves(one(given, m, b)) for b in range(batch)] for m in range(members)]
        return [
            np.moveaxis(np.array([[run[n] for run in row] for row in runs]), 1, 2)
            .reshape(like.shape)
            .astype(like.dtype)
            for n, like in enumerate(types)
        ]

    return jax.pure_callback(run, types, *operands)


def _launch(kernel, function, given, m, b, steps, **arrays):
    """Returns the arrays after the pass, each as `[steps or 1, planes, hidden]`."""
    problem, cell = kernel.problem, kernel.problem.cell
    order = slice(None, None, -1 if problem.is_reversed[0] else 1)

    def square(matrix, shape):
        matrix = matrix[m, 0].reshape(shape.gates, shape.result_units, shape.operand_units)
        return np.pad(matrix, [(0, 0), *((0, problem.hidden - n) for n in matrix.shape[1:])])

    if cell.scalar_count:
        arrays["scalars"] = given.fixed.scalars[m, :, b, 0]
    if cell.constant_count:
        arrays["constants"] = given.fixed.constants[m, :, b]
    arrays = {name: np.array(each[order], np.float32, order="C") for name, each in arrays.items()}
    weights = list(map(square, given.fixed.matrices, problem.shapes))
    pointers = {name: each.ctypes.data for name, each in arrays.items()}
    of_weights = (ctypes.c_void_p * 4)(*(each.ctypes.data for each in weights))
    function(ctypes.byref(_Sequence(steps, problem.hidden, of_weights, **pointers)))
    return {name: each[order] for name, each in arrays.items()}


def _steps(given):
    return Sizes.of(jax.tree.leaves(given)).steps


def _planes(kernel, given, arrays, listed, m, b):
    """Joins `[m, t, b, d, g]` arrays to `[t, planes, hidden]`, with NaN for one that isn't read."""
    steps, hidden = _steps(given), kernel.problem.hidden
    parts = [
        np.full((steps, kind.planes, hidden), np.nan)
        if each is None
        else each[m, :, 0 if kind.is_shared else b].reshape(steps, kind.planes, hidden)
        for each, kind in zip(arrays, listed, strict=True)
    ]
    return np.concatenate([np.zeros((steps, 0, hidden)), *parts], axis=1)


def _apart(planes, listed):
    parts = np.split(planes, np.cumsum([kind.planes for kind in listed], dtype=int), axis=1)
    return [part for part, kind in zip(parts, listed, strict=False) if kind.is_present]


def _forward(kernel, library, given, m, b):
    cell, steps, hidden = kernel.problem.cell, _steps(given), kernel.problem.hidden
    sizes = {"outputs": cell.output_count, "sums": cell.sum_count + cell.total_count}
    arrays = {
        n: np.zeros((steps, k, hidden)) for n, k in (sizes | {"old": cell.state_count}).items()
    }
    arrays |= {"biases": given.biases[m]} if cell.bias_count else {}
    arrays["state"] = np.stack([each[m, :, b] for each in given.state], axis=1)
    arrays["from_input"] = _planes(kernel, given, given.inputs, kernel.inputs, m, b)
    after, lists = _launch(kernel, library.forward, given, m, b, steps, **arrays), kernel.lists
    sums, totals = np.split(after["sums"], [cell.sum_count], axis=1)
    return (
        _apart(after["outputs"], lists.outputs),
        _apart(sums, lists.sums),
        [totals[..., 0]] * bool(cell.total_count and kernel.is_training),
        _apart(after["old"], lists.old_states),
        [*after["state"].swapaxes(0, 1)],
    )


def _backward(kernel, library, given, m, b):
    cell, residuals, hidden = kernel.problem.cell, given.residuals, kernel.problem.hidden
    steps, lists = _steps(given), kernel.lists
    sums = _planes(kernel, given, residuals.sums, lists.sums, m, b)
    if cell.total_count:
        sums = np.concatenate(
            [sums, residuals.totals[m, :, b, 0, :, None].repeat(hidden, -1)], axis=1
        )
    arrays = {
        "sums": sums,
        "old": _planes(kernel, given, residuals.states, lists.old_states, m, b),
        "outputs": _planes(kernel, given, given.doutputs, lists.outputs, m, b),
        "state": np.stack([each[m, :, b] for each in given.dstate], axis=1),
        "dsums": np.zeros((steps, cell.sum_count, hidden)),
        "dscalars": np.zeros((steps, cell.scalar_count, hidden)),
        "dconstants": np.zeros((1, cell.constant_count, hidden)),
    }
    after = _launch(kernel, library.backward, given, m, b, steps, **arrays)
    pairs = zip(cell.matmuls, kernel.own_gates, strict=True)
    return (
        _apart(after["dsums"], lists.inputs),
        [after["dsums"][:, list(each.sums[-own:])] for each, own in pairs if own],
        [after["dscalars"]] * kernel.finds_dscalars,
        [after["dsums"].sum(axis=0, keepdims=True)] * bool(cell.bias_count),
        [after["dconstants"]] * bool(cell.constant_count),
        [*after["state"].swapaxes(0, 1)],
    )
