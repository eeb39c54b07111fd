"""RNNs on our own recurrence kernels: what they can take, and how a call is cut into layers."""

from collections.abc import Iterator, Sequence

from jax_cudnn._dispatch import warn_of_fallback
from jax_cudnn._errors import CompilationError
from jax_cudnn._recurrence import Runner, device
from jax_cudnn._rnn import as_recurrence
from jax_cudnn._rnn.cudnn.kernels import ALGORITHMS
from jax_cudnn._rnn.problem import Inputs, Outputs, Problem, layer_by_layer
from jax_cudnn._rnn.weights import Layer
from jax_cudnn._rnn.widening import run_widened


def refusals(problem: Problem) -> Iterator[str]:
    sizes, tiling = problem.architecture, problem.tuning.algorithm
    if sizes.proj_size is not None:
        yield "the fused kernels have no projection"
    if tiling in ALGORITHMS:
        yield f"algorithm {tiling!r} is cuDNN's"
        tiling = None
    try:
        yield from device.refusals(
            problem.cell, sizes.hidden_size, problem.dtype, problem.precision, tiling
        )
    except CompilationError as error:
        if not problem.implementation_is_named:
            warn_of_fallback(error)
        yield str(error)


def run(problem: Problem, layers: Sequence[Layer], inputs: Inputs) -> Outputs:
    hidden = problem.architecture.hidden_size
    hidden += -hidden % device.UNIT_ALIGNMENT
    runner = Runner.FASTER if problem.is_free else Runner.KERNELS

    def run_widened_layer(problem: Problem, layers: Sequence[Layer], inputs: Inputs) -> Outputs:
        return as_recurrence.run_layer(runner, problem, layers[0], inputs)

    def run_layer(problem: Problem, layer: Layer, inputs: Inputs) -> Outputs:
        return run_widened(run_widened_layer, hidden, problem, [layer], inputs)

    return layer_by_layer(run_layer, problem, layers, inputs)
