"""The two passes of a tiled scan, and the derivative that joins them."""

import abc
import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jax_cudnn._shapes import is_symbolic
from jax_cudnn._tiled import reference, source, tiling
from jax_cudnn._tiled.launch import Grid, Source, launch
from jax_cudnn._tiled.problem import Problem
from jax_cudnn._tiled.source import Stream
from jax_cudnn._tiled.step import Flags, Flow
from jax_cudnn._transforms import apply, derivatives
from jax_cudnn._transforms.derivatives import only, spread
from jax_cudnn._transforms.kernel import Arrays, BatchAxes, Kernel, KernelWithRule


def run(problem: Problem, *operands: jax.Array) -> Arrays:
    """From the constants, the initial states and the inputs, to the final states and outputs."""
    is_read = (True,) * len(problem.output_dtypes)
    return apply(Forward(problem, _shared_inputs(problem, operands), is_read), *operands)


def _shared_inputs(problem: Problem, operands: Arrays) -> Flags:
    _, (state, *_), inputs = problem.step.split(operands[: len(problem.step.program.in_avals)])
    return tuple(x.shape[problem.batch_axis] != state.shape[problem.batch_axis] for x in inputs)


@dataclasses.dataclass(frozen=True)
class Pass(Kernel):
    """Its operands start with the constants, the states and the inputs."""

    problem: Problem
    is_shared: Flags  # for each input, whether it is the same for the whole batch

    name: ClassVar[str]

    @abc.abstractmethod
    def source(self, types: Sequence[Any]) -> Source: ...

    def prepare(self, *types: Any) -> None:
        self.source(types).compile_ahead()

    def for_vmap(self, operands: Arrays, dims: BatchAxes) -> tuple[Kernel, Arrays]:
        """Shares the inputs that neither the batch nor the `vmap` reaches, and no others."""
        step, axis, arrays, flags = self.problem.step, self.problem.batch_axis, list(operands), []

        def place(n: int) -> int:
            dim = dims[n]
            return axis + (dim is not None and dim <= axis)

        batch = arrays[step.constant_count].shape[place(step.constant_count)]
        for n in step.split(range(len(step.program.in_avals)))[2]:
            shape = list(arrays[n].shape)
            flags.append(dims[n] is None and shape[axis] == 1)
            if not flags[-1]:
                shape[place(n)] = batch
                arrays[n] = jnp.broadcast_to(arrays[n], shape)
        return dataclasses.replace(self, is_shared=tuple(flags)), arrays

    def microseconds(self, types: Sequence[Any], copies: int) -> float:
        groups = math.prod(n for n in self._shape(types, 1, 1, 1) if not is_symbolic(n)) * copies
        return tiling.microseconds(self.problem, groups, self.name == "backward")

    def _axes(self, others: int = 0) -> BatchAxes:
        step, axis = self.problem.step, self.problem.batch_axis
        inputs = (None if flag else axis for flag in self.is_shared)
        return *[axis] * (step.constant_count + step.state_count), *inputs, *[axis] * others

    def _shape(self, types: Sequence[Any], entries: int, units: int, width: int) -> tuple[int, ...]:
        shape = list(types[self.problem.step.constant_count].shape[:-2])
        shape[self.problem.time_axis] = entries
        return *shape, units, width

    def _streams(self, types: Sequence[Any]) -> tuple[Stream, ...]:
        inputs = self.problem.step.split(types)[2][: len(self.is_shared)]
        return tuple(Stream(x.dtype, x.shape[-2] == self.problem.units) for x in inputs)

    def _call(self, results: Sequence[Any], operands: Arrays, steps: Sequence[int]) -> Arrays:
        problem, sizes = self.problem, self.problem.tiling
        grid = Grid(
            problem.steps,
            sizes.chunk_steps,
            problem.time_axis,
            problem.unit_blocks,
            sizes.threads + sizes.copiers,
        )
        description = f"tiled scan {self.name}, {problem.units} units x {problem.step.row_size}"
        arrays = operands, results, steps
        return launch(
            self.source(operands), grid, *arrays, description=description, tiling=str(sizes)
        )


