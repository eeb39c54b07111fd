"""What runs a call, and why. It is made once, and `explain` prints it."""

from typing import NamedTuple

from jax_cudnn._shapes import Size


class Schedule(NamedTuple):
    """How a fused or rescheduled loop goes through time."""

    steps: Size  # of each segment
    recomputes: bool = False  # whether the backward pass runs each segment forward again
    shares_launch: bool = False  # whether loops that are alike run as one
    copies: int = 1  # that all `vmap`s make of a tiled scan, whose tiling depends on that
    is_generic: bool = False  # whether a cell takes the generic kernels in the place of its own
    unroll: int = 0  # of a rescheduled loop; 0 for the kernels


class Decision(NamedTuple):
    implementation: str
    reason: str = ""  # why it is not a faster one
    schedule: Schedule | None = None  # for a scan that is not left to "xla"
    in_training: str = ""  # the implementation, if training takes a faster one than inference

    @property
    def may_gain(self) -> bool:
        return self.implementation in ("fused", "rescheduled") or bool(self.in_training)


ASKED_FOR_XLA = Decision("xla", "implementation='xla' was passed")
