"""Checks that recurrent nodes form a stack, each taking the output of the one below as it is.

Only operators that move elements may lie between two nodes. Numbered elements are sent through
them, and each must arrive at its own step, sequence and feature.
"""

import itertools
import math

import numpy as np

from jax_cudnn.interop._assembly import Stack
from jax_cudnn.interop._onnx.folding import FoldingError, Trial, trials
from jax_cudnn.interop._onnx.graph import Node, ancestors, trace_back
from jax_cudnn.interop._onnx.layer import LENGTHS, STATES, is_batch_first

_MOVING = ("Dropout", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_MOST_ELEMENTS = 2**27


def check_stack(nodes: list[Node], stack: Stack) -> None:
    # Later nodes are shown to have the first one's sizes, which inference often loses.
    axes = (*(nodes[0].inputs[0].shape or ()), None, None)[:2]
    for trial in trials():
        steps, batch = map(trial.size, axes[::-1] if is_batch_first(nodes[0]) else axes)
        for (lower, upper), layer in zip(itertools.pairwise(nodes), stack, strict=False):
            hidden = next(iter(layer.values()))["w_hh"].array.shape[1]
            try:
                obstacle = _obstacle(trial, lower, upper, (steps, batch, len(layer), hidden))
            except FoldingError as error:
                obstacle = f"what lies between them can't be followed for every input, as {error}"
            if obstacle := obstacle or _handed_state(upper, nodes):
                raise ValueError(
                    f"{upper} does not take the output of {lower} as it is: {obstacle}. Convert "
                    f"them one by one, with nodes= one of {[node.name for node in nodes]}"
                )
        if not trial.made_up:
            return


def _obstacle(trial: Trial, lower: Node, upper: Node, shape: tuple[int, ...]) -> str | None:
    """`shape` is the time, batch, directions and units of the lower node's output."""
    chain = trace_back(upper.inputs[0], _MOVING)
    if chain[0] is not lower.outputs.get(0):
        return f"its input is {chain[0].name!r}, from {chain[0].node or 'outside'}"
    if math.prod(shape) > _MOST_ELEMENTS:
        return f"that is only checked for outputs of up to {_MOST_ELEMENTS:,} elements"
    numbered = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    trial.known[chain[0]] = numbered.swapaxes(*(0, 1) if is_batch_first(lower) else (1, 2))
    *_, arrived = map(trial.evaluate, chain)
    expected = numbered.reshape(*shape[:2], -1)
    if not np.array_equal(arrived, expected.swapaxes(0, 1) if is_batch_first(upper) else expected):
        between = ", ".join(str(value.node) for value in chain[1:])
        return f"steps, sequences or features change places between them ({between})"
    if not _have_same_lengths(trial, (lower, upper), *shape[:2]):
        return "their sequence_lens differ"
    return None


def _handed_state(node: Node, others: list[Node]) -> str | None:
    for state in filter(None, map(node.inputs.get, STATES)):
        makers = {ancestor.node for ancestor in ancestors(state)}
        if source := next((other for other in reversed(others) if other in makers), None):
            return f"its initial state {state.name!r} comes from {source}"
    return None


def _have_same_lengths(trial: Trial, nodes: tuple[Node, Node], steps: int, batch: int) -> bool:
    given = [node.inputs.get(LENGTHS) for node in nodes]
    if len({value and trace_back(value, ("Cast", "Identity"))[0] for value in given}) == 1:
        return True
    try:
        lower, upper = (
            trial.evaluate(value) if value else np.full(batch, steps) for value in given
        )
    except FoldingError:
        return False
    return np.array_equal(lower, upper)
