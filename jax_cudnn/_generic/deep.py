"""The form for deep cells: a block holds a few sequences in shared memory, and shares the work."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from jax_cudnn._generic import arithmetic, elements, factorizations
from jax_cudnn._generic.indexing import Place
from jax_cudnn._generic.scalars import Scalar, Writer, needed_for, ravel, unravel, variable
from jax_cudnn._generic.small import array_of
from jax_cudnn._generic.source import (
    Arrays,
    Code,
    Tiling,
    TooLarge,
    block,
    bytes_of,
    shared,
    shared_place,
    traffic_cycles,
)
from jax_cudnn._generic.stages import Matmul, Schedule, allocate
from jax_cudnn._jax import jaxprs
from jax_cudnn._tiled.tiling import MULTIPROCESSORS, SHARED_BYTES

MOST_INSTRUCTIONS = 12_000
MOST_MATRIX_BYTES = 4 << 20
_MOST_READS = 30_000  # that are written out to count the instructions
_MOST_SPLITS = 16
_CACHE_BYTES = 224 << 10  # of a multiprocessor's L1 cache and shared memory, that may be filled
_BARRIER_CYCLES = 60
_INDEX, _TERM = variable("int", "i"), variable("int", "k")


class _Task(NamedTuple):
    """A part of a stage. Its threads share `items`, and a reduction's lanes its `terms` too."""

    lines: Sequence[str]
    items: int
    terms: int
    instructions: int
    latency: int


