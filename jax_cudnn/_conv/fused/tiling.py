"""How a depthwise pass is shared out among threads. Any of it can be named in `Tuning`."""

import dataclasses
import functools
import itertools
import math
import re
from typing import NamedTuple

import numpy as np

from jax_cudnn._conv.geometry import Axis
from jax_cudnn._shapes import is_symbolic

PASSES = ("forward", "backward_data", "backward_weights", "backward")  # the last finds both

_THREADS = 128
_REGISTERS = {4: 128, 3: 168, 2: 255}  # of a thread, by the blocks in a multiprocessor
_SPARE_REGISTERS = 32  # for addresses and positions
_MOST_PRODUCTS = 3200  # in a tile, whose code is unrolled and should fit the instruction cache
_LONG = 128  # from here on an axis's length doesn't matter, and so causes no new compilation
_FEW_TAPS = 16  # up to here memory bounds a pass, and beyond it the arithmetic


class Tiling(NamedTuple):
    vector: int  # a thread's channels
    rows: int  # and its tile of outputs
    columns: int
    lanes: int  # a block's threads across the channels
    teams: int  # and the tiles that it takes at once
    blocks: int  # that must fit in a multiprocessor, which limits the registers
    waves: int  # the most blocks to launch, in multiples of those that the GPU holds at once


_MOST = Tiling(vector=8, rows=64, columns=64, lanes=1024, teams=1024, blocks=32, waves=1024)


