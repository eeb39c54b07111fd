"""Which RNN implementation should be fastest, for a call as it is used."""

import jax
import jax.numpy as jnp

from jax_cudnn._rnn.problem import Problem
from jax_cudnn._shapes import Size, is_symbolic
from jax_cudnn._thresholds import CudnnRnn, Fused, Loop
from jax_cudnn._transforms import Use


def fastest_first(problem: Problem, steps: Size, batch: Size, use: Use) -> list[str]:
    """The candidates that should beat `"xla"` if they can take the call, and then `"xla"`."""
    if not problem.is_free:
        return ["cudnn", "fused", "xla"]
    if is_symbolic(steps, batch, use.copies):
        return ["fused", "cudnn", "xla"]
    sizes, batch = problem.architecture, batch * use.batches * use.examples
    has_cheap_steps = use.training and (sizes.cell == "rnn" or use.members > 1)
    is_wide = sizes.hidden_size >= Loop.LEAST_WIDE_HIDDEN
    wins = {
        "fused": steps >= (Fused.FEWEST_CHEAP_STEPS if has_cheap_steps else Fused.FEWEST_STEPS)
        and fused_beats_scan(problem, steps, batch, use.members, use.training),
        # cuDNN would need a call for each member, and for each example's gradient.
        "cudnn": use.members * use.examples == 1
        and _cudnn_wins(problem, steps, batch, use.training),
        "loop": use.training
        and steps >= (Loop.FEWEST_WIDE_STEPS if is_wide else Loop.FEWEST_STEPS),
        "xla": True,
    }
    return [name for name, does_win in wins.items() if does_win]


def fused_beats_scan(
    problem: Problem, steps: Size, batch: Size, members: Size, training: bool
) -> bool:
    if is_symbolic(steps, batch, members):
        return True
    hidden = problem.architecture.hidden_size
    sequences = batch * len(problem.architecture.directions)
    if hidden < Fused.LEAST_HIDDEN_WHEN_FULL and members * sequences > Fused.FULL_SEQUENCES:
        return False
    is_float32_training = training and problem.dtype == jnp.float32
    most_hidden, most = Fused.WAVES_IN_FLOAT32_TRAINING if is_float32_training else Fused.WAVES
    runs_in_waves = hidden > most_hidden and members * sequences > most
    return not runs_in_waves or steps * Fused.UNITS_PER_STEP_IN_WAVES >= hidden


def _cudnn_wins(problem: Problem, steps: int, batch: int, training: bool) -> bool:
    sizes, at = problem.architecture, CudnnRnn
    hidden, scans = sizes.hidden_size, sizes.num_layers * len(sizes.directions)
    step_work = batch * len(sizes.directions) * hidden**2
    nbytes = steps * scans * batch * hidden * problem.dtype.itemsize * at.VALUES_PER_UNIT
    has_graph = steps * scans <= at.MOST_GRAPH_STEPS and nbytes <= at.MOST_GRAPH_BYTES
    if (
        not (has_graph or step_work >= at.LEAST_STEP_WORK)
        or sizes.parameter_count > at.MOST_PARAMETERS
    ):
        return False

    is_worth_starting = steps >= at.FEWEST_STEPS or steps * step_work >= at.LEAST_WORK
    is_wide = hidden >= at.LEAST_WIDE_HIDDEN
    if not training:
        is_one_wide_layer = scans == 1 and hidden >= at.LEAST_HIDDEN_FOR_XLA_INFERENCE
        if is_one_wide_layer and problem.dtype == jnp.float32:
            return False
        return is_worth_starting and (is_wide or batch <= at.MOST_SEQUENCES_IN_INFERENCE)
    if problem.dtype.itemsize == 2 and is_wide:
        return is_worth_starting

    # Otherwise it gains only by overlapping layers or directions, or by a persistent algorithm.
    may_persist = (
        problem.dtype == jnp.float32
        and problem.precision != jax.lax.Precision.HIGHEST
        and hidden <= at.MOST_PERSISTENT_HIDDEN
        and batch <= at.MOST_PERSISTENT_SEQUENCES
    )
    return (
        (scans > 1 or may_persist)
        and sizes.proj_size is None
        and steps >= at.FEWEST_STEPS_TO_OVERLAP
        and batch <= at.MOST_SEQUENCES_IN_TRAINING
    )
