"""An operator as pointwise formulas, and what can be told of it."""

import concurrent.futures
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jax_cudnn._tiled import operations
from jax_cudnn._transforms.kernel import Arrays

_TRIES = 256  # of each kind of value


@dataclasses.dataclass(frozen=True, eq=False)
class Apply:
    function: Callable[..., Any]
    operands: tuple[Any, ...]

    @property
    def name(self) -> str:
        return getattr(self.function, "name", "")


@dataclasses.dataclass(frozen=True)
class Read:
    component: int
    is_later: bool


@dataclasses.dataclass(frozen=True)
class Number:
    bits: bytes
    dtype: np.dtype


Formula = Apply | Read | Number


@dataclasses.dataclass(frozen=True, eq=False)
class Operator:
    """Components past the formulas are constants, which each total hands on."""

    formulas: Sequence[Formula]
    dtypes: Sequence[np.dtype]

    def __call__(self, earlier: Arrays, later: Arrays) -> Arrays:
        @functools.cache
        def value(formula: Formula) -> Any:
            if isinstance(formula, Read):
                return (later if formula.is_later else earlier)[formula.component]
            if isinstance(formula, Number):
                return np.frombuffer(formula.bits, formula.dtype)[0]
            return operations.apply(formula.function, *map(value, formula.operands))

        return [*map(value, self.formulas), *later[len(self.formulas) :]]

    def accumulates(self, results: Iterable[int]) -> bool:
        """Whether these need a total that is rounded at each step, and that no step scales down."""
        reads, needed = functools.cache(lambda formula: _reads(formula, reads)), set(results)
        for _ in self.formulas:
            needed |= {
                r.component for n in needed for r in reads(self.formulas[n]) if not r.is_later
            }

        @functools.cache
        def adds_to(own: Read, formula: Formula, has_rounded: bool) -> bool:
            if not isinstance(formula, Apply):
                return has_rounded and formula == own
            is_of_step = (all(r.is_later for r in reads(x)) for x in formula.operands)
            is_product = formula.name == "mul" and (any(is_of_step) or not has_rounded)
            has_rounded |= formula.name not in ("select_n", "max", "min", "convert_element_type")
            return not is_product and any(adds_to(own, x, has_rounded) for x in formula.operands)

        floats = (n for n in needed if self.dtypes[n].kind in "fc")
        return any(adds_to(Read(n, False), self.formulas[n], False) for n in floats)

    def seems_associative(self) -> bool:
        """Tries it on random values. If it isn't, only JAX's own order gives JAX's result."""
        # Another thread is outside the caller's traces, meshes and guards.
        with concurrent.futures.ThreadPoolExecutor() as pool:
            return pool.submit(self._passes_trials).result()

    def _passes_trials(self) -> bool:
        def both_orders(a: Arrays, b: Arrays, c: Arrays) -> Any:
            return self(self(a, b), c), self(a, self(b, c))

        with jax.enable_x64(False), jax.transfer_guard("allow"):
            lowered = jax.jit(both_orders).lower(*self._draw(None))
            if (key := lowered.as_text()) not in _verdicts:
                # A float may be a flag, for which the operator need hold only at 0 and 1.
                flags = None, *(n for n in range(len(self.formulas)) if len(self.formulas) > 1)
                run = lowered.compile()
                _verdicts[key] = any(all(map(_agree, *run(*self._draw(n)))) for n in flags)
        return _verdicts[key]

    def _draw(self, flag: int | None) -> list[list[np.ndarray]]:
        """Three steps. Their first halves are mild and signed, and the others positive and wide."""
        random, size = np.random.default_rng(0), (3, _TRIES)

        def draw(n: int, dtype: np.dtype) -> np.ndarray:
            if n == flag or dtype.kind in "bi":
                return random.integers(0, 3 if dtype.kind == "i" else 2, (3, 2 * _TRIES))
            values = np.hstack([random.normal(size=size), np.exp(random.uniform(-8, 8, size))])
            return (
                values * np.exp(6j * random.random(values.shape)) if dtype.kind == "c" else values
            )

        drawn = [draw(n, dtype).astype(dtype) for n, dtype in enumerate(self.dtypes)]
        count = len(self.formulas)
        return [[a[step * (n < count)] for n, a in enumerate(drawn)] for step in range(3)]


_verdicts: dict[str, bool] = {}


def _reads(formula: Formula, of_operand: Callable[[Formula], set[Read]]) -> set[Read]:
    if isinstance(formula, Apply):
        return set().union(*map(of_operand, formula.operands))
    return {formula} if isinstance(formula, Read) else set()


def _agree(*results: jax.Array) -> bool:
    """Cancellation may spoil a few values, and those outside a function's domain are ignored."""
    first, second = (np.asarray(result, np.complex128) for result in results)
    is_finite = np.isfinite(first) & np.isfinite(second)
    is_off = ~np.isclose(first[is_finite], second[is_finite], rtol=1e-3, atol=1e-30)
    return bool(is_finite.sum() >= _TRIES / 4 and is_off.mean() <= 0.02)
