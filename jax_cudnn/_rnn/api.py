"""`lstm`, `gru` and `rnn`: checks a call, brings it to normal form, and hands it on."""

import functools
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jax_cudnn._arguments import (
    MAX_SIZE,
    as_flag,
    as_real_array,
    check_choice,
    product_dtype,
    read_flags,
)
from jax_cudnn._dispatch import choose, decide_among, has_choice, warn_if_untuned
from jax_cudnn._errors import UnsupportedError
from jax_cudnn._notes import Note
from jax_cudnn._precision import resolve_precision
from jax_cudnn._rnn import arguments, cudnn, fused, loop, xla
from jax_cudnn._rnn.cells import RESETS_FIRST
from jax_cudnn._rnn.problem import Inputs, Problem, State
from jax_cudnn._rnn.weights import MATRICES, Layer, read_weights
from jax_cudnn._select import rnns
from jax_cudnn._select.decision import Decision
from jax_cudnn._transforms import Use, per_shard, run_best
from jax_cudnn._tuning import Tuning, auto_select, resolve_tuning

IMPLEMENTATIONS = {"fused": fused, "cudnn": cudnn, "xla": xla}


def lstm(
    weights: Any,
    x: ArrayLike,
    state: tuple[ArrayLike, ArrayLike] | None = None,
    *,
    cell_clip: tuple[float, float] | None = None,
    clip_nan: bool = False,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    dropout: float = 0.0,
    key: jax.Array | None = None,
    time_major: bool = False,
    dtype: DTypeLike | None = None,
    precision: PrecisionLike = None,
    implementation: str | None = None,
    tuning: Tuning | None = None,
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """Runs a stack of LSTM layers over a sequence.

    Args:
        weights: Nested dicts, as from `init_weights`. All sizes are read from them.
        x: `[*batch, time, features]`, with any number of batch axes.
        state: The initial `(h, c)`, each `[layers * directions, *batch, features]`. None is zeros.
        cell_clip: Bounds `(lo, hi)` on the initial `c` and on each new `c`.
        clip_nan: Whether clipping also turns a NaN in `c` into `lo`.
        lengths: Integers `[*batch]`. Later steps are padding: they give 0 and affect nothing.
        mask: In place of `lengths`, flags shaped like `x` without features. False or 0 is padding.
        resets: Shaped like `mask`. True or non-zero starts a new episode, from a state of zeros.
        dropout: A static rate in [0, 1), applied to each layer's output but the last.
        key: The `jax.random` key that dropout draws from.
        time_major: Whether `x`, `y`, `mask` and `resets` start with `[time, *batch]`.
        dtype: The dtype of the products and of `y`. None promotes `x` with the weight matrices.
        precision: As in `jax.lax`. Unless `"highest"`, float32 may use TF32 products.
        implementation: `"fused"`, `"cudnn"`, `"xla"`, or None for the fastest that can run it.
        tuning: How to choose among cuDNN's algorithms.

    Returns:
        `(y, (h, c))`: the last layer's output at each step, forward direction first, and the
        state after the last valid step.

    Raises:
        UnsupportedError: The implementation that was named can't run this call.
    """
    y, h, c = _recur("lstm", **locals())
    return y, (h, c)


def gru(
    weights: Any,
    x: ArrayLike,
    state: ArrayLike | None = None,
    *,
    reset_after: bool = True,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    dropout: float = 0.0,
    key: jax.Array | None = None,
    time_major: bool = False,
    dtype: DTypeLike | None = None,
    precision: PrecisionLike = None,
    implementation: str | None = None,
    tuning: Tuning | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Runs a stack of GRU layers over a sequence, and returns `(y, h)`.

    `h' = (1 - z) * n + z * h`, where `n = tanh(W x + b_in + r * (R h + b_hn))`. Without
    `reset_after`, `n = tanh(W x + b_in + R (r * h) + b_hn)`. The state is `h` alone; the other
    arguments are those of `lstm`.
    """
    y, h = _recur("gru", **locals())
    return y, h


def rnn(
    weights: Any,
    x: ArrayLike,
    state: ArrayLike | None = None,
    *,
    activation: str = "tanh",
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    dropout: float = 0.0,
    key: jax.Array | None = None,
    time_major: bool = False,
    dtype: DTypeLike | None = None,
    precision: PrecisionLike = None,
    implementation: str | None = None,
    tuning: Tuning | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Runs a stack of plain recurrent layers over a sequence, and returns `(y, h)`.

    `h' = activation(W x + b_ih + R h + b_hh)`, with `"tanh"` or `"relu"`. The state is `h` alone;
    the other arguments are those of `lstm`.
    """
    y, h = _recur("rnn", **locals())
    return y, h


def _recur(
    cell: str,
    *,
    weights: Any,
    x: Any,
    state: Any,
    lengths: Any,
    mask: Any,
    resets: Any,
    dropout: float,
    key: Any,
    time_major: bool,
    dtype: DTypeLike | None,
    precision: PrecisionLike,
    implementation: str | None,
    tuning: Tuning | None,
    activation: str = "tanh",
    reset_after: bool = True,
    cell_clip: Any = None,
    clip_nan: bool = False,
) -> Sequence[jax.Array]:
    architecture, layers = read_weights(weights, cell)
    x, tuning = as_real_array("x", x), resolve_tuning(tuning)
    time_major, clip_nan = as_flag("time_major", time_major), as_flag("clip_nan", clip_nan)
    steps, batch_shape = arguments.split_axes(x, architecture, time_major)
    check_choice("activation", activation, ("tanh", "relu"))
    if lengths is not None and mask is not None:
        raise ValueError("lengths and mask both say which steps are padding: pass only one")
    directions = [parameters for layer in layers for parameters in layer.values()]
    dtype = product_dtype(
        dtype, x, *(p[name] for p in directions for name in MATRICES if name in p)
    )
    modes = {
        "rnn": activation,
        "gru": cell if as_flag("reset_after", reset_after) else RESETS_FIRST,
    }
    problem = Problem(
        architecture=architecture,
        mode=modes.get(cell, cell),
        dtype=dtype,
        precision=resolve_precision(precision, dtype),
        tuning=tuning,
        implementation_is_named=implementation is not None,
        cell_clip=arguments.read_cell_clip(cell_clip, clip_nan),
        clip_nan=clip_nan,
        dropout=arguments.read_dropout(dropout, key, architecture.num_layers),
        has_resets=resets is not None,
        has_padding=lengths is not None or mask is not None,
        is_batch_first=not time_major,
        auto_select=auto_select(implementation, tuning),
    )
    arguments.check_algorithm(problem.tuning.algorithm, implementation)
    if implementation is None and problem.tuning.algorithm:
        if reasons := "; ".join(cudnn.algorithm_refusals(problem)):
            raise UnsupportedError(f"The call can't run as tuned: {reasons}.")
        warn_if_untuned(cudnn, problem)
    state = arguments.read_state(state, architecture, batch_shape, dtype)
    lengths = arguments.read_lengths(lengths, batch_shape, steps)
    flags = read_flags("mask", mask, x), read_flags("resets", resets, x)
    operands = layers, x, state, lengths, flags, key if problem.dropout else None
    chosen = choose(IMPLEMENTATIONS, implementation, problem)

    def decide(use: Use) -> Decision:
        faster = rnns.fastest_first(problem, steps, math.prod(batch_shape), use)
        in_order = IMPLEMENTATIONS if problem.auto_select else faster
        candidates = {name: IMPLEMENTATIONS[name] for name in in_order if name in IMPLEMENTATIONS}
        decision = decide_among(candidates, implementation, problem, faster)
        takes_loop = "loop" in faster and not any(loop.refusals(problem))
        is_plain = implementation is None and decision.implementation == "xla"
        return (
            decision._replace(implementation="rescheduled") if is_plain and takes_loop else decision
        )

    def best(use: Use) -> Callable[..., Any]:
        decision = decide(use)
        fastest = IMPLEMENTATIONS.get(decision.implementation, loop)
        return functools.partial(_run, fastest, problem)

    with jax.named_scope(Note(cell, decide)):
        if x.size == 0 or architecture.out_size == 0:
            return _run(xla, problem, *operands)  # there is nothing to launch
        if not has_choice(implementation):
            return _run(chosen, problem, *operands)
        return run_best(best, functools.partial(_run, xla, problem), *operands)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(
    implementation: ModuleType,
    problem: Problem,
    layers: list[Layer],
    x: jax.Array,
    state: State,
    lengths: jax.Array | None,
    flags: tuple[jax.Array | None, jax.Array | None],
    key: jax.Array | None,
) -> Any:
    sizes, time_major = problem.architecture, not problem.is_batch_first
    steps, batch_shape = arguments.split_axes(x, sizes, time_major)
    # Drawn before the batch is split, so that the masks don't depend on the sharding.
    keys = () if key is None else jax.random.split(key, sizes.num_layers - 1)
    shape = (steps, *batch_shape, sizes.output_features)
    dropout_masks = [
        jax.random.uniform(layer_key, shape, jnp.float32) >= problem.dropout for layer_key in keys
    ]
    x_axis = int(time_major)
    return per_shard(
        functools.partial(_run_shard, implementation, problem),
        (layers, x, state, lengths, flags, dropout_masks),
        operand_axes=(None, x_axis, 1, 0, x_axis, 1),
        result_axes=(x_axis, *[1] * len(state)),
        batch_rank=len(batch_shape),
    )


def _run_shard(
    implementation: ModuleType,
    problem: Problem,
    layers: list[Layer],
    x: jax.Array,
    state: State,
    lengths: jax.Array | None,
    flags: tuple[jax.Array | None, jax.Array | None],
    dropout_masks: list[jax.Array],
) -> tuple[jax.Array, ...]:
    time_major = not problem.is_batch_first
    steps, batch_shape = arguments.split_axes(x, problem.architecture, time_major)
    rank = len(batch_shape)
    time_axis = 0 if time_major else rank

    def merge_batch(array: jax.Array) -> jax.Array:
        return array.reshape(array.shape[0], math.prod(batch_shape), *array.shape[1 + rank :])

    def split_batch(array: jax.Array) -> jax.Array:
        return array.reshape(array.shape[0], *batch_shape, array.shape[-1])

    x, (valid, resets) = jax.tree.map(
        lambda array: merge_batch(jnp.moveaxis(array, time_axis, 0)), (x, flags)
    )
    if lengths is not None:
        lengths = jnp.clip(lengths, 0, min(MAX_SIZE, jnp.iinfo(lengths.dtype).max)).astype(
            jnp.int32
        )
        valid = jnp.arange(steps, dtype=jnp.int32)[:, None] < lengths.reshape(1, x.shape[1])
    x = x.astype(problem.dtype)
    if valid is not None:
        x = jnp.where(valid[..., None], x, 0)
        resets = None if resets is None else resets & valid
    initial = problem.clip_state(list(map(merge_batch, state)))
    inputs = Inputs(x, initial, valid, resets, list(map(merge_batch, dropout_masks)))
    y, final = jax.tree.map(split_batch, implementation.run(problem, layers, inputs))
    return jnp.moveaxis(y, 0, time_axis), *(
        a.astype(b.dtype) for a, b in zip(final, state, strict=True)
    )
