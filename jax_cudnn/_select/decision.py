"""What runs a call, and why. It is made once, and `explain` prints it."""

from typing import NamedTuple

from jax_cudnn._shapes import Size


class Schedule(NamedTuple):
    """How a fused loop goes through time."""

    steps: Size  # of each segment
    recomputes: bool = False  # whether the backward pass runs each segment forward again


class Decision(NamedTuple):
    implementation: str
    reason: str = ""  # why it is not a faster one
    schedule: Schedule | None = None  # for a fused scan
    is_rescheduled: bool = False  # whether "xla" takes the matrices' gradients after its loop


ASKED_FOR_XLA = Decision("xla", "implementation='xla' was passed")
TRAINING_IS_FUSED = "training is fused"  # This ends a reason that holds only for inference.
