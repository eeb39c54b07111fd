"""Runs the raw GPU calls on the CPU, so that all the Python around them is tested without a GPU.

Each raw call is computed from its operands and attributes alone, as the handler would. Like cuDNN,
the RNN's backward pass depends on a reserve that is not laid out by sequence.
"""

import collections
import contextlib
import functools
import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

import jax_cudnn as jc
from jax_cudnn import _extension
from jax_cudnn._conv import causal
from jax_cudnn._ctc import xla as ctc_xla
from jax_cudnn._generic import kernel as generic
from jax_cudnn._lrn import xla as lrn_xla
from jax_cudnn._recurrence import bridge, parts
from jax_cudnn._rnn import xla
from jax_cudnn._rnn.problem import Inputs, Problem
from jax_cudnn._rnn.weights import DIRECTIONS, Architecture, unflatten
from jax_cudnn._tiled import passes as tiled
from jax_cudnn._transforms import rules
from jax_cudnn._transforms.mapping import launch_in_parts
from jax_cudnn._transforms.sharding import partitioned, vary_alike
from jax_cudnn._transforms.x64 import keeping_float64

# The handler and operand shapes of each call that was compiled, as its device sees them.
calls = []
# The kernels that were compiled for each size of batch.
batches = collections.defaultdict(set)
_passes = []
_launching = []  # as opposed to finding the types of the results


@contextlib.contextmanager
def installed():
    @keeping_float64
    def lower(context, *operands, kernel, **_):
        if kernel.runs_as_reference(*context.avals_in):
            return rules.lower_elsewhere(context, *operands, kernel=kernel)
        launch = functools.partial(_launch, kernel)
        # Under JAX's upgrade flags, `custom_partitioning` may refuse a cell's own derivative.
        if getattr(context.module_context.axis_context, "num_devices", None) != 1:
            launch = partitioned(kernel, launch)
        return mlir.lower_fun(launch, multiple_results=True)(context, *operands)

    calls.clear()
    batches.clear()
    mlir.register_lowering(rules.kernel_p, lower, platform="cpu")
    try:
        with (
            mock.patch.object(_extension, "call", _call),
            mock.patch.object(parts.Link, "call", _noting(parts.Link.call)),
            mock.patch.object(bridge, "in_tf32", lambda array: array),
            mock.patch.object(tiled.Pass, "_call", _noting(tiled.Pass._call)),
            mock.patch.object(generic.Scan, "_call", _noting(generic.Scan._call)),
            mock.patch.object(causal._Pass, "_launch", _noting(causal._Pass._launch)),
            jax.default_device(jax.devices("cpu")[0]),
        ):
            yield
    finally:
        mlir.register_lowering(rules.kernel_p, rules.lower_elsewhere, platform="cpu")


def _launch(kernel, *operands):
    pairs = zip(operands, kernel.operand_axes, strict=True)
    batches[next(each.shape[axis] for each, axis in pairs if axis is not None)].add(kernel)
    _launching.append(kernel)
    try:
        return launch_in_parts(kernel, *operands)
    finally:
        _launching.pop()


def _call(handler, result_types, *operands, aliases=None, **attributes):
    if _launching:
        calls.append((handler, [each.shape for each in operands]))
    result_types = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in result_types]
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
        implementation_is_named=False,
        cell_clip=(float(rest["clip_low"]), float(rest["clip_high"])) if rest["clip"] else None,
        clip_nan=rest["clip_nan"],
        dropout=0.0,
        has_resets=False,
    )
    state = problem.clip_state((h, c)[: len(sizes.state_sizes)])
    y, final = xla.run(problem, unflatten(weights, sizes), Inputs(x, state))
    return [each.astype(x.dtype) for each in (y, *final, c)[:3]]


def _rnn_forward(types, weights, x, h, c, **attributes):
    # The first word of each row marks its place in the local batch.
    reserve = jnp.broadcast_to(jnp.arange(x.shape[1])[:, None], types[3].shape)
    outputs = _rnn_inference(None, weights, x, h, c, **attributes)
    return [*outputs, reserve, jnp.zeros(types[4].shape)]


