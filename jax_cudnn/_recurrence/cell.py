"""What a recurrence needs to know of a cell."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

Arrays = tuple[jax.Array, ...]


def trace_on_scalars(function: Callable[..., Any], *trees: Any) -> Any:
    """Traces a function with a float32 scalar for each leaf, whatever the caller's context."""
    scalar, no_mesh = jax.ShapeDtypeStruct((), jnp.float32), jax.sharding.AbstractMesh((), ())
    with jax.enable_x64(False), jax.sharding.use_abstract_mesh(no_mesh):
        return jax.make_jaxpr(function)(*jax.tree.map(lambda _: scalar, trees))


class Kind(enum.Enum):
    MATMUL = "kProduct"  # of one operand with a matrix, which gives a few gates
    SUM = "kSum"  # of each operand over the units
    MAX = "kMax"  # of each operand over the units; it has no derivative
    KEEP = "kKeep"  # gives the operands back, so that both passes see the same bits


class Stage(NamedTuple):
    """A part of a step that a unit can't do alone. Each of its results adds to one of `sums`."""

    kind: Kind
    sums: tuple[int, ...]

    @property
    def operand_count(self) -> int:
        return 1 if self.kind == Kind.MATMUL else len(self.sums)

    @property
    def is_reduction(self) -> bool:
        return self.kind in (Kind.SUM, Kind.MAX)


def matmul(*sums: int) -> Stage:
    return Stage(Kind.MATMUL, sums)


class ReductionShape(NamedTuple):
    stages: int = 0
    size: int = 0  # the most operands of any


class Point(NamedTuple):
    """All that a step reads, unit by unit. The reductions' totals are the last of the sums."""

    sums: Any
    old: Any
    scalars: Any = ()  # inputs that a sequence's units share
    constants: Any = ()


class Stepped(NamedTuple):
    operands: Any  # a tuple for each stage
    state: Any
    outputs: Any


Exchange = Callable[..., Arrays]  # from the next stage's operands, to all the sums after it


