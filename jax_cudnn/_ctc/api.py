"""`ctc_loss`: checks a call, brings it to normal form, and hands it on."""

import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_cudnn._arguments import (
    accumulator_dtype,
    as_array,
    as_count,
    as_flag,
    as_float_dtype,
    as_real_array,
    check_shape,
)
from jax_cudnn._ctc import cudnn, xla
from jax_cudnn._ctc.problem import LOG_ZERO, Inputs, Problem
from jax_cudnn._dispatch import choose, decide_among
from jax_cudnn._notes import Note
from jax_cudnn._select import ctc
from jax_cudnn._select.decision import Decision
from jax_cudnn._transforms import Use, per_shard, run_best
from jax_cudnn._tuning import Tuning, auto_select, resolve_tuning

IMPLEMENTATIONS = {"cudnn": cudnn, "xla": xla}


def ctc_loss(
    logits: ArrayLike,
    logit_paddings: ArrayLike,
    labels: ArrayLike,
    label_paddings: ArrayLike,
    *,
    blank_id: int = 0,
    log_epsilon: ArrayLike | None = None,
    zero_infinity: bool = False,
    implementation: str | None = None,
    tuning: Tuning | None = None,
) -> jax.Array:
    """The CTC loss of each sequence. It takes the place of `optax.ctc_loss`.

    Args:
        logits: `[*batch, time, classes]`.
        logit_paddings: `[*batch, time]`: 1 or True at the padded frames.
        labels: Integers `[*batch, max_labels]`. One outside `[0, classes)` makes its loss NaN.
        label_paddings: `[*batch, max_labels]`: 1 or True at the padded labels, on the right.
        blank_id: The blank's class. A negative one counts from the end.
        log_epsilon: As in optax, what stands for the logarithm of 0. If given, labels that no
            alignment can produce have loss `-log_epsilon` rather than `+inf`.
        zero_infinity: Whether such labels have loss 0 instead. Their gradient is always 0.
        implementation: `"cudnn"`, `"xla"`, or None for the fastest that supports the call.
        tuning: Only `deterministic` matters here.

    Returns:
        `[*batch]`, in float32, or float64 for such logits.
    """
    logits, labels = as_array("logits", logits), as_array("labels", labels)
    dtype = accumulator_dtype(as_float_dtype(logits.dtype, "the dtype of logits"))
    if logits.ndim < 2 or logits.shape[-1] == 0:
        raise ValueError(f"logits must be [*batch, time, classes], got {logits.shape}")
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"labels must be integers, got {labels.dtype}")
    if labels.ndim == 0 or labels.shape[:-1] != logits.shape[:-2]:
        raise ValueError(
            f"labels must be [*batch, max_labels] with the batch of logits {logits.shape}, got "
            f"{labels.shape}"
        )
    frame_paddings = as_array("logit_paddings", logit_paddings)
    check_shape("logit_paddings", frame_paddings, logits.shape[:-1], "*batch, time")
    paddings = as_array("label_paddings", label_paddings)
    check_shape("label_paddings", paddings, labels.shape, "that of labels")
    classes = logits.shape[-1]
    if as_count("blank_id", blank_id, minimum=-classes) >= classes:
        raise ValueError(f"blank_id must be one of the {classes} classes, got {blank_id}")
    tuning = resolve_tuning(tuning)
    problem = Problem(
        dtype,
        labels.shape[-1],
        tuning.deterministic,
        implementation_is_named=implementation is not None,
    )
    chosen = choose(IMPLEMENTATIONS, implementation, problem)
    if 0 in logits.shape[:-2]:
        chosen = xla  # there is nothing to launch
    impossible = _cost_of_impossible(log_epsilon, as_flag("zero_infinity", zero_infinity))
    arrays = logits, ~frame_paddings.astype(bool), labels, ~paddings.astype(bool)
    blank, sizes = int(blank_id) % classes, (math.prod(logits.shape[:-2]), logits.shape[-2])
    may_select = auto_select(implementation, tuning)

    def cudnn_wins(use: Use) -> bool:
        return not may_select or ctc.cudnn_beats_xla(*sizes, problem.max_labels, use)

    def on(module: ModuleType) -> Callable[..., Any]:
        return lambda _, *operands: [_run(module, problem, blank, *operands)]

    def best(use: Use) -> Callable[..., Any]:
        return on(cudnn if cudnn_wins(use) else xla)

    def decide(use: Use) -> Decision:
        return decide_among(IMPLEMENTATIONS, implementation, problem, ["cudnn"] * cudnn_wins(use))

    with jax.named_scope(Note("ctc_loss", decide)):
        if chosen is xla or not may_select:
            return _run(chosen, problem, blank, impossible, *arrays)
        return run_best(best, on(xla), (), impossible, *arrays)[0]