def _rnn_backward(types, weights, x, h, c, y, reserve, *cotangents, **attributes):
    _, pullback = jax.vjp(lambda *a: _rnn_inference(None, *a, **attributes), weights, x, h, c)
    in_place = jnp.all(reserve[:, 0] == jnp.arange(reserve.shape[0], dtype=reserve.dtype))
    dweights, *rest = (jnp.where(in_place, each, 2 * each) for each in pullback(list(cotangents)))
    return [dweights[: types[0].size], *rest, reserve, jnp.zeros(types[5].shape)]


def _fused(types, *operands, inner_batch, cell_source, **_):
    """Runs the pass that is being called, on rows in the order that its attributes state."""
    (members, _, batch, _), steps = (
        operands[-1].shape,
        operands[0].shape[1 + (operands[0].ndim == 6)],
    )
    return _in_stated_order(types, operands, (members, steps, batch), inner_batch, cell_source)


def _fused_chain(types, *operands, steps, batch, part0_inner_batch, **_):
    given = _passes[-1].named(operands[:-1])
    for n, part in enumerate(_passes[-1].parts):
        if isinstance(part, bridge.Bridge) and part.is_backward:  # The kernel takes it transposed.
            given[n] = given[n]._replace(matrix=given[n].matrix.mT)
    operands = jax.tree.leaves(given)
    return _in_stated_order(types, operands, (1, steps, batch), part0_inner_batch, None)


