"""ONNX's LSTM, GRU and RNN nodes. The modules below import `onnx`, so they load on first use."""

from collections.abc import Sequence
from typing import Any

from jax_cudnn._arguments import as_flag
from jax_cudnn._rnn.weights import read_weights
from jax_cudnn.interop._arrays import read_array
from jax_cudnn.interop._assembly import Variant, assemble


def from_onnx(
    model: Any,
    nodes: str | Sequence[str] | None = None,
    *,
    activation: str = "tanh",
    reset_after: bool = True,
    with_state: bool = False,
) -> Any:
    """Converts the weights of an ONNX graph's LSTM, GRU or RNN nodes, as one stack.

    What the model takes as inputs for `initial_h`, `initial_c` and `sequence_lens`, pass to the
    call.

    Args:
        model: A `ModelProto`, as from `onnx.load`, or its graph.
        nodes: The name of the node to take, or several, lowest layer first. None takes them all,
            including those inside `If`, `Loop` and `Scan`.
        activation: That of an RNN node, `"tanh"` or `"relu"`. Pass it to `jax_cudnn.rnn` too.
        reset_after: A GRU node's `linear_before_reset`. Pass it to `jax_cudnn.gru` too.
        with_state: Whether to return `(weights, state)`, with the learned initial state that the
            model holds, or None. Its batch is the model's, or 1 if that is dynamic. Without this, a
            model that has such a state is an error.
    """
    variant, with_state = Variant(activation, reset_after), as_flag("with_state", with_state)
    if not hasattr(getattr(model, "graph", model), "initializer"):
        raise TypeError(
            f"model must be a model or graph, as from onnx.load, got {type(model).__name__}"
        )
    from jax_cudnn.interop._onnx import graph, layer, stacking, state

    chosen = layer.choose(graph.read_nodes(model), nodes)
    stack = [layer.read_layer(node, variant) for node in chosen]
    stacking.check_stack(chosen, stack)
    weights = assemble(stack)
    learned = state.learned_states(chosen)
    if with_state:
        return weights, state.as_state(learned, read_weights(weights, convert=read_array)[0])
    if learned:
        raise ValueError(
            f"model starts from the learned states {[name for name, _ in learned.values()]}, so "
            "its weights alone are another function. Pass with_state=True to get (weights, state), "
            "and pass that state to the call"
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