@dataclasses.dataclass(frozen=True)
class Forward(Pass, KernelWithRule):
    """Gives the final states and the outputs, and with `keeps` each segment's first state."""

    is_read: Flags  # for each output; the others are not computed
    keeps: bool = False
    are_kept_read: bool = True

    name = "forward"

    @property
    def operand_axes(self) -> BatchAxes:
        return self._axes()

    @property
    def result_axes(self) -> BatchAxes:
        count = self.problem.step.state_count * (1 + self.keeps) + len(self.is_read)
        return (self.problem.batch_axis,) * count

    @property
    def is_made(self) -> Flags:
        count = self.problem.step.state_count
        return *[True] * count, *self.is_read, *[self.are_kept_read] * count * self.keeps

    def with_results(self, is_used: Sequence[bool]) -> Self:
        _, outputs, kept = self._split_results(is_used)
        return dataclasses.replace(self, is_read=tuple(outputs), are_kept_read=any(kept))

    def source(self, types: Sequence[Any]) -> Source:
        step, dtypes = self.problem.step, tuple(only(self.is_read, self.problem.output_dtypes))
        problem = dataclasses.replace(
            self.problem, step=step.with_outputs(self.is_read), output_dtypes=dtypes
        )
        keeps = self.keeps and self.are_kept_read
        return source.forward(problem, types[0].ndim - 3, self._streams(types), keeps)

    def launch(self, *operands: jax.Array) -> Arrays:
        problem, step, sizes = self.problem, self.problem.step, self.problem.tiling
        states = step.split(step.program.in_avals)[1]
        listed = [
            *((t, t.dtype, sizes.chunk_steps) for t in states),
            *zip(step.output_types, problem.output_dtypes, itertools.repeat(1)),
            *((t, t.dtype, sizes.segment_steps) for t in states if self.keeps),
        ]
        types = [
            jax.ShapeDtypeStruct(
                self._shape(operands, -(-problem.steps // steps), problem.units, t.size), dtype
            )
            for t, dtype, steps in listed
        ]
        is_made = self.is_made
        steps = [sizes.chunk_steps] * (step.constant_count + len(states))
        steps += [1] * len(self.is_shared) + [steps for *_, steps in only(is_made, listed)]
        made = iter(self._call(only(is_made, types), operands, steps))
        pairs = zip(is_made, types, strict=True)
        return [next(made) if flag else jnp.zeros(t.shape, t.dtype) for flag, t in pairs]

    def reference(self, *operands: jax.Array) -> Arrays:
        return reference.forward(self.problem, operands, self.keeps)

    def jvp(self, primals: Arrays, tangents: Sequence[Any], placeholder: Any) -> Any:
        if self.keeps:
            return derivatives.push_forward(self.reference, primals, tangents)
        step, moves = self.problem.step, tuple(map(derivatives.moves, tangents))
        keeping = dataclasses.replace(self, keeps=True, are_kept_read=True)
        final, outputs, kept = self._split_results(apply(keeping, *primals))
        moving, results = step.with_tangents(moves), [*final, *outputs]
        has_tangent = *step.split(moving.operands)[1], *moving.outputs
        types = [jax.typeof(result).to_tangent_aval() for result in results]
        constants, _, inputs = step.split(primals)
        residuals, tree = jax.tree.flatten([*constants, *kept, *inputs])
        derivative = _Derivative(tree, tuple(only(has_tangent, types)), self, moves, has_tangent)
        found = derivative.bind(residuals, only(moves, tangents), placeholder)
        return results, spread(has_tangent, found, list(map(ad.Zero, types)))

    def _split_results(self, results: Sequence[Any]) -> tuple[Sequence[Any], ...]:
        states = self.problem.step.state_count
        end = states + len(self.is_read)
        return results[:states], results[states:end], results[end:]


@dataclasses.dataclass(frozen=True)
class Backward(Pass):
    """Its states are the kept ones, and the results' gradients follow its inputs.

    An input's gradient has all the groups. If it lacks the units, it has a share from each block.
    """

    flow: Flow
    is_whole: Flags  # for each input, whether nothing is added to its gradient afterwards

    name = "backward"

    @property
    def operand_axes(self) -> BatchAxes:
        states = self.problem.step.split(self.flow.operands)[1]
        return self._axes(sum(states) + sum(self.flow.outputs))

    @property
    def result_axes(self) -> BatchAxes:
        return (self.problem.batch_axis,) * sum(self.flow.operands)

    def source(self, types: Sequence[Any]) -> Source:
        dinputs = only(tuple(self.problem.step.split(self.flow.operands)[2]), self._dinputs(types))
        inputs = self._streams(types)
        return source.backward(self.problem, types[0].ndim - 3, inputs, self.flow, tuple(dinputs))

    def launch(self, *operands: jax.Array) -> Arrays:
        step, sizes = self.problem.step, self.problem.tiling
        constants, states, inputs = map(sum, step.split(self.flow.operands))
        steps = [sizes.chunk_steps] * step.constant_count + [sizes.segment_steps] * step.state_count
        steps += [1] * len(self.is_shared) + [sizes.chunk_steps] * states
        steps += [1] * sum(self.flow.outputs) + [sizes.chunk_steps] * (constants + states)
        return self._call(self._gradient_types(operands), operands, steps + [1] * inputs)

    def reference(self, *operands: jax.Array) -> Arrays:
        return reference.backward(self.problem, self.flow, operands, self._gradient_types(operands))

    def _dinputs(self, types: Sequence[Any]) -> list[Stream]:
        step = self.problem.step
        rows = zip(self._streams(types), step.split(step.program.in_avals)[2], strict=True)
        return [
            stream if is_whole else stream._replace(dtype=aval.dtype)
            for (stream, aval), is_whole in zip(rows, self.is_whole, strict=True)
        ]

    def _gradient_types(self, operands: Arrays) -> list[jax.ShapeDtypeStruct]:
        problem, step = self.problem, self.problem.step
        constants, states, inputs = step.split(step.program.in_avals)
        listed = [(problem.chunks, problem.units, t.size, t.dtype) for t in (*constants, *states)]
        for aval, (dtype, has_units) in zip(inputs, self._dinputs(operands), strict=True):
            units = problem.units if has_units else problem.unit_blocks
            listed.append((problem.steps, units, aval.size, dtype))
        return [
            jax.ShapeDtypeStruct(self._shape(operands, *sizes), dtype)
            for *sizes, dtype in only(self.flow.operands, listed)
        ]


@dataclasses.dataclass(frozen=True, eq=False)
class _Derivative(derivatives.Derivative):
    """Its residuals are the constants, the kept states and the inputs."""

    forward: Forward
    moves: Flags
    has_tangent: Flags

    def push_forward(self, residuals: Any, tangents: Arrays) -> Arrays:
        problem = self.forward.problem
        constants, kept, inputs = problem.step.split(residuals)
        primals = [*constants, *reference.initial_states(problem, kept), *inputs]
        function = derivatives.hold_others(self.forward.reference, self.moves, primals)
        found = jax.jvp(function, only(self.moves, primals), list(tangents))[1]
        return only(self.has_tangent, found)

    def pull_back(
        self, residuals: Any, cotangents: Sequence[Any], types: Sequence[Any]
    ) -> list[Any]:
        problem, step = self.forward.problem, self.forward.problem.step
        given = spread(self.has_tangent, cotangents)
        is_used = tuple(not isinstance(c, ad.Zero | None) for c in given)
        flow = step.with_gradients(step.with_tangents(self.moves), is_used)
        if not any(flow.operands):
            return [None] * len(types)
        is_carried = *step.split(flow.operands)[1], *flow.outputs
        given = list(map(ad.instantiate_zeros, only(is_carried, given)))
        _, (state, *_), inputs = step.split(residuals)
        whole = list(state.shape[:-1])
        whole[problem.time_axis] = problem.steps
        is_whole = tuple(list(x.shape[:-1]) == whole for x in inputs)
        kernel = Backward(problem, _shared_inputs(problem, residuals), flow, is_whole)
        gradients = only(self.moves, spread(flow.operands, apply(kernel, *residuals, *given)))
        return list(map(_summed_to, gradients, types))


def _summed_to(gradient: jax.Array | None, like: Any) -> jax.Array | None:
    if gradient is None:
        return None
    axes = tuple(n for n, size in enumerate(like.shape) if size != gradient.shape[n])
    return (gradient.sum(axes, keepdims=True) if axes else gradient).astype(like.dtype)
