"""What runs a call, and why. It is made once, and `explain` prints it."""

from typing import NamedTuple

from jax_cudnn._shapes import Size


class Schedule(NamedTuple):
    """How a fused loop goes through time."""

    steps: Size  # of each segment
    recomputes: bool = False  # whether the backward pass runs each segment forward again
    shares_launch: bool = False  # whether loops that are alike run as one
    copies: int = 1  # that all `vmap`s make of a tiled scan, whose tiling depends on that


class Decision(NamedTuple):
    implementation: str
    reason: str = ""  # why it is not a faster one
    schedule: Schedule | None = None  # for a fused scan
    is_rescheduled: bool = False  # whether "xla" takes the matrices' gradients after its loop
    is_fused_in_training: bool = False  # if the reason holds only for inference

    @property
    def may_be_fused(self) -> bool:
        return self.implementation == "fused" or self.is_fused_in_training


ASKED_FOR_XLA = Decision("xla", "implementation='xla' was passed")
