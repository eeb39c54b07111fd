"""What may leave a loop. Only operations known to be pure and total run on all steps at once."""

import math
import operator
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn
from jax.lax import Precision

from jax_cudnn._errors import UnsupportedError
from jax_cudnn._jax import jaxprs
from jax_cudnn._jax.derivative_rules import has_linear_rules, trace_rule
from jax_cudnn._jax.sources import source_of
from jax_cudnn._precision import is_narrow, resolve_precision
from jax_cudnn._scan.ir.body import Node, NotACell

_BRANCHES = {"cond", "while"}  # Under `vmap`, these run what the program may be guarding against.
_KNOWN = """
    abs acos acosh acospi add add_any and approx_top_k argmax argmin asin asinh asinpi atan atan2
    atan2pi atanh atanpi bessel_i0e bessel_i1e bitcast_convert_type broadcast_in_dim broadcast_to
    cbrt ceil cholesky clamp closed_call clz complex composite concatenate conj conv_general_dilated
    convert_element_type copy cos cosh cospi cumlogsumexp cummax cummin cumprod cumsum
    custom_jvp_call custom_linear_solve custom_vjp_call device_put digamma dim_as_value div
    dot_general dynamic_slice dynamic_update_slice eig eigh empty eq eq_to erf erf_inv erfc
    eval_jaxpr exp exp2 exp2m1 expm1 fft floor fma fmuladd gather ge geqp3 geqrf gt
    householder_product igamma igamma_grad_a igammac imag integer_pow iota iota_2x32_shape is_finite
    jit le le_to lgamma log log1p log2 log2p1 logistic lt lt_to lu lu_pivots_to_permutation max
    mesh_cast min mul mulhi name ne neg nextafter not one_minus_square optimization_barrier or pad
    platform_index polygamma polynomial population_count pow pvary qr random_bits random_clone
    random_fold_in random_gamma random_seed random_split random_unwrap random_wrap real reduce
    reduce_and reduce_max reduce_min reduce_or reduce_precision reduce_prod reduce_sum reduce_window
    reduce_window_max reduce_window_min reduce_window_sum reduce_xor regularized_incomplete_beta rem
    remat2 reshape reshard rev round rsqrt scan scatter scatter-add scatter-max scatter-min
    scatter-mul scatter-sub select_and_gather_add select_and_scatter_add select_n
    sharding_constraint shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi
    slice sort split sqrt square squeeze stack stage stop_gradient sub svd tan tanh tanpi
    threefry2x32 tile top_k transpose triangular_solve tridiagonal_solve unstack xor zeros_like zeta
    jax_cudnn jax_cudnn_choice jax_cudnn_loop jax_cudnn_shortcut
"""
_NAMES = frozenset(_KNOWN.split())
_ALLOW_TF32 = Precision.DEFAULT, Precision.HIGH


def check_runs_once(node: Node) -> None:
    """Refuses work on constants whose derivative must see each step's gradient apart."""
    has_gradient = any(jaxprs.is_float(value.aval) for value in node.outvars)
    if not has_linear_rules(node.equation):
        what = "a constant's custom_vjp is not linear"
    elif has_gradient and not _names_in(node.equation) <= _NAMES | _BRANCHES:
        what = "work on a constant may have a derivative of its own"
    else:
        return
    raise NotACell(f"{what}, so it must run at each step ({node.name} at {source_of(node.calls)})")


def runs_step_by_step(node: Node, copies: int) -> bool:
    """Whether `vmap` over time could change what it means, or the digits of its matmuls."""
    equation = node.equation
    has_fixed_branch = node.name == "cond" and not node.invars[0].per_step
    inner = list(_held_equations(equation))
    names = set(map(jaxprs.name_of, inner if has_fixed_branch else [equation, *inner]))
    return not names <= _NAMES or any(needs_all_digits(held, None, copies) for held in inner)


def is_total(equation: JaxprEqn) -> bool:
    """Whether it may run on values that the program would have kept from it."""
    return jaxprs.name_of(equation) in _NAMES | {"cond"}


def may_be_mapped(node: Node) -> bool:
    """Whether `vmap` leaves its meaning alone, whichever operands are mapped."""
    return _names_in(node.equation) <= _NAMES


def with_all_digits(equation: JaxprEqn, side: int | None, copies: int) -> JaxprEqn:
    """Sets its narrow matmuls to `"highest"`, which XLA gives one step's but not all steps'."""
    if needs_all_digits(equation, side, copies):
        return equation.replace(params=equation.params | {"precision": (Precision.HIGHEST,) * 2})

    def rewritten(jaxpr: Any) -> Any:
        equations = [with_all_digits(inner, None, copies) for inner in jaxpr.eqns]
        is_same = all(map(operator.is_, equations, jaxpr.eqns))
        return jaxpr if is_same else jaxpr.replace(eqns=equations)

    return jaxprs.with_programs(equation, rewritten)


def needs_all_digits(equation: JaxprEqn, side: int | None, copies: int) -> bool:
    """Whether it is a matmul that allows TF32, but is too narrow for XLA to use that.

    An outer `vmap` makes `copies` of the operand on `side`, if that is known.
    """
    if equation.primitive.name != "dot_general":
        return False
    types, parameters = jaxprs.operand_types(equation), equation.params
    dtype = np.result_type(*(aval.dtype for aval in types if aval.dtype.kind in "fc"), np.bool_)
    precision = resolve_precision(parameters["precision"] or Precision.DEFAULT, dtype)
    if dtype not in (np.float32, np.complex64) or precision not in _ALLOW_TF32:
        return False
    contracted, heads = parameters["dimension_numbers"]
    free = [
        math.prod(size for n, size in enumerate(aval.shape) if n not in (*own, *shared))
        for aval, own, shared in zip(types, contracted, heads, strict=True)
    ]
    if side is not None:
        free[side] *= copies
    return is_narrow(*free, math.prod(types[0].shape[n] for n in contracted[0]))


def _names_in(equation: JaxprEqn) -> set[str]:
    return set(map(jaxprs.name_of, (equation, *_held_equations(equation))))


def _held_equations(equation: JaxprEqn) -> Iterator[JaxprEqn]:
    """Yields the equations of the programs that it holds, and of their custom derivatives."""
    inner = list(jaxprs.inner_equations(equation))
    yield from inner
    for call in filter(jaxprs.has_own_rule, (equation, *inner)):
        yield from _rule_equations(call)


def _rule_equations(call: JaxprEqn) -> Iterator[JaxprEqn]:
    types = list(enumerate(jaxprs.operand_types(call)))[jaxprs.closed_over_count(call) :]
    try:
        rule = trace_rule(call, [n for n, aval in types if jaxprs.is_float(aval)])
    except UnsupportedError as error:
        raise NotACell(f"the body has {error} ({source_of([call])})") from None
    if rule.effects or any(isinstance(const, jax.core.Tracer) for const in rule.consts):
        raise NotACell(f"a derivative has an effect, or closes over an array ({source_of([call])})")
    for equation in rule.eqns:
        yield equation
        yield from jaxprs.inner_equations(equation)
