"""Derivatives of saturating functions that keep their digits in the tails.

JAX takes them from the result, as in `1 - tanh(x) ** 2`. That cancels for a gate that is wide open,
all the more with a GPU's quick approximations.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jax_cudnn._jax import jaxprs
from jax_cudnn._recurrence.codegen import primitives

_LARGEST = np.finfo(np.float32).max

_logistic, _tanh = jax.custom_jvp(lambda x: lax.logistic(x)), jax.custom_jvp(lambda x: lax.tanh(x))
# On a GPU, this `exp` is the one that the logistic has already found.
_logistic.defjvps(lambda dx, y, x: dx * (lax.min(lax.exp(-x), _LARGEST) * y * y))
_tanh.defjvps(lambda dx, y, x: dx * (lax.exp(-2 * abs(x)) * lax.square(1 + abs(y))))
# JAX's own slopes of these two come to bit tricks in some releases.
_erf, _erfc = jax.custom_jvp(lambda x: lax.erf(x)), jax.custom_jvp(lambda x: lax.erfc(x))
_erf.defjvps(lambda dx, y, x: dx * (2 / math.sqrt(math.pi) * lax.exp(-x * x)))
_erfc.defjvps(lambda dx, y, x: dx * (-2 / math.sqrt(math.pi) * lax.exp(-x * x)))
_EXACT = {"logistic": _logistic, "tanh": _tanh, "erf": _erf, "erfc": _erfc}


def with_exact_slopes(program: Any) -> Any:
    """Puts these derivatives into a closed jaxpr of scalars. The user's own rules stay."""
    equations = list(map(_rewritten, program.jaxpr.eqns))
    return program.replace(jaxpr=program.jaxpr.replace(eqns=equations))


def _rewritten(equation: JaxprEqn) -> JaxprEqn:
    if function := _EXACT.get(equation.primitive.name):
        primitives.operation_of(equation)  # refuses parameters that would be lost
        (call,) = jax.make_jaxpr(function)(jax.ShapeDtypeStruct((), jnp.float32)).eqns
        return call.replace(invars=equation.invars, outvars=equation.outvars)
    return jaxprs.with_inner_program(equation, with_exact_slopes)