class DeepForm:
    name = "deep"

    def __init__(self, step: jaxprs.Scan) -> None:
        jaxpr, self._arrays = step.body.jaxpr, Arrays(step)
        self._outputs = step.body.out_avals[step.carry_count :]
        self._schedule = schedule = Schedule(step)
        self.matmuls = list(schedule.matmuls.values())
        self.matrices = {self._number(matmul): 4 * matmul.elements for matmul in self.matmuls}
        if sum(self.matrices.values()) > MOST_MATRIX_BYTES:
            raise TooLarge(f"its matrices take over {MOST_MATRIX_BYTES >> 20} MiB")
        largest = max((matmul.elements for matmul in self.matmuls), default=0)
        self._threads = largest and (512 if largest > 2**14 else 256 if largest > 2**11 else 128)
        *starts, self._carry_bytes = itertools.accumulate(
            (bytes_of(v.aval) for v in self._arrays.old), initial=0
        )
        self._carries = dict(zip(self._arrays.old, starts, strict=True))
        self._lives: dict[str, tuple[int, int, int]] = {}
        self._names: dict[Any, str] = {}
        self._stage, self._reads = 0, 0
        self._check_room(2 * self._carry_bytes + self._arrays.ring_bytes)

        count = 1 + max(map(schedule.ready, jaxpr.outvars))
        self._tasks = [self._write_stage(stage, jaxpr.outvars) for stage in range(count)]
        start = self._arrays.ring_bytes + 2 * self._carry_bytes
        self._offsets, self._shared_bytes = allocate(self._lives, start)
        self._check_room(self._shared_bytes)
        if sum(task.instructions for tasks in self._tasks for task in tasks) > MOST_INSTRUCTIONS:
            raise _too_long()

    def tilings(self, most_sequences: int) -> Iterator[Tiling]:
        counts = (1, 2, 4, 8) if self.matmuls else (1, 2, 4, 8, 16, 32)
        for count, threads in itertools.product(counts, [self._threads or 32, 64, 128, 256]):
            is_shared = not self.matmuls or (
                most_sequences % count == 0 and threads == self._threads
            )
            if is_shared and count * self._shared_bytes <= SHARED_BYTES:
                yield Tiling(count, threads)

    def cycles(self, tiling: Tiling, blocks: int) -> float:
        """The longer of one block's waits, and a multiprocessor's work for all its blocks."""
        parts, waits, work = tiling.threads // tiling.sequences, 0.0, 0.0
        for tasks in self._tasks:
            longest = 0.0
            for task in tasks:
                most = min(max(parts // task.items, 1), task.terms, 32 // tiling.sequences)
                lanes = 1 << most.bit_length() - 1
                turns = -(-task.items * lanes // parts) * -(-task.terms // lanes)
                each = task.instructions + 10
                time = task.latency + 1.5 * turns * each + 30 * math.log2(lanes) + 40
                share = min(max(task.items * lanes * tiling.sequences, 32) / tiling.threads, 1)
                longest = max(longest, time) + share * time / 2
                work += share * tiling.threads / 128 * turns * each
            waits += longest + _BARRIER_CYCLES
        resident = self._resident(tiling)
        for matmul in self.matmuls:
            size, cached = 4 * matmul.elements, resident[self._number(matmul)]
            loading = size * (
                cached / 100 + (1 - cached) / min(45, 2500 / min(blocks, MULTIPROCESSORS))
            )
            time = max(loading, matmul.elements * (tiling.sequences + 0.75) / 110)
            waits, work = waits + time + 150, work + time
        at_once = min(
            max(512 // tiling.threads, 1),
            max(SHARED_BYTES * 2 // (tiling.sequences * self._shared_bytes), 1),
        )
        each = -(-blocks // MULTIPROCESSORS)
        moved = [(v.aval, False) for v in self._arrays.offsets] + [(t, True) for t in self._outputs]
        together = 32 // tiling.sequences
        work = max(
            work, sum(traffic_cycles(t, tiling.sequences, together, out) for t, out in moved)
        )
        return max(waits * -(-each // at_once), work * each) + work * each / 3

    def code(self, tiling: Tiling) -> Code:
        arrays, resident = self._arrays, self._resident(tiling)
        before = [f"constexpr int {name} = {at};" for name, at in self._offsets.items()]
        before += [f"constexpr float kCached{n} = {share:.3f};" for n, share in resident.items()]
        before.append(f"int old = {arrays.ring_bytes}, now = old + {self._carry_bytes};")
        after = []
        for n, (v, at) in enumerate(self._carries.items()):
            own, loop = shared_place(f"old + {at}", v.aval, "i"), _loop(v.aval.size)
            before.append(f"{loop} {own} = {arrays.operand(v, 'i')};")
            after.append(f"{loop} {arrays.result(n, v.aval, 'i')} = {own};")
        step: list[str] = []
        for stage, tasks in enumerate(self._tasks):
            step += ["__syncthreads();"] * bool(stage)
            step += self._matmul_lines(stage)
            # Small tasks start on different threads, so that they run side by side.
            firsts = itertools.accumulate(
                (task.items + -task.items % 8 for task in tasks), initial=0
            )
            for task, first in zip(tasks, firsts, strict=False):
                step += [task.lines[0].replace("FIRST", str(first)), *task.lines[1:]]
        return Code(
            before,
            [*step, "__syncthreads();", "Exchange(old, now);"],
            after,
            arrays,
            self._shared_bytes,
        )

    def _check_room(self, size: int) -> None:
        if size > SHARED_BYTES:
            limit = f"{SHARED_BYTES >> 10} KiB of shared memory"
            raise TooLarge(f"a step of one sequence needs more than {limit}")

    def _resident(self, tiling: Tiling) -> dict[int, float]:
        """The part of each matrix that stays in L1. The rest passes by, and evicts nothing."""
        room = _CACHE_BYTES - max(
            1 << (tiling.sequences * self._shared_bytes).bit_length(), 1 << 14
        )
        uses, found = collections.Counter(map(self._number, self.matmuls)), {}
        for matrix in sorted(uses, key=lambda v: (-uses[v], self.matrices[v])):
            found[matrix] = min(max(room, 0) / self.matrices[matrix], 1)
            room -= self.matrices[matrix]
        return found

    def _splits(self, matmul: Matmul) -> int:
        """Into how many parts of its depth a product is cut, so that all threads have one."""
        vectors = matmul.heads * matmul.columns // math.gcd(matmul.columns, 4)
        return max(min(self._threads // vectors, matmul.depth // 4, _MOST_SPLITS), 1)

    def _matmul_lines(self, stage: int) -> Iterator[str]:
        for result, matmul in self._schedule.matmuls.items():
            if self._schedule.runs_in[result] == stage:
                sizes = ", ".join(map(str, (*matmul[2:], self._splits(matmul))))
                cached = f"int({matmul.depth} * kCached{self._number(matmul)})"
                matrix = f"sequence.At<float>({self._number(matmul)}, 0)"
                places = f"{self._offset(matmul.vector)}, {self._name(result)}Parts"
                yield f"Multiply<{sizes}, {cached}>({matrix}, {places});"

    def _number(self, matmul: Matmul) -> int:
        return self._arrays.numbers[matmul.matrix]

    def _name(self, v: Any) -> str:
        return self._names.setdefault(v, f"kValue{len(self._names)}")

    def _offset(self, v: Any) -> str:
        if v in self._carries:
            return f"old + {self._carries[v]}"
        return (
            f"clock.Inputs(n) + {self._arrays.offsets[v]}"
            if v in self._arrays.offsets
            else self._name(v)
        )

    def _use(self, name: str, size: int = 0) -> str:
        """Notes that this stage writes a buffer of this size, or reads it."""
        if size or name in self._lives:
            first, _, size = self._lives.get(name, (self._stage, 0, size))
            self._lives[name] = first, self._stage, size
        return name

    def _target(self, v: Any, index: object) -> str:
        return shared_place(self._use(self._name(v), bytes_of(v.aval)), v.aval, index)

    def _write_stage(self, stage: int, results: Sequence[Any]) -> list[_Task]:
        schedule, tasks, self._stage = self._schedule, [], stage
        self._known: dict[tuple[int, Place], Scalar] = {}
        for result in (v for v, own in schedule.runs_in.items() if own == stage):
            if matmul := schedule.matmuls.get(result):
                self._use(self._offset(matmul.vector))
                self._use(
                    f"{self._name(result)}Parts", self._splits(matmul) * bytes_of(result.aval)
                )
            else:
                tasks.append(self._whole_task(schedule.makers[result]))
        stores = [
            (v, self._target(v, "i")) for v, own in schedule.stored_in.items() if own == stage
        ]
        carries = list(self._carries.values())
        for n, v in enumerate(results):
            if schedule.ready(v) == stage and n < len(carries):
                stores.append((v, shared_place(f"now + {carries[n]}", v.aval, "i")))
            elif schedule.ready(v) == stage:
                stores.append((v, self._arrays.result(n, v.aval, "i")))
        for size in dict.fromkeys(v.aval.size for v, _ in stores):
            own = [(v, target) for v, target in stores if v.aval.size == size]
            found = [(target, self._element(v, unravel(_INDEX, v.aval.shape))) for v, target in own]
            tasks.append(_task(size, 1, found, functools.partial(block, _loop(size, "FIRST"))))
        return tasks

    def _whole_task(self, equation: JaxprEqn) -> _Task:
        result: Any = equation.outvars[0]
        if not (reduction := elements.reduction_of(equation, self._reader(equation))):
            given = [array_of(v.aval, functools.partial(self._element, v)) for v in equation.invars]
            pairs = zip(equation.outvars, factorizations.expand(equation, given), strict=True)
            found = [(self._target(v, i), x) for v, a in pairs for i, x in enumerate(a.flat)]
            return _task(1, 1, found, functools.partial(block, _loop(1, "FIRST")))
        term = reduction.term(unravel(_INDEX, result.aval.shape), _TERM)
        a, b = variable(term.kind, "a"), variable(term.kind, "b")
        sizes = f"{result.aval.size}, {reduction.terms}, FIRST"
        rest = [
            *block("}, [](auto a, auto b)", _statements([("return", reduction.combine(a, b))]))[
                :-1
            ],
            *block(
                "}, [&](int i, auto a)",
                _statements([(self._target(result, "i"), reduction.finish(a))]),
            )[:-1],
            "});",
        ]

        def around(lines: Sequence[str]) -> list[str]:
            return [*block(f"Reduce<{sizes}>([&](int i, int k)", lines)[:-1], *rest]

        return _task(result.aval.size, reduction.terms, [("return", term)], around)

    def _reader(self, equation: JaxprEqn) -> Callable[[int, Place], Scalar]:
        return lambda n, place: self._element(equation.invars[n], place)

    def _element(self, atom: Any, place: Place) -> Scalar:
        if (id(atom), place) not in self._known:
            if (reads := self._reads + 1) > _MOST_READS:
                raise _too_long()
            self._reads = reads
            found = self._arrays.element(atom, place) or self._loaded_or_computed(atom, place)
            self._known[id(atom), place] = found
        return self._known[id(atom), place]

    def _loaded_or_computed(self, v: Any, place: Place) -> Scalar:
        schedule = self._schedule
        is_stored = schedule.stored_in.get(v, self._stage) < self._stage
        if (matmul := schedule.matmuls.get(v)) and not is_stored:
            splits, flat = self._splits(matmul), ravel(place, v.aval.shape)
            aval = v.aval.update(shape=(splits, v.aval.size))
            name = self._use(f"{self._name(v)}Parts")
            parts = [shared(name, aval, (n, flat)) for n in range(splits)]
            return arithmetic.rounded(elements.total(Scalar.__add__, parts), v.aval)
        maker = schedule.makers.get(v)
        if is_stored or not maker or maker.outvars[0] in schedule.runs_in:
            return shared(self._use(self._offset(v)), v.aval, place)
        return elements.element(maker, place, self._reader(maker))


def _loop(size: int, first: object = 0) -> str:
    return f"for (int i = FirstItem({first}); i < {size}; i += kParts)"


def _statements(assignments: Sequence[tuple[str, Scalar]]) -> list[str]:
    writer = Writer()
    lines = writer.declare(needed_for(scalar for _, scalar in assignments))
    return lines + [f"{to}{' =' * (to != 'return')} {writer[x]};" for to, x in assignments]


def _task(
    items: int,
    terms: int,
    assignments: Sequence[tuple[str, Scalar]],
    around: Callable[[Sequence[str]], list[str]],
) -> _Task:
    roots = [scalar for _, scalar in assignments]
    instructions = sum(scalar.instructions for scalar in needed_for(roots)) + len(roots)
    latency = max(scalar.cycles for scalar in roots)
    return _Task(around(_statements(assignments)), items, terms, instructions, latency)


def _too_long() -> TooLarge:
    return TooLarge(f"a step's code is over {MOST_INSTRUCTIONS:,} instructions")
