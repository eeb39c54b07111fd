"""Whether the kernels should be faster than the scans."""

import jax.numpy as jnp
import numpy as np

from jax_cudnn._shapes import Size, is_symbolic
from jax_cudnn._thresholds import Fused


def kernels_beat_scans(
    dtype: np.dtype, hidden: int, steps: Size, sequences: Size, training: bool
) -> bool:
    """`sequences` counts those of all directions and members."""
    if is_symbolic(steps, sequences):
        return True
    if hidden < Fused.LEAST_HIDDEN_WHEN_FULL and sequences > Fused.FULL_SEQUENCES:
        return False
    if hidden >= Fused.LEAST_WIDE_HIDDEN and (
        steps < Fused.FEWEST_WIDE_STEPS or sequences * hidden**2 > Fused.MOST_WIDE_WORK
    ):
        return False
    is_float32_training = training and dtype == jnp.float32
    most_hidden, most = Fused.WAVES_IN_FLOAT32_TRAINING if is_float32_training else Fused.WAVES
    runs_in_waves = hidden > most_hidden and sequences > most
    return not runs_in_waves or steps * Fused.UNITS_PER_STEP_IN_WAVES >= hidden
