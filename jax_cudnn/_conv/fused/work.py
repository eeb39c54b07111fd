"""One pass of a depthwise convolution, as its kernel sees it."""

import dataclasses
import math

import numpy as np

from jax_cudnn._conv.geometry import Axis

PASSES = ("forward", "backward_data", "backward_weights", "backward")  # the last finds both


@dataclasses.dataclass(frozen=True)
class Work:
    """A depthwise pass's work. A convolution in one dimension has a single row."""

    name: str
    rows: Axis
    columns: Axis
    x_channels: int
    y_channels: int
    dtype: np.dtype

    @property
    def taps(self) -> int:
        return self.rows.window * self.columns.window

    @property
    def channels(self) -> int:
        return max(self.x_channels, self.y_channels)

    @property
    def finds_dx(self) -> bool:
        return self.name in ("backward_data", "backward")

    @property
    def finds_dw(self) -> bool:
        return self.name in ("backward_weights", "backward")

    @property
    def halves(self) -> int:
        return 1 + (self.name == "backward")

    @property
    def is_light(self) -> bool:
        """Whether memory bounds it, rather than arithmetic."""
        return self.taps <= 16

    @property
    def vectors(self) -> list[int]:
        """The widths that it can take. All of a vector's channels must meet one, or one each."""
        multiplier = self.channels // min(self.x_channels, self.y_channels)
        run = math.gcd(self.channels if multiplier == 1 else multiplier, 16 // self.dtype.itemsize)
        return [width for width in (1, 2, 4, 8) if width <= run]
