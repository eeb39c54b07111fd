"""RNNs as the scans that stand in for the fused kernels. Only `implementation=None` takes them."""

from collections.abc import Iterator, Sequence

from jax_cudnn._precision import precision_refusal
from jax_cudnn._recurrence import Runner
from jax_cudnn._rnn import as_recurrence
from jax_cudnn._rnn.problem import Inputs, Outputs, Problem, direction_by_direction, layer_by_layer
from jax_cudnn._rnn.weights import Layer


def refusals(problem: Problem) -> Iterator[str]:
    if reason := precision_refusal(problem.precision, problem.dtype):
        yield reason


def run(problem: Problem, layers: Sequence[Layer], inputs: Inputs) -> Outputs:
    return layer_by_layer(_run_layer, problem, layers, inputs)


def _run_layer(problem: Problem, layer: Layer, inputs: Inputs) -> Outputs:
    # Apart, the directions need no copies to interleave what they keep.
    def run_direction(direction: str, inputs: Inputs) -> Outputs:
        alone = {direction: layer[direction]}
        return as_recurrence.run_layer(Runner.SCANS, problem, alone, inputs)

    return direction_by_direction(run_direction, layer, inputs)