@dataclasses.dataclass(frozen=True)
class Work:
    """One pass. In one dimension, it has a single row."""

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
    def vectors(self) -> list[int]:
        """The widths that it can take. All of a vector's channels must meet one, or one each."""
        multiplier = self.channels // min(self.x_channels, self.y_channels)
        run = math.gcd(self.channels if multiplier == 1 else multiplier, 16 // self.dtype.itemsize)
        return [width for width in (1, 2, 4, 8) if width <= run]


def parse(algorithm: str | None) -> tuple[str | None, dict[str, int]]:
    """The pass that a name is for, and the fields that it sets."""
    if algorithm is None:
        return None, {}
    name, _, listed = algorithm.partition(":")
    pattern = rf"({'|'.join(Tiling._fields)})=([0-9]{{1,9}})"
    matches = [re.fullmatch(pattern, each) for each in listed.split(",") if listed]
    if name not in PASSES or not all(matches):
        raise ValueError(
            f"with implementation='fused', tuning.algorithm must be one of {', '.join(PASSES)}, "
            f"then a colon and any of {', '.join(Tiling._fields)}, as in "
            f"'forward:vector=2,columns=8', got {algorithm!r}"
        )
    fields = {each[1]: int(each[2]) for each in matches if each}
    for field, value in fields.items():
        if not 1 <= value <= (most := getattr(_MOST, field)):
            raise ValueError(f"{field} in tuning.algorithm must be from 1 to {most}, got {value}")
    return name, fields


def shares_a_pass(work: Work, algorithm: str | None) -> bool:
    """Whether to find both gradients at once. That reads dy once, but takes twice the registers."""
    name, _ = parse(algorithm)
    is_possible = work.x_channels == work.y_channels
    if name == "backward" and not is_possible:
        raise ValueError("tuning.algorithm can't name 'backward' with a channel multiplier")
    return is_possible and (work.taps <= _FEW_TAPS if name in (None, "forward") else name == "backward")


@functools.lru_cache(maxsize=1024)
def choose(work: Work, algorithm: str | None) -> Tiling:
    """The fields that aren't named are fitted to those that are."""
    name, named = parse(algorithm)
    named = named if name == work.name else {}
    vector = named.get("vector") or _vector(work)
    if vector not in work.vectors:
        raise ValueError(f"vector in tuning.algorithm must be in {work.vectors} here, got {vector}")
    sides = ([named[n]] if n in named else _sides(work, getattr(work, n)) for n in ("rows", "columns"))
    rows, columns = min(itertools.product(*sides), key=lambda tile: _cost(work, vector, *tile))
    if _products(work, vector, rows, columns) > 4 * _MOST_PRODUCTS:
        raise ValueError(f"a tile of {rows} by {columns} in tuning.algorithm is too large to compile")
    lanes = named.get("lanes") or _lanes(work, vector)
    teams = named.get("teams") or max(_THREADS // lanes, 1)
    if lanes * teams > _MOST.lanes:
        raise ValueError(f"lanes times teams in tuning.algorithm may be at most {_MOST.lanes}")
    needed = _registers(work, vector, rows, columns)
    fitting = next((count for count, most in _REGISTERS.items() if needed <= most), 2)
    blocks = named.get("blocks") or min(max(fitting * _THREADS // max(lanes * teams, 32), 1), 16)
    # Each wave would add shares of dw.
    waves = named.get("waves") or (1 if work.finds_dw else 4)
    return Tiling(vector, rows, columns, lanes, teams, blocks, waves)


def _vector(work: Work) -> int:
    """Wide loads while the weights take few registers, and two channels while they fit at all."""
    held = work.taps * work.halves
    return max(v for v in work.vectors if v == 1 or v * held <= (100 if v == 2 else 40 * work.halves))


def _sides(work: Work, axis: Axis) -> range:
    is_line = axis.window == work.taps
    most = min(max(axis.window + 1, 8), 32) if is_line else 8
    return range(1, most + 1)


def _cost(work: Work, vector: int, rows: int, columns: int) -> tuple[int, float]:
    """How far a tile is over its limits, and then the instructions that it takes for each output."""
    products = _products(work, vector, rows, columns)
    room = _REGISTERS[3 if work.taps <= _FEW_TAPS and work.halves == 1 else 2]
    excess = max(_registers(work, vector, rows, columns) - room, products - _MOST_PRODUCTS, 0)
    moves = _loads(work, rows, columns) + _held(work, rows, columns)
    instructions = 100 + products + moves * work.halves * (3 + vector)
    return excess, instructions / (_busy(work.rows, rows) * _busy(work.columns, columns))


def _products(work: Work, vector: int, rows: int, columns: int) -> int:
    return work.halves * work.taps * rows * columns * vector


def _registers(work: Work, vector: int, rows: int, columns: int) -> int:
    """With few taps, most of a tile's loads must be on their way at once to hide their latency."""
    tile = vector * _held(work, rows, columns)
    loads = -(-vector * work.dtype.itemsize // 4) * _loads(work, rows, columns)
    in_flight = (loads + (work.halves - 1) * tile) * 3 // 4 if work.taps <= _FEW_TAPS else 0
    return _SPARE_REGISTERS + work.halves * work.taps * vector + max(work.halves * tile + loads // 4, in_flight)


def _held(work: Work, rows: int, columns: int) -> int:
    return rows * columns * (_step(work.rows) * _step(work.columns) if work.finds_dx else 1)


def _loads(work: Work, rows: int, columns: int) -> int:
    pairs = (work.rows, rows), (work.columns, columns)
    if work.name == "backward_data":
        return math.prod(side + -(-(axis.window - 1) // _step(axis)) for axis, side in pairs)
    return math.prod((side - 1) * _step(axis) + axis.window for axis, side in pairs)


def _step(axis: Axis) -> int:
    return axis.stride // math.gcd(axis.stride, axis.dilation)


def _busy(axis: Axis, side: int) -> float:
    """How many of a tile's outputs along an axis are real, on average."""
    if is_symbolic(axis.output_size):
        return side
    phases = axis.dilation // math.gcd(axis.stride, axis.dilation)
    outputs = max(-(-axis.output_size // phases), 1)
    return side if outputs >= _LONG else outputs / -(-outputs // side)


def _lanes(work: Work, vector: int) -> int:
    """Leaves few threads idle, and a team whole sectors. Few lanes keep a block's tiles' common
    edges in its cache."""
    summed = work.x_channels if work.finds_dx else work.y_channels
    count = work.channels // vector if work.name == "backward_weights" else min(summed, work.channels // vector)

    def merit(lanes: int) -> tuple[bool, float, int]:
        nbytes = lanes * vector * work.dtype.itemsize
        busy = count / -(-count // lanes) * (_THREADS // lanes) / _THREADS
        return lanes == count or (nbytes >= 64 and nbytes % 32 == 0), min(busy, 0.9), -abs(lanes - 16)

    return max(range(1, min(count, 64) + 1), key=merit)
