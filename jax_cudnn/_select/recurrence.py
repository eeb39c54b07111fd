"""Whether the kernels should be faster than the scans."""

import math

import jax.numpy as jnp
import numpy as np
from jax.lax import Precision

from jax_cudnn import _extension
from jax_cudnn._precision import ResolvedPrecision
from jax_cudnn._recurrence import device
from jax_cudnn._recurrence.problem import Layer
from jax_cudnn._select.thresholds import Exact, Fused
from jax_cudnn._shapes import Size, is_symbolic


def kernels_beat_scans(
    layer: Layer,
    dtype: np.dtype,
    precision: ResolvedPrecision,
    steps: Size,
    networks: Size,
    batch: Size,
    training: bool,
) -> bool:
    """A network is one direction of one set of weights."""
    hidden, sequences = layer.hidden, networks * batch
    if is_symbolic(steps, sequences):
        return True
    if layer.has_exact_products and not _keeps_up(layer, precision, networks, batch, training):
        return False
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


def _keeps_up(
    layer: Layer, precision: ResolvedPrecision, networks: int, batch: int, training: bool
) -> bool:
    """Exact products have no tensor cores, so XLA's catch up as a step's work grows."""
    if _extension.why_unavailable() is not None or not device.tilings(layer):
        return True  # The refusals say why it can't run.
    weights = networks * sum(map(math.prod, layer.shapes))
    rate = Exact.XLA_RATE_AT_HIGHEST if precision == Precision.HIGHEST else Exact.XLA_RATE
    stages = len(layer.shapes) + layer.reductions.stages
    on_xla = Exact.XLA_STAGE_MICROSECONDS * (1 + stages) + weights / Exact.XLA_READING_RATE
    on_xla += weights * batch / rate
    allowance = Exact.TRAINING_ALLOWANCE if training else Exact.ALLOWANCE
    return device.exact_step_microseconds(layer, networks, batch) <= on_xla * allowance
