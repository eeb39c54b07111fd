"""Puts cuDNN or our own kernels in the place of the convolutions that gain from them."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jax_cudnn._conv import choice
from jax_cudnn._conv.drop_in import problem_of, run_on
from jax_cudnn._conv.problem import Problem
from jax_cudnn._jax import editing, jaxprs
from jax_cudnn._notes import Note
from jax_cudnn._select.decision import Decision
from jax_cudnn._shapes import typed_like
from jax_cudnn._transforms import Use, run_best
from jax_cudnn._tuning import resolve_tuning

# An outer `vmap` may yet make a small convolution large.
_AT_ITS_LARGEST = Use(training=True, batches=2**30)


def is_convolution(equation: JaxprEqn) -> bool:
    return equation.primitive is jax.lax.conv_general_dilated_p


def decide(equation: JaxprEqn, use: Use) -> Decision:
    return _by_use(equation)(use)


def _by_use(equation: JaxprEqn) -> Callable[[Use], Decision]:
    _, w, result = _types(equation)
    return choice.decide_by_use(_problem(equation), None, w.shape, result.shape)


def replaced(equation: JaxprEqn) -> JaxprEqn:
    """Replaces a convolution, unless it is of a kind that XLA runs as fast."""
    decide, problem = _by_use(equation), _problem(equation)
    x, _, result = _types(equation)
    if decide(_AT_ITS_LARGEST).implementation == "xla" or x.size == 0:
        return equation

    def plain(w: jax.Array, x: jax.Array) -> list[jax.Array]:
        return jaxprs.evaluate(equation, x, w)

    def best(use: Use) -> Callable[..., Any]:
        name = decide(use).implementation
        if name == "xla":
            return plain
        return lambda w, x: [
            typed_like(result, run_on(choice.IMPLEMENTATIONS[name], problem, x, w))
        ]

    (chosen,) = editing.equations_like(
        equation, lambda x, w: run_best(best, plain, w, x), equation.invars, equation.outvars
    )
    return editing.noted(chosen, Note("conv", decide))


def _types(equation: JaxprEqn) -> tuple[Any, Any, Any]:
    x, w = jaxprs.operand_types(equation)
    return x, w, equation.outvars[0].aval


def _problem(equation: JaxprEqn) -> Problem:
    # The setting of the time is in the equation, so today's must not fill in for None.
    precision = equation.params["precision"] or jax.lax.Precision.DEFAULT
    return problem_of(equation.params, *_types(equation), precision, None, resolve_tuning(None))
