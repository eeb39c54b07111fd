"""Puts `jax_cudnn.lstm` in the place of `jax.experimental.rnn.lstm`.

On a GPU, Keras calls that instead of a scan, for an LSTM with no mask and no recurrent dropout.
"""

from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jax_cudnn._jax import editing, jaxprs
from jax_cudnn._notes import Note, notes_on
from jax_cudnn._rnn.api import lstm
from jax_cudnn._rnn.weights import DIRECTIONS, Architecture, as_weights, unflatten
from jax_cudnn._select.decision import Decision
from jax_cudnn._transforms import Use


def replaced(equation: JaxprEqn) -> JaxprEqn:
    """Replaces the call if the kernels should run it, and otherwise returns it as it is."""
    return _replaced(equation)[0]


def decide(equation: JaxprEqn, _: Use) -> Decision:
    return _replaced(equation)[1]


def _replaced(equation: JaxprEqn) -> tuple[JaxprEqn, Decision]:
    call = jaxprs.experimental_lstm_of(equation)
    assert call is not None
    options, wanted = call
    if options["dropout"]:
        return equation, Decision("cudnn", "jax.experimental.rnn draws its own dropout")
    directions = DIRECTIONS[: 1 + options["bidirectional"]]
    widths = options["input_size"], options["hidden_size"], None
    sizes = Architecture("lstm", *widths, options["num_layers"], directions)
    precision = "default" if options["cudnn_allow_tf32"] else "highest"

    def fused_lstm(x: jax.Array, h: jax.Array, c: jax.Array, flat: jax.Array, lengths: Any) -> Any:
        weights = as_weights(unflatten(flat, sizes))
        y, state = lstm(weights, x, (h, c), lengths=lengths, precision=precision)
        return [(y, *state)[n] for n in wanted]

    (ours,) = editing.equations_like(
        equation, jax.jit(fused_lstm), equation.invars, equation.outvars
    )
    (note, *_) = (note for inner in jaxprs.inner_equations(ours) for note in notes_on(inner))
    decision = note.decide(Use(training=True))
    if decision.implementation != "fused":
        return equation, Decision("cudnn", decision.reason)
    return editing.noted(ours, Note("scan", lambda _: decision)), decision
