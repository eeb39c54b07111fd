"""What both forms share: the arrays, the inputs' way through shared memory, and the loop."""

import itertools
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from jax.extend.core import Literal

from jax_cudnn._errors import UnsupportedError
from jax_cudnn._generic.indexing import Place
from jax_cudnn._generic.scalars import Scalar, apply, constant, kind_of, lifted, ravel
from jax_cudnn._jax import jaxprs
from jax_cudnn._tiled.launch import Source

MOST_ARRAYS = 200
CYCLES_A_MICROSECOND = 1700
_STAGES, _LONGEST_RUN, _STAGE_BYTES = 3, 16, 1024  # for each sequence
_UNROLLED_INSTRUCTIONS = 800
_NARROW = {"bool", "signed char", "unsigned char", "short", "uint16_t"}


class TooLarge(UnsupportedError):
    """The kernels have all of a step's operations, but no room for them."""


def too_long(most: int) -> TooLarge:
    return TooLarge(f"a step of one sequence is over {most:,} instructions")


class Tiling(NamedTuple):
    sequences: int  # of a block
    threads: int

    def __str__(self) -> str:
        return f"{self.sequences}x{self.threads}"


class Form(Protocol):
    """A way to run a step."""

    name: str
    matrices: dict[int, int]  # the bytes of each operand that a block's sequences must share

    def tilings(self, most_sequences: int) -> Iterable[Tiling]:
        """Those that fit. Only so many sequences in a row have the same matrices; 0 for all."""

    def cycles(self, tiling: Tiling, blocks: int) -> float:
        """Estimates how long a step of all blocks takes."""

    def code(self, tiling: Tiling) -> "Code": ...


class Code(NamedTuple):
    before: Sequence[str]
    step: Sequence[str]
    after: Sequence[str]
    arrays: "Arrays"
    shared_bytes: int  # for each sequence
    instructions: int = _UNROLLED_INSTRUCTIONS  # of a step; short ones overlap if they are unrolled

    def source(self, name: str, tiling: Tiling, group_axes: int, is_reversed: bool) -> Source:
        arrays = self.arrays
        form = group_axes, *tiling, arrays.count, arrays.run, arrays.step_bytes, int(is_reversed)
        unroll = min(max(_UNROLLED_INSTRUCTIONS // self.instructions, 1), 4, arrays.run)
        run = [
            "clock.AwaitInputs();",
            *arrays.fetches(),
            "EndGroupOfCopies();",
            f"#pragma unroll {1 << unroll.bit_length() - 1}",
            *block("for (int n = 0; n < clock.Steps(); ++n)", self.step),
        ]
        loop = block("for (Clock clock(arguments); clock.IsRunning(); clock.NextRun())", run)
        kernel = block(
            'extern "C" __global__ void __launch_bounds__(kForm.threads, 1)\n'
            "    JC_KERNEL_NAME(const __grid_constant__ Arguments arguments)",
            ["const Sequence sequence(arguments);", *self.before, *loop, *self.after],
        )
        head = f"constexpr Form kForm = {{{', '.join(map(str, form))}}};"
        lines = '#include "generic/form.h"', head, '#include "generic/block.cuh"', *kernel, ""
        return Source(name, "\n".join(lines), self.shared_bytes * tiling.sequences)


class Arrays:
    """Numbers a step's operands and results, and lays out its inputs in a stage."""

    def __init__(self, step: jaxprs.Scan) -> None:
        jaxpr = step.body.jaxpr
        self.constants, self.old, inputs = step.split_operands(jaxpr.invars)
        self.numbers = {v: n for n, v in enumerate(jaxpr.invars)}
        self.first_result, self.count = len(jaxpr.invars), len(jaxpr.invars) + len(jaxpr.outvars)
        read = {id(v) for v in (*jaxpr.outvars, *(v for e in jaxpr.eqns for v in e.invars))}
        inputs = [v for v in inputs if id(v) in read]
        *starts, self.step_bytes = itertools.accumulate(
            (bytes_of(v.aval) for v in inputs), initial=0
        )
        self.offsets = dict(zip(inputs, starts, strict=True))
        self.run = min(
            1 << max(_STAGE_BYTES // max(self.step_bytes, 1), 1).bit_length() - 1, _LONGEST_RUN
        )
        self.ring_bytes = _STAGES * self.run * self.step_bytes

    def fetches(self) -> list[str]:
        return [
            f"sequence.Fetch<{stored_kind(v.aval)}, {v.aval.size}>({self.numbers[v]}, clock, {at});"
            for v, at in self.offsets.items()
        ]

    def element(self, atom: Any, place: Place) -> Scalar | None:
        """An element of a literal, a constant or an input."""
        if isinstance(atom, Literal):
            return constant(atom.val, kind_of(atom.aval))
        if atom in self.offsets:
            return shared(f"clock.Inputs(n) + {self.offsets[atom]}", atom.aval, place)
        if self.numbers.get(atom, len(self.constants)) < len(self.constants):
            flat = lifted(ravel(place, atom.aval.shape))
            return apply(kind_of(atom.aval), self.operand(atom, "{0}"), flat)
        return None

    def operand(self, v: Any, index: object) -> str:
        return f"sequence.Read<{stored_kind(v.aval)}>({self.numbers[v]}, {index})"

    def result(self, n: int, aval: Any, index: object) -> str:
        entry = "clock.Entry(n)" if n >= len(self.old) else 0
        return f"sequence.At<{stored_kind(aval)}>({self.first_result + n}, {entry})[{index}]"


def traffic_cycles(aval: Any, sequences: int, together: int, is_store: bool) -> float:
    """What a block's step costs in moving an array, `together` elements of a sequence at a time."""
    size = max(aval.dtype.itemsize, 4)
    sectors = (
        sequences * aval.size / together * max(together * size / 32, min(aval.size * size / 32, 1))
    )
    return sectors * (4 if is_store else 1.5)


def stored_kind(aval: Any) -> str:
    return "int" if (kind := kind_of(aval)) in _NARROW else kind


def bytes_of(aval: Any) -> int:
    size = aval.size * max(aval.dtype.itemsize, 4)
    return size + -size % 16


def shared_place(offset: str, aval: Any, index: object) -> str:
    return f"Shared<{stored_kind(aval)}>({offset}, {index})"


def shared(offset: str, aval: Any, place: Place) -> Scalar:
    flat = lifted(ravel(place, aval.shape))
    return apply(kind_of(aval), shared_place(offset, aval, "{0}"), flat, changes=True)


def block(head: str, lines: Iterable[str]) -> list[str]:
    return [f"{head} {{", *indented(lines), "}"]


def indented(lines: Iterable[str]) -> list[str]:
    return [textwrap.indent(line, "  ") for line in lines]