def _cost_of_impossible(log_epsilon: ArrayLike | None, zero_infinity: bool) -> ArrayLike:
    if log_epsilon is not None:
        array = as_real_array("log_epsilon", log_epsilon)
        check_shape("log_epsilon", array, (), "a scalar")
        if not isinstance(log_epsilon, jax.core.Tracer) and not np.asarray(log_epsilon) < 0:
            raise ValueError(f"log_epsilon must be negative, got {log_epsilon}")
    return 0.0 if zero_infinity else math.inf if log_epsilon is None else -array


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run(
    implementation: ModuleType,
    problem: Problem,
    blank: int,
    impossible: jax.Array,
    *arrays: jax.Array,
) -> jax.Array:
    rank = arrays[0].ndim - 2

    def run_shard(impossible: jax.Array, *arrays: jax.Array) -> tuple[jax.Array]:
        batch_shape = arrays[0].shape[:rank]
        flat = (array.reshape(math.prod(batch_shape), *array.shape[rank:]) for array in arrays)
        inputs, is_possible, is_defined = _normal_form(problem, blank, *flat)
        loss = implementation.run(problem, inputs)
        is_possible &= ~(loss > -LOG_ZERO / 2)  # every alignment meets a logit of -inf
        loss = jnp.where(is_possible, loss, jnp.asarray(impossible, loss.dtype))
        return (jnp.where(is_defined, loss, jnp.nan).reshape(batch_shape),)

    return per_shard(run_shard, (impossible, *arrays), (None, 0, 0, 0, 0), (0,), rank)[0]


def _normal_form(
    problem: Problem,
    blank: int,
    logits: jax.Array,
    has_frame: jax.Array,
    labels: jax.Array,
    has_label: jax.Array,
) -> tuple[Inputs, jax.Array, jax.Array]:
    """The inputs, which sequences have an alignment, and which have a loss that isn't NaN."""
    if logits.shape[1] == 0:
        logits, has_frame = (
            jnp.pad(logits, ((0, 0), (0, 1), (0, 0))),
            jnp.pad(has_frame, ((0, 0), (0, 1))),
        )
    if labels.shape[1] == 0:
        labels, has_label = (jnp.pad(array, ((0, 0), (0, 1))) for array in (labels, has_label))
    # These become a scatter's indices in the gradient, and XLA reads past such if they're constant.
    has_frame, labels = jax.lax.optimization_barrier((has_frame, labels))
    frame_counts, label_counts = (a.sum(axis=1, dtype=jnp.int32) for a in (has_frame, has_label))
    positions = jax.lax.broadcasted_iota(jnp.int32, labels.shape, 1)
    has_label = positions < label_counts[:, None]
    in_range = (labels >= 0) & (labels <= min(logits.shape[-1] - 1, jnp.iinfo(labels.dtype).max))
    labels = jnp.where(in_range & has_label, labels, 0).astype(jnp.int32)
    repeats = (has_label[:, 1:] & (labels[:, 1:] == labels[:, :-1])).sum(axis=1, dtype=jnp.int32)
    is_possible = label_counts + repeats <= frame_counts

    first_equal = jnp.argmax(labels[:, :, None] == labels[:, None, :], axis=-1).astype(jnp.int32)
    is_read = jnp.pad(
        has_label & (first_equal == positions), ((0, 0), (1, 0)), constant_values=True
    )
    classes = jnp.pad(labels, ((0, 0), (1, 0)), constant_values=blank)
    scores = _score_table(logits.astype(problem.dtype), has_frame, classes)
    has_nan = jnp.isnan(scores[..., 0]).any(axis=1)
    # An unread column must add nothing to its frame's total, yet not look like an underflow.
    best = jnp.where(is_read[:, None], scores, LOG_ZERO).max(axis=-1, keepdims=True)
    scores = jnp.where(is_read[:, None], scores, jax.lax.stop_gradient(best) - 40)
    # What has no frames, or no alignment, stands in as one sure blank.
    is_trivial = ~is_possible | (frame_counts == 0)
    inputs = Inputs(
        jnp.where(is_trivial[:, None, None], 0, scores).swapaxes(0, 1),
        first_equal + 1,
        jnp.where(is_trivial, 0, label_counts),
        jnp.where(is_trivial, 1, frame_counts),
    )
    return inputs, is_possible, (in_range | ~has_label).all(axis=1) & ~has_nan


def _score_table(logits: jax.Array, has_frame: jax.Array, classes: jax.Array) -> jax.Array:
    """The log-probabilities of `classes`, with each sequence's frames moved before its padding."""
    logits = jnp.where(has_frame[..., None], logits, 0)
    picked = jax.vmap(lambda frames, own: frames[:, own])(logits, classes)
    # As in `log_softmax`, this keeps a likely class's digits, and makes an infinite logit a NaN.
    top = jax.lax.stop_gradient(logits.max(axis=-1, keepdims=True))
    total = jnp.exp(logits - top).sum(axis=-1, keepdims=True)
    scores = jnp.maximum(picked - top - jnp.log(total), LOG_ZERO)
    return jax.vmap(lambda frames, order: frames[order])(scores, jnp.argsort(~has_frame, axis=1))
