"""Stands in for the fused handlers with the emitted code itself, for cells without flags."""

import contextlib
import ctypes
import functools
from pathlib import Path
from unittest import mock

import jax
import numpy as np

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
        given = kernel._named([np.asarray(each, np.float32) for each in operands])
        members, _, batch, *_ = operands[0].shape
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
        arrays["scalars"] = given.scalars[m, :, b, 0]
    if cell.constant_count:
        arrays["constants"] = given.constants[m, :, b]
    arrays = {name: np.array(each[order], np.float32, order="C") for name, each in arrays.items()}
    weights = list(map(square, given.matrices, problem.shapes))
    pointers = {name: each.ctypes.data for name, each in arrays.items()}
    of_weights = (ctypes.c_void_p * 4)(*(each.ctypes.data for each in weights))
    function(ctypes.byref(_Sequence(steps, problem.hidden, of_weights, **pointers)))
    return {name: each[order] for name, each in arrays.items()}


def _planes(arrays, m, b):
    """Of `[m, t, b, d, h]` arrays."""
    return np.stack([each[m, :, b, 0] for each in arrays], axis=1)


def _forward(kernel, library, given, m, b):
    cell, steps, hidden = kernel.problem.cell, given.from_input.shape[1], kernel.problem.hidden
    sizes = {"outputs": cell.output_count, "sums": cell.sum_count + cell.total_count}
    arrays = {
        n: np.zeros((steps, k, hidden)) for n, k in (sizes | {"old": cell.state_count}).items()
    }
    arrays |= {"biases": given.biases[m]} if cell.stages else {}
    arrays["state"] = np.stack([each[m, :, b] for each in given.state], axis=1)
    arrays["from_input"] = given.from_input[m, :, b, 0]
    after = _launch(kernel, library.forward, given, m, b, steps, **arrays)
    results = [[*after[name].swapaxes(0, 1)] for name in ("outputs", "state", "old")]
    sums, totals = np.split(after["sums"], [cell.sum_count], axis=1)
    residuals = [sums] * bool(cell.stages), [totals[..., 0]] * bool(cell.total_count)
    return results[:2], (*residuals, kernel._residual_states(results[2])) * kernel.is_training


def _backward(kernel, library, given, m, b):
    cell, residuals, hidden = kernel.problem.cell, given.residuals, kernel.problem.hidden
    steps, unread = residuals.sums.shape[1], np.full_like(given.doutputs[0], np.nan)
    sums = residuals.sums[m, :, b].reshape(steps, -1, hidden)
    if cell.total_count:
        sums = np.concatenate(
            [sums, residuals.totals[m, :, b, 0, :, None].repeat(hidden, -1)], axis=1
        )
    arrays = {
        "sums": sums,
        "old": _planes([unread if each is None else each for each in residuals.states], m, b),
        "outputs": _planes(given.doutputs, m, b),
        "state": np.stack([each[m, :, b] for each in given.dstate], axis=1),
        "dsums": np.zeros((steps, cell.sum_count, hidden)),
        "dscalars": np.zeros((steps, cell.scalar_count, hidden)),
        "dconstants": np.zeros((1, cell.constant_count, hidden)),
    }
    after = _launch(kernel, library.backward, given, m, b, steps, **arrays)
    pairs = zip(cell.matmuls, cell.has_own_gradient, strict=True)
    return (
        [after["dsums"].sum(axis=0, keepdims=True)] * bool(cell.stages),
        [*after["state"].swapaxes(0, 1)],
        [after["dconstants"]] * bool(cell.constant_count),
        after["dsums"][:, : cell.input_gates],
        [after["dsums"][:, list(each.sums)] for each, is_own in pairs if is_own],
        [after["dscalars"]] * kernel.finds_dscalars,
    )
