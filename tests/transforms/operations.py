"""Each operation in one form, `apply(implementation, weights, x)`, with the batch first in `x`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn as jc
from tests.checks import normal
from tests.rnn.cases import BOTH, Case

BATCH = 8


@dataclasses.dataclass(frozen=True, eq=False)  # hashable, so that references can be cached
class Operation:
    apply: Callable
    weights: Any
    x: np.ndarray
    tolerance: float | str = 1e-4

    def loss(self, implementation):
        return lambda weights, x: jnp.sin(self.apply(implementation, weights, x)).sum()


def _recurrent(case, has_lengths, kernels="cudnn"):
    def apply(implementation, weights, x):
        implementation = kernels if implementation == "cudnn" else implementation
        precision = None if kernels == "fused" else "highest"
        lengths = (x[..., 0] > 0).sum(axis=-1) if has_lengths else None
        y, state = case.run(implementation, weights, x, lengths=lengths, precision=precision)
        return y + sum(each.mean((0, -1)) for each in jax.tree.leaves(state))[..., None, None]

    return Operation(apply, *case.operands()[:2], "tf32" if kernels == "fused" else 1e-4)


def _conv(implementation, weights, x):
    options = {"precision": "highest", "implementation": implementation}
    return jc.conv(x, *weights, residual=x, activation="relu", **options)


def _conv_transpose(implementation, w, x):
    return jc.conv_transpose(x, w, stride=2, precision="highest", implementation=implementation)


def _depthwise(implementation, weights, x):
    name = "fused" if implementation == "cudnn" else implementation
    options = {"precision": "highest", "implementation": name}
    return jc.conv(x, *weights, groups=8, residual=x, activation="relu", **options)


def _lrn_and_ctc(implementation, scale, x):
    logits = x * scale
    logits = jc.local_response_norm(logits, 3, alpha=0.5, implementation=implementation)
    labels = jnp.argmax(x[..., :2, :], axis=-1)
    paddings = jnp.zeros_like(x[..., 0], bool), labels > 5
    loss = jc.ctc_loss(logits, paddings[0], labels, paddings[1], implementation=implementation)
    return logits + loss[..., None, None] / 10


_SMALL = {"steps": 3, "batch": (BATCH,), "inputs": 4, "hidden": 4}
_X = normal(0, (BATCH, 5, 8))
_W = normal(1, (3, 8, 8), scale=0.2)

OPERATIONS = {
    "lstm": _recurrent(Case(**_SMALL), has_lengths=False),
    "gru-lengths": _recurrent(Case("gru", directions=BOTH, **_SMALL), has_lengths=True),
    "fused-gru": _recurrent(Case("gru", **_SMALL), has_lengths=False, kernels="fused"),
    "fused": _recurrent(Case(directions=BOTH, **_SMALL), has_lengths=True, kernels="fused"),
    "lrn-ctc": Operation(_lrn_and_ctc, normal(3, (8,)), _X),
    "conv": Operation(_conv, (_W, normal(2, (8,))), _X),
    "depthwise": Operation(_depthwise, (_W[:, :1], normal(2, (8,))), _X),
    "conv_transpose": Operation(_conv_transpose, _W, _X),
}

each_operation = pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
