"""Runs the raw GPU calls on the CPU, so that all the Python around them is tested without a GPU.

Each raw call is computed from its operands and attributes alone, as the handler would. Like cuDNN,
the RNN's backward pass depends on a reserve that is not laid out by sequence.
"""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

import jax_cudnn as jc
from jax_cudnn import _extension
from jax_cudnn._rnn import xla
from jax_cudnn._rnn.problem import Inputs, Problem
from jax_cudnn._rnn.weights import DIRECTIONS, Architecture, unflatten
from jax_cudnn._transforms import rules
from jax_cudnn._transforms.sharding import partitioned_launch, vary_alike

# The handler and operand shapes of each call that was compiled, as its device sees them.
calls = []


@contextlib.contextmanager
def installed():
    def lower(context, *operands, kernel, **_):
        return mlir.lower_fun(partitioned_launch(kernel), multiple_results=True)(context, *operands)

    calls.clear()
    mlir.register_lowering(rules.kernel_p, lower, platform="cpu")
    try:
        with (
            mock.patch.object(_extension, "call", _call),
            jax.default_device(jax.devices("cpu")[0]),
        ):
            yield
    finally:
        mlir.register_lowering(rules.kernel_p, rules.lower_elsewhere, platform="cpu")


def _call(handler, result_types, *operands, aliases=None, **attributes):
    calls.append((handler, [each.shape for each in operands]))
    results = globals()[f"_{handler}"](result_types, *vary_alike(operands), **attributes)
    assert [each.shape for each in results] == [each.shape for each in result_types]
    return [each.astype(like.dtype) for each, like in zip(results, result_types, strict=True)]


def _rnn_inference(_, weights, x, h, c, *, mode, hidden, layers, directions, **rest):
    cell = mode if mode in ("lstm", "gru") else "rnn"
    proj_size = h.shape[-1] if h.shape[-1] != hidden else None
    sizes = Architecture(cell, x.shape[-1], hidden, proj_size, layers, DIRECTIONS[:directions])
    problem = Problem(
        architecture=sizes,
        mode=mode,
        dtype=x.dtype,
        precision=jax.lax.Precision.HIGHEST,
        tuning=jc.Tuning(),
        strict=False,
        cell_clip=(float(rest["clip_low"]), float(rest["clip_high"])) if rest["clip"] else None,
        clip_nan=rest["clip_nan"],
        dropout=0.0,
        has_resets=False,
    )
    outputs = xla.run(problem, unflatten(weights, sizes), Inputs(x, h, problem.clip(c)))
    return [each.astype(x.dtype) for each in outputs]


def _rnn_forward(types, weights, x, h, c, **attributes):
    # The first word of each row marks its place in the local batch.
    reserve = jnp.broadcast_to(jnp.arange(x.shape[1])[:, None], types[3].shape)
    outputs = _rnn_inference(None, weights, x, h, c, **attributes)
    return [*outputs, reserve, jnp.zeros(types[4].shape)]


def _rnn_backward(types, weights, x, h, c, y, reserve, *cotangents, **attributes):
    _, pullback = jax.vjp(lambda *a: _rnn_inference(None, *a, **attributes), weights, x, h, c)
    in_place = jnp.all(reserve[:, 0] == jnp.arange(len(reserve), dtype=reserve.dtype))
    dweights, *rest = (jnp.where(in_place, each, 2 * each) for each in pullback(list(cotangents)))
    return [dweights[: types[0].size], *rest, reserve, jnp.zeros(types[5].shape)]


def _correlate(x, w, *, channels_last, stride, dilation, pad_before, pad_after, **_):
    spec = (0, x.ndim - 1, *range(1, x.ndim - 1)) if channels_last else tuple(range(x.ndim))
    reach = dilation * (np.take(w.shape, spec[2:]) - 1) + 1
    assert all((pad >= 0).all() and (pad < reach).all() for pad in (pad_before, pad_after))
    wide = jnp.float64 if x.dtype == jnp.float64 else jnp.float32
    return jax.lax.conv_general_dilated(
        x.astype(wide),
        w.astype(wide),
        stride.tolist(),
        list(zip(pad_before, pad_after, strict=True)),
        rhs_dilation=dilation.tolist(),
        dimension_numbers=jax.lax.ConvDimensionNumbers(spec, spec, spec),
        feature_group_count=x.shape[spec[1]] // w.shape[spec[1]],
    )


def _conv_forward(_, x, w, bias, residual, *, relu, **attributes):
    y = _correlate(x, w, **attributes)
    y += sum(
        jnp.broadcast_to(term.astype(y.dtype), y.shape) for term in (bias, residual) if term.size
    )
    return [jax.nn.relu(y) if relu else y]


def _transposed(linear, like, dy):
    y, pullback = jax.vjp(linear, vary_alike((jnp.zeros(like.shape, like.dtype), dy))[0])
    return pullback(dy.astype(y.dtype))


def _conv_backward_data(types, dy, w, **attributes):
    return _transposed(lambda x: _correlate(x, w, **attributes), types[0], dy)


def _conv_backward_weights(types, x, dy, **attributes):
    return _transposed(lambda w: _correlate(x, w, **attributes), types[0], dy)
