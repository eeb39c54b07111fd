"""Runs a convolution that is stated as `jax.lax` states it."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun
from jax.typing import ArrayLike

from jax_cudnn._arguments import FLOAT_DTYPES, as_array
from jax_cudnn._conv import choice, xla
from jax_cudnn._conv.arguments import check_geometry, read_tuning
from jax_cudnn._conv.problem import Problem, axes_of, is_depthwise, lax_arguments
from jax_cudnn._notes import Note
from jax_cudnn._precision import resolve_precision
from jax_cudnn._shapes import typed_like
from jax_cudnn._transforms import Use, is_on_mesh, per_shard, run_best
from jax_cudnn._tuning import Tuning, auto_select


def drop_in(
    namesake: Callable[..., jax.Array],
    lhs: ArrayLike,
    rhs: ArrayLike,
    implementation: str | None,
    tuning: Tuning | None,
    **options: Any,
) -> jax.Array:
    x, w = as_array("lhs", lhs), as_array("rhs", rhs)
    in_lax = functools.partial(namesake, **options)
    arguments, program = lax_arguments(in_lax, x, w)
    (result,) = program.out_avals
    tuning = read_tuning(tuning, implementation)
    problem = problem_of(arguments, x, w, result, options["precision"], implementation, tuning)
    check_geometry(problem.axes, result.shape)
    # `jax.lax` ignores a dot algorithm that it can't honour, so here that is no refusal of "xla".
    ignores_precision = implementation in (None, "xla") and any(xla.refusals(problem))
    is_lax = ignores_precision or choice.first_choice(problem, implementation) is xla

    def as_convolved(w: jax.Array) -> jax.Array:
        outputs, inputs, *window = problem.dimension_numbers.rhs_spec
        return (
            jnp.flip(w, window).swapaxes(outputs, inputs) if options.get("transpose_kernel") else w
        )

    shapes = jax.eval_shape(as_convolved, w).shape, result.shape
    choice_for = choice.by_use(problem, implementation, *shapes, is_on_mesh(x, w))

    def plain(w: jax.Array, x: jax.Array) -> list[jax.Array]:
        return jaxpr_as_fun(program)(x, w)  # as the options and settings were at the call

    def run(use: Use, w: jax.Array, x: jax.Array) -> list[jax.Array]:
        chosen, own = choice_for(use)
        if chosen is xla:
            return plain(w, x)
        return [typed_like(result, run_on(chosen, own, x, as_convolved(w)))]

    with jax.named_scope(Note("conv", choice.decide_by_use(problem, implementation, *shapes))):
        if is_lax or 0 in (x.size, result.size, w.size):
            return in_lax(x, w)
        if not problem.auto_select:
            return run(Use(), w, x)[0]
        return run_best(lambda use: functools.partial(run, use), plain, w, x)[0]


def problem_of(
    arguments: dict[str, Any],
    x: Any,
    w: Any,
    result: Any,
    precision: Any,
    implementation: str | None,
    tuning: Tuning,
) -> Problem:
    """Makes a problem of the primitive's arguments, and the types of its operands and result."""
    # Widened operands give the same products, so a wider result is simply a wider convolution.
    dtype = np.dtype(result.dtype if x.dtype in FLOAT_DTYPES else x.dtype)
    numbers, groups = arguments["dimension_numbers"], arguments["feature_group_count"]
    return Problem(
        axes=axes_of(arguments, x, w),
        dimension_numbers=numbers,
        groups=groups,
        is_depthwise=is_depthwise(x.shape[numbers.lhs_spec[1]], groups, w.shape),
        batch_groups=arguments["batch_group_count"],
        dtype=dtype,
        precision=resolve_precision(precision, dtype),
        tuning=tuning,
        implementation_is_named=implementation is not None,
        auto_select=auto_select(implementation, tuning),
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def run_on(implementation: ModuleType, problem: Problem, x: jax.Array, w: jax.Array) -> jax.Array:
    x_spec, _, y_spec = problem.dimension_numbers
    return per_shard(
        lambda x, w: (implementation.run(problem, x, w),), (x, w), (x_spec[0], None), (y_spec[0],)
    )[0]