@dataclasses.dataclass(frozen=True)
class Cell:
    """A step of pointwise work, between stages that add into a few sums for each unit.

    Attributes:
        name: For reports. It never becomes code.
        step: From a point and an exchange, to the new states and the outputs. It calls the exchange
            once for each stage, and reads a sum only when that is whole.
        input_gates: The step's input adds to this many of the sums, from the first.
        after_reset: What each state starts from after a reset. Only a cell whose first stage
            multiplies its first state may be reset or skip steps, and that state starts from 0.
        is_exact: Whether it needs all of float32's digits and range: in its functions, in the order
            of its derivative's factors, and with float32 operands in its matmuls.
    """

    name: str
    step: Callable[[Point, Exchange], tuple[Arrays, Arrays]]
    input_gates: int
    stages: tuple[Stage, ...]
    after_reset: tuple[float, ...] = (0.0,)
    output_count: int = 1
    scalar_count: int = 0
    constant_count: int = 0
    is_exact: bool = False

    @property
    def matmuls(self) -> tuple[Stage, ...]:
        return tuple(stage for stage in self.stages if stage.kind == Kind.MATMUL)

    @property
    def reductions(self) -> tuple[Stage, ...]:
        return tuple(stage for stage in self.stages if stage.is_reduction)

    @property
    def sum_count(self) -> int:
        """The number of sums that have a value for each unit."""
        ends = (max(stage.sums) + 1 for stage in self.stages if not stage.is_reduction)
        return max([self.input_gates, *ends])

    @property
    def bias_count(self) -> int:
        """Each sum has a bias, unless there is no stage and the sums are just the inputs."""
        return self.sum_count if self.stages else 0

    @property
    def total_count(self) -> int:
        return sum(len(stage.sums) for stage in self.reductions)

    @property
    def reduction_shape(self) -> ReductionShape:
        sizes = [len(stage.sums) for stage in self.reductions]
        return ReductionShape(len(sizes), max(sizes, default=0))

    @property
    def state_count(self) -> int:
        return len(self.after_reset)

    @property
    def has_own_gradient(self) -> tuple[bool, ...]:
        """For each matmul, whether it adds to other sums than the input does."""
        return tuple(stage.sums != tuple(range(self.input_gates)) for stage in self.matmuls)

    def stepped(self, point: Point) -> Stepped:
        """Runs the step at a point whose sums are all whole, and records each stage's operands."""
        operands: list[Arrays] = []

        def exchange(*given: jax.Array) -> Arrays:
            operands.append(given)
            return point.sums

        state, outputs = self.step(point, exchange)
        return Stepped(tuple(operands), tuple(state), tuple(outputs))

    def multiplied(self, point: Point) -> list[jax.Array]:
        """Each matmul's operand."""
        pairs = zip(self.stages, self.stepped(point).operands, strict=True)
        return [operands[0] for stage, operands in pairs if stage.kind == Kind.MATMUL]

    def layouts(self) -> tuple[Point, Stepped]:
        """A `Point` and a `Stepped` in which each leaf is its index in its field's C++ array."""
        counts = self.sum_count + self.total_count, self.state_count, self.scalar_count
        point = Point(*(tuple(range(n)) for n in (*counts, self.constant_count)))
        places = iter(range(sum(stage.operand_count for stage in self.stages)))
        operands = (
            tuple(next(places) for _ in range(stage.operand_count)) for stage in self.stages
        )
        return point, Stepped(tuple(operands), point.old, tuple(range(self.output_count)))

    @functools.cached_property
    def program(self) -> Any:
        """`stepped` for one unit, as a closed jaxpr."""
        return trace_on_scalars(self.stepped, self.layouts()[0])

    def run(
        self,
        from_input: jax.Array,
        point: Point,
        multiply: Callable[[int, jax.Array], jax.Array],
        biases: jax.Array | None = None,
    ) -> tuple[Arrays, Arrays, Arrays]:
        """One step's sums, states and outputs. Gates lie along the last axis.

        `multiply(k, operand)` gives the gates of matmul `k`. `point` has no sums yet.
        """
        stages, matmuls = enumerate(self.stages), iter(range(len(self.matmuls)))

        def starting_with(gates: jax.Array) -> Arrays:
            blank = [None] * (self.sum_count + self.total_count)
            sums = added(blank, range(self.input_gates), gates)
            return sums if biases is None else added(sums, range(self.sum_count), biases)

        sums = starting_with(from_input)

        def exchange(*operands: jax.Array) -> Arrays:
            nonlocal sums
            n, stage = next(stages)
            if stage.kind != Kind.MATMUL:
                sums = added(sums, stage.sums, jnp.concatenate(spread(stage, operands), axis=-1))
            elif n == 0 and not self.has_own_gradient[0]:  # XLA fuses this form better
                sums = starting_with(from_input + multiply(next(matmuls), *operands))
            else:
                sums = added(sums, stage.sums, multiply(next(matmuls), *operands))
            return sums

        state, outputs = self.step(point._replace(sums=sums), exchange)
        return sums, tuple(state), tuple(outputs)


def spread(stage: Stage, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Runs a stage that is no matmul, and gives its results to every unit."""
    if stage.kind == Kind.KEEP:
        return list(operands)
    reduce = jnp.sum if stage.kind == Kind.SUM else jnp.max
    return [
        jnp.broadcast_to(reduce(operand, -1, keepdims=True), operand.shape) for operand in operands
    ]


def added(sums: Sequence[Any], targets: Sequence[int], gates: jax.Array) -> tuple[Any, ...]:
    """Adds each gate to its sum, which may be None so far."""
    sums = list(sums)
    parts = jnp.split(gates, len(targets), axis=-1) if targets else ()
    for n, gate in zip(targets, parts, strict=True):
        sums[n] = gate if sums[n] is None else sums[n] + gate
    return tuple(sums)
