"""Which RNN implementation should be fastest, for a call as it is used."""

from jax_cudnn._rnn import fused
from jax_cudnn._rnn.problem import Problem
from jax_cudnn._select.recurrence import reasons_xla_is_faster
from jax_cudnn._select.thresholds import CudnnRnn, Fused, Loop
from jax_cudnn._shapes import Size, is_symbolic
from jax_cudnn._transforms import Use


def fastest_first(problem: Problem, steps: Size, batch: Size, use: Use) -> list[str]:
    """The candidates that should beat `"xla"` if they can take the call, and then `"xla"`."""
    if not problem.auto_select:
        return ["cudnn", "fused", "xla"]
    if is_symbolic(steps, batch, use.copies):
        return ["fused", *["cudnn"] * (problem.dtype.itemsize > 2), "xla"]
    batch *= use.batches
    has_cheap_steps = use.training and (problem.architecture.cell == "rnn" or use.members > 1)
    is_long = steps >= (Fused.FEWEST_CHEAP_STEPS if has_cheap_steps else Fused.FEWEST_STEPS)
    kind = fused.layer_of(problem), problem.dtype, problem.precision
    sizes = steps, use.members * len(problem.architecture.directions), batch * use.examples
    is_one_call = use.members * use.examples == 1  # as cuDNN has one set of weights and gradients
    wins = {
        "fused": is_long and not any(reasons_xla_is_faster(*kind, *sizes, use.training)),
        "cudnn": is_one_call and _cudnn_wins(problem, steps, batch, use.training),
        "loop": use.training and _loop_wins(problem, steps, batch),
        "xla": True,
    }
    return [name for name, does_win in wins.items() if does_win]


def _loop_wins(problem: Problem, steps: int, batch: int) -> bool:
    if problem.dtype.itemsize > 2 and batch > Loop.MOST_SEQUENCES_ABOVE_16_BITS:
        return False
    is_wide = problem.architecture.hidden_size >= Loop.LEAST_WIDE_HIDDEN
    return steps >= (Loop.FEWEST_WIDE_STEPS if is_wide else Loop.FEWEST_STEPS)


def _cudnn_wins(problem: Problem, steps: int, batch: int, training: bool) -> bool:
    """Whether cuDNN should win with its standard algorithm, the only one that None takes."""
    sizes, at = problem.architecture, CudnnRnn
    hidden, scans = sizes.hidden_size, sizes.num_layers * len(sizes.directions)
    step_work = batch * len(sizes.directions) * hidden**2
    nbytes = steps * scans * batch * hidden * at.VALUES_PER_UNIT * problem.dtype.itemsize
    has_graph = steps * scans <= at.MOST_GRAPH_STEPS and nbytes <= at.MOST_GRAPH_BYTES
    is_long = steps >= (at.FEWEST_TRAINING_STEPS if training else at.FEWEST_STEPS)
    if (
        sizes.cell == "rnn"  # XLA runs its whole step as one kernel
        or problem.dtype.itemsize == 2  # it would have to run in float32, to keep its state
        or sizes.proj_size is not None
        or sizes.parameter_count > at.MOST_PARAMETERS
        or hidden < at.LEAST_HIDDEN
        or not (has_graph or step_work >= at.LEAST_STEP_WORK)
        or not (is_long or steps * step_work >= at.LEAST_WORK)
    ):
        return False
    if not training:
        return scans > 1 or hidden < at.LEAST_HIDDEN_FOR_XLA_INFERENCE
    return (
        scans > 1
        and hidden >= at.LEAST_HIDDEN_TO_OVERLAP
        and steps >= at.FEWEST_STEPS_TO_OVERLAP
        and batch <= at.MOST_SEQUENCES_TO_OVERLAP
    )
