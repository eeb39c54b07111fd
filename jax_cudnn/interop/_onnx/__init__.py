"""ONNX's LSTM, GRU and RNN nodes. The modules below import `onnx`, so they load on first use."""

import warnings
from collections.abc import Sequence
from typing import Any

from jax_cudnn._arguments import as_flag
from jax_cudnn._rnn.weights import Weights, read_weights
from jax_cudnn.interop._arrays import read_array
from jax_cudnn.interop._assembly import Variant, assemble


def from_onnx(
    model: Any,
    nodes: str | Sequence[str] | None = None,
    *,
    activation: str = "tanh",
    reset_after: bool = True,
) -> Weights:
    """Converts the weights of an ONNX graph's LSTM, GRU or RNN nodes, as one stack.

    A node's `initial_h`, `initial_c` and `sequence_lens` are no weights: pass them to the call.
    A learned initial state gets a warning.

    Args:
        model: A `ModelProto`, as from `onnx.load`, or its graph.
        nodes: The name of the node to take, or several, lowest layer first. None takes them all,
            including those inside `If`, `Loop` and `Scan`.
        activation: That of an RNN node, `"tanh"` or `"relu"`. Pass it to `jax_cudnn.rnn` too.
        reset_after: A GRU node's `linear_before_reset`. Pass it to `jax_cudnn.gru` too.
    """
    variant = Variant(activation, reset_after)
    if not hasattr(getattr(model, "graph", model), "initializer"):
        raise TypeError(
            f"model must be a model or graph, as from onnx.load, got {type(model).__name__}"
        )
    from jax_cudnn.interop._onnx import graph, layer, stacking

    chosen = layer.choose(graph.read_nodes(model), nodes)
    stack = [layer.read_layer(node, variant) for node in chosen]
    stacking.check_stack(chosen, stack)
    weights = assemble(stack)
    if learned := [name for node in chosen for name in layer.learned_states(node)]:
        warnings.warn(
            f"model starts from the learned states {learned}, which are not among the weights. "
            "Pass them to the call as state, or it starts from zeros and is another function",
            stacklevel=2,
        )
    return weights


def to_onnx(
    weights: Any, *, activation: str = "tanh", reset_after: bool = True, time_major: bool = False
) -> Any:
    """Returns an `onnx.ModelProto` that computes what `jax_cudnn.lstm`, `gru` or `rnn` does.

    Its inputs are `x`, with one batch axis, and optionally int32 `lengths` and the state `h0` and
    `c0`. Its outputs are `y`, `h` and `c`. Only an LSTM has `c0` and `c`. Batch and time are
    dynamic, and the options are those of the call.
    """
    variant = Variant(activation, reset_after)
    architecture, layers = read_weights(weights, convert=read_array)
    if architecture.proj_size is not None:
        raise ValueError("weights have a projection, w_hr, which ONNX's LSTM can't express")
    from jax_cudnn.interop._onnx import writing

    return writing.make_model(architecture, layers, variant, as_flag("time_major", time_major))