def _in_stated_order(types, operands, sizes, inner_batch, cell_source):
    kernel, (members, steps, batch) = _passes.pop(), sizes

    def time_first(shape):
        return members, steps, batch, *shape[4:]

    kinds = jax.tree.leaves(kernel.kinds())
    moves = [inner_batch and parts.has_own_rows(kind) for kind in kinds]
    given = [
        each.swapaxes(1, 2).reshape(time_first(each.shape)) if flag else each
        for each, flag in zip(operands, moves, strict=False)
    ]
    moves = moves[len(operands) :]
    logical = [
        jax.ShapeDtypeStruct(time_first(each.shape), each.dtype) if flag else each
        for each, flag in zip(types, moves, strict=False)
    ]
    results = [
        each.reshape(members, steps, batch // inner_batch, *like.shape[3:]).swapaxes(1, 2)
        if flag
        else each
        for each, like, flag in zip(
            _fused_pass(kernel, logical, given, cell_source), types, moves, strict=False
        )
    ]
    return [*results, jnp.zeros(types[-1].shape)]


_fused_forward = _fused_backward = _fused


def _fused_gradients(types, dgates, *factors, split_rows, **_):
    product = functools.partial(jnp.einsum, "rdg,rdh->dgh", preferred_element_type=jnp.float32)

    def shares(factor):
        factor = jnp.broadcast_to(factor, (*dgates.shape[:2], factor.shape[2]))
        pairs = (
            jnp.split(each, np.arange(split_rows, len(each), split_rows))
            for each in (dgates, factor)
        )
        return jnp.stack([product(*pair) for pair in zip(*pairs, strict=True)])

    return list(map(shares, factors))


def _fused_pass(kernel, types, operands, source):
    return kernel.reference(*operands)


def _noting(method):
    def noted(kernel, *arguments, **attributes):
        _passes.append(kernel)
        return method(kernel, *arguments, **attributes)

    return functools.wraps(method)(noted) if not hasattr(method, "__wrapped__") else method


def _tiled_launch(types, *operands, **attributes):
    return _tiled_pass(_passes.pop(), types, operands, attributes)


def _causal_pass(kernel, types, x, weights, resets, *dy):
    arrays = x[:, :, 0], weights[0, 0, :-1], weights[0, 0, -1], resets[..., 0, 0]
    first, *dweights = kernel.reference(*arrays, *(each[:, :, 0] for each in dy))
    shares = (jnp.zeros(types[1].shape).at[:, 0].set(each) for each in dweights)
    return [first[:, :, None], *shares]


def _tiled_pass(kernel, types, operands, attributes):
    if isinstance(kernel, causal._Pass):
        return _causal_pass(kernel, types, *operands)
    results = kernel.reference(*operands)
    return list(itertools.compress(results, getattr(kernel, "is_made", [True] * len(results))))


def _ctc_loss(_, scores, *rest, deterministic):
    def losses(scores):
        return ctc_xla.run(None, (jax.nn.log_softmax(scores), *rest))

    loss, pullback = jax.vjp(losses, scores)
    is_written = jnp.arange(scores.shape[0])[:, None, None] < rest[-1][None, :, None]
    return [loss, jnp.where(is_written, *pullback(jnp.ones_like(loss)), jnp.nan)]


def _lrn_forward(_, x, *, size, alpha, beta, k):
    return [lrn_xla.run(lrn_xla.Problem(int(size), float(alpha), float(beta), float(k), False), x)]


def _lrn_backward(_, x, y, dy, **attributes):
    return jax.vjp(lambda x: _lrn_forward(None, x, **attributes), x)[1]([dy])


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


def _conv_forward(_, x, w, bias, residual, **attributes):
    y = _correlate(x, w, **attributes)
    y += sum(
        jnp.broadcast_to(term.astype(y.dtype), y.shape) for term in (bias, residual) if term.size
    )
    return [y]


def _transposed(linear, like, dy):
    y, pullback = jax.vjp(linear, vary_alike((jnp.zeros(like.shape, like.dtype), dy))[0])
    return pullback(dy.astype(y.dtype))


def _conv_backward_data(types, dy, w, **attributes):
    return _transposed(lambda x: _correlate(x, w, **attributes), types[0], dy)


def _conv_backward_weights(types, x, dy, **attributes):
    assert (attributes["pad_before"] == attributes["pad_after"]).all()
    return _transposed(lambda w: _correlate(x, w, **attributes), types[0], dy)


def _depthwise_forward(types, *operands, **attributes):
    return _depthwise_pass(types, operands[0], types[0], operands, attributes)


def _depthwise_backward(types, *operands, **attributes):
    x = types[0] if attributes["finds_dx"] else operands[-1]
    gradients = types[:-1] if attributes["finds_dw"] else types
    shares = [jnp.zeros(each.shape) for each in types[len(gradients) :]]
    return [*_depthwise_pass(gradients, x, operands[0], operands, attributes), *shares]


def _depthwise_pass(types, x, y, operands, attributes):
    """`x` and `y` give only their types."""
    window, stride, dilation, before = (
        np.array([attributes[f"{axis}_{field}"] for axis in ("rows", "columns")]).tolist()
        for field in ("window", "stride", "dilation", "before")
    )
    groups = min(x.shape[3], y.shape[3])
    geometry = zip(x.shape[1:3], y.shape[1:3], window, stride, dilation, before, strict=True)
    padding = [(b, (m - 1) * s + (k - 1) * d + 1 - n - b) for n, m, k, s, d, b in geometry]

    def convolve(x, w):
        w = w.reshape(*window, y.shape[3], -1).astype(jnp.float32)
        options = None, dilation, ("NHWC", "HWOI", "NHWC"), groups
        return jax.lax.conv_general_dilated(x.astype(jnp.float32), w, stride, padding, *options)

    if attributes["finds_y"]:
        terms = (jnp.broadcast_to(each.astype(jnp.float32), y.shape) for each in operands[2:])
        total = sum(terms, convolve(*operands[:2]))
        return [jax.nn.relu(total) if attributes["has_relu"] else total]
    dy, results = operands[0], []
    if attributes["finds_dx"]:
        results += _transposed(lambda x: convolve(x, operands[1]), x, dy)
    if attributes["finds_dw"]:
        results += _transposed(lambda w: convolve(operands[-1], w), types[-1], dy)
    return results
