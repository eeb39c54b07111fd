"""Tries whether an operator is associative. If it isn't, only JAX's order gives JAX's result."""

import concurrent.futures
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jax_cudnn._jax import jaxprs
from jax_cudnn._scan.associative.formulas import Operator
from jax_cudnn._scan.ir.axes import MOVEMENTS

_TRIES, _MOST_SCALES = 128, 16
_KEEP_FLAGS = MOVEMENTS | {"convert_element_type", "rev", "pad", "mul", "select_n", "max", "min"}
_verdicts: dict[Any, "Verdict"] = {}


class Verdict(NamedTuple):
    values: bool  # whether both orders of three steps give the same
    slopes: bool


def is_flag(atom: Any, makers: dict[int, JaxprEqn]) -> bool:
    """Whether an array can hold only 0 and 1, as a cast of booleans does."""
    if isinstance(atom, Literal):
        return bool(np.isin(atom.val, (0, 1)).all())
    if atom.aval.dtype == np.bool_ or not (equation := makers.get(id(atom))):
        return atom.aval.dtype == np.bool_
    name, first = jaxprs.name_of(equation), next(iter(equation.invars), None)
    is_negation = name == "sub" and isinstance(first, Literal) and np.all(first.val == 1)
    return (name in _KEEP_FLAGS or bool(is_negation)) and all(
        is_flag(v, makers) for v in equation.invars
    )


def verdict(operator: Operator, flags: Collection[int]) -> Verdict:
    """The components in `flags` are only ever 0 or 1."""
    # Another thread is outside the caller's traces, meshes and guards.
    with concurrent.futures.ThreadPoolExecutor() as pool:
        return pool.submit(_verdict, operator, flags).result()


def _verdict(operator: Operator, flags: Collection[int]) -> Verdict:
    wide = functools.partial(operator, is_wide=True)

    def both_orders(a: Any, b: Any, c: Any) -> Any:
        return wide(wide(a, b), c), wide(a, wide(b, c))

    with jax.enable_x64(), jax.transfer_guard("allow"):
        steps, tangents = _draw(operator, flags)
        lowered = jax.jit(functools.partial(jax.jvp, both_orders)).lower(steps, tangents)
        if (key := (lowered.as_text(), frozenset(flags))) not in _verdicts:
            found = jax.device_get(lowered.compile()(steps, tangents))
            _verdicts[key] = Verdict(*(all(map(_agree, *orders)) for orders in found))
    return _verdicts[key]


def _draw(operator: Operator, flags: Collection[int]) -> tuple[Any, Any]:
    """Three steps, and their tangents. A constant is the same in all three."""
    random, values, tangents = np.random.default_rng(0), [], []
    for n, dtype in enumerate(operator.dtypes):
        drawn: Any = np.hstack(list(_families(random, operator.scales[:_MOST_SCALES])))
        if dtype.kind == "c":
            drawn = drawn * np.exp(6j * random.random(drawn.shape))
        if n in flags or dtype.kind == "b":
            drawn = random.integers(0, 2, drawn.shape)
        drawn = drawn.clip(-1e9, 1e9).round() if dtype.kind == "i" else drawn
        moves: Any = random.normal(size=drawn.shape) * (n not in flags)
        if n >= len(operator.formulas):
            drawn, moves = drawn[[0, 0, 0]], moves[[0, 0, 0]]
        values.append(drawn.astype(Operator.widened(dtype)))
        is_float = dtype.kind in "fc"
        tangents.append(
            moves.astype(values[-1].dtype) if is_float else np.zeros(moves.shape, jax.float0)
        )
    return tuple(zip(*values, strict=True)), tuple(zip(*tangents, strict=True))


def _families(random: np.random.Generator, scales: Sequence[float]) -> Iterator[np.ndarray]:
    """Values that are positive, of any size, equal, and near each number in the formulas."""
    size = 3, _TRIES
    yield np.exp(random.uniform(-3, 3, size))
    yield np.exp(random.uniform(-10, 10, size)) * random.choice([-1, 1], size)
    yield random.integers(-1, 3, size)
    for scale in (1, *scales):
        yield scale * random.normal(size=size)


def _agree(first: np.ndarray, second: np.ndarray) -> bool:
    """Values outside a function's domain are ignored."""
    if first.dtype == jax.float0:
        return True
    is_finite = np.isfinite(first) & np.isfinite(second)
    is_close = np.allclose(first[is_finite], second[is_finite], rtol=1e-5, atol=1e-9)
    return bool(is_finite.sum() >= _TRIES / 2 and is_close)
