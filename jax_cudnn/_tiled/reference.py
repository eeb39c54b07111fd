"""The two passes of a tiled scan in `jax.lax`. They serve other platforms, and the tests."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jax_cudnn._jax import jaxprs
from jax_cudnn._recurrence.codegen.primitives import with_slope_of
from jax_cudnn._tiled import operations
from jax_cudnn._tiled.problem import Problem
from jax_cudnn._tiled.step import Flow
from jax_cudnn._transforms.derivatives import hold_others, only
from jax_cudnn._transforms.kernel import Arrays
from jax_cudnn._transforms.sharding import vary_alike


def forward(problem: Problem, operands: Arrays, keeps: bool) -> Arrays:
    """Returns the final states and the outputs, and with `keeps` each segment's first state."""
    step, tiling = problem.step, problem.tiling
    arrays = [jnp.moveaxis(array, problem.time_axis, 0) for array in vary_alike(list(operands))]
    constants, states, inputs = step.split(arrays)
    whole = states[0].shape[1:-1]

    def on_all_units(*arrays: jax.Array) -> list[jax.Array]:
        flat = (
            jnp.broadcast_to(a, (*whole, t.size))
            .reshape(math.prod(whole), *t.shape)
            .astype(t.dtype)
            for a, t in zip(arrays, step.program.in_avals, strict=True)
        )
        results = jax.vmap(functools.partial(_evaluate, step.program))(*flat)
        return [vary_alike((a.reshape(*whole, -1), arrays[0]))[0] for a in results]

    def one_step(carry: Any, inputs: Arrays) -> Any:
        n, states, kept = carry
        chunk, segment = n // tiling.chunk_steps, n // tiling.segment_steps
        old = [state[chunk] for state in states]
        results = on_all_units(*(constant[chunk] for constant in constants), *old, *inputs)
        states = [a.at[chunk].set(new) for a, new in zip(states, results, strict=False)]
        is_first = n % tiling.segment_steps == 0
        pairs = zip(kept, old, strict=False)
        kept = [a.at[segment].set(jnp.where(is_first, state, a[segment])) for a, state in pairs]
        outputs = zip(results[len(old) :], problem.output_dtypes, strict=True)
        return (n + 1, states, kept), [output.astype(dtype) for output, dtype in outputs]

    segments = -(-problem.steps // tiling.segment_steps)
    kept = [lax.broadcast(state[0], (segments,)) for state in states if keeps]
    first = jnp.int32(0), states, kept
    (_, states, kept), outputs = lax.scan(
        one_step, first, inputs, problem.steps, problem.is_reversed
    )
    return [jnp.moveaxis(array, 0, problem.time_axis) for array in (*states, *outputs, *kept)]


def initial_states(problem: Problem, kept: Arrays) -> Arrays:
    stride = problem.tiling.chunk_steps // problem.tiling.segment_steps
    return [lax.slice_in_dim(states, 0, None, stride, problem.time_axis) for states in kept]


def backward(problem: Problem, flow: Flow, operands: Arrays, types: Sequence[Any]) -> Arrays:
    """The gradients, in these types. The first block has all of a sum over the units."""
    step, count = problem.step, len(flow.operands)
    constants, kept, inputs = step.split(operands[:count])
    primals = [*constants, *initial_states(problem, kept), *inputs]
    has_gradient = *step.split(flow.operands)[1], *flow.outputs

    def results(*arrays: jax.Array) -> Arrays:
        return only(has_gradient, forward(problem, arrays, keeps=False))

    moving = [
        jnp.broadcast_to(a.astype(like.dtype), (*like.shape[:-2], *a.shape[-2:]))
        for a, like in zip(only(flow.operands, primals), types, strict=True)
    ]
    pullback = jax.vjp(hold_others(results, flow.operands, primals), *moving)[1]
    return [
        jnp.pad(a, [(0, to - size) for size, to in zip(a.shape, like.shape, strict=True)])
        for a, like in zip(pullback(list(operands[count:])), types, strict=True)
    ]


def _evaluate(program: Any, *operands: jax.Array) -> Arrays:
    """Calls each operation anew, since a step is traced outside any `shard_map` that runs it."""

    def apply(equation: JaxprEqn, operands: list[Any]) -> Arrays:
        name, called = jaxprs.name_of(equation), jaxprs.called_program(equation)
        if called and not jaxprs.has_own_rule(equation):
            return _evaluate(called, *operands)
        if called and called.jaxpr.debug_info.func_name == with_slope_of.fun.__name__:
            return [with_slope_of(*vary_alike(operands))]
        if name == "broadcast_in_dim":
            return [jnp.broadcast_to(operands[0], equation.params["shape"])]
        if name == "reduce_sum":
            return [jnp.sum(operands[0])]
        return [operations.apply(operations.function_of(equation), *operands)]

    return jaxprs.interpret(program, operands, apply, lambda value, _: jnp.asarray(value))
