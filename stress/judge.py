"""Decides whether a problem's results are right, within what its dtype allows."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from stress.jobs import EXCUSED, Outcome
from tests.checks import GATE_ALLOWANCE, TOLERANCES, on_cpu_in_float64

ROUNDING = {"float64": -53, "float32": -24, "tf32": -11, "float16": -11, "bfloat16": -8}  # as 2ⁿ
# No dtype excuses an error past this share of an array's largest value.
MOST_EXCUSED = 0.25
ORDINARY = "ordinary"  # the trial whose misses only plain JAX can excuse
BY_GATE = ("['w_ih']", "['w_hh']", "['b_ih']", "['b_hh']")


class Trial(NamedTuple):
    name: str
    operands: tuple[Any, ...]
    cotangent_scale: float = 1.0
    must_beat_plain_jax: bool = False  # where we promise digits that it loses


@dataclasses.dataclass(frozen=True)
class Problem:
    """One program, compiled once and run on the operands of each trial."""

    description: str
    run: Callable[..., Any]  # of the implementation and the operands
    trials: list[Trial]
    arithmetic: str  # a key of `ROUNDING`
    tolerance: float | None = None  # by default that of the arithmetic
    gates: int = 1
    reference_dtype: type = np.float64  # float32 is as exact on whole numbers, and far quicker
    is_heavy: bool = False  # then optimising its reference takes less time than it saves
    # For an array that is a sum of rounded terms, by its name: a function of the operands and the
    # cotangents, in float64, that gives the sum of the terms' magnitudes for each element.
    terms: Mapping[str, Callable[..., np.ndarray]] = dataclasses.field(default_factory=dict)


class Gap(NamedTuple):
    """Between an array, or one gate of it, and the reference."""

    error: float
    largest: float
    allowed: float
    got: float
    wanted: float


def poison_memory() -> None:
    """Leaves NaNs, in every floating dtype, in the part of XLA's pool that comes next."""
    jax.block_until_ready(_filled(np.uint8(0xFF)))


@jax.jit
def _filled(byte: jax.Array) -> list[jax.Array]:
    return [jnp.full(2**power, byte) for power in range(8, 26) for _ in range(2)]


def judge(problem: Problem, implementation: str | None) -> Outcome:
    """A miss is excused, array by array, only if rounding alone can cause one nearly as large."""
    own_dtypes = functools.partial(jax.enable_x64, problem.arithmetic == "float64")
    ours, on_xla = (functools.partial(problem.run, name) for name in (implementation, "xla"))
    options = {"xla_backend_optimization_level": 1} if problem.is_heavy else None
    tested = jax.jit(_step(ours, infers=True))
    plain = jax.jit(_step(on_xla, infers=False), compiler_options=options)

    def reference(arrays: Any) -> dict[str, Any]:
        with on_cpu_in_float64():
            widened = jax.tree.map(lambda each: each.astype(problem.reference_dtype), arrays)
            return _with_inference(plain(*widened))

    def gaps_of_rounding(arrays: Any, expected: Any) -> Iterator[dict[str, Gap]]:
        for seed in range(4):
            yield _gaps(problem, reference(_jittered(arrays, problem.arithmetic, seed)), expected)

    with own_dtypes():
        result_types = jax.eval_shape(ours, *problem.trials[0].operands)
    verdict, lines = "passed", []
    for trial in problem.trials:
        arrays = trial.operands, _cotangents(result_types, trial.cotangent_scale)
        poison_memory()
        with own_dtypes():
            actual = jax.device_get(tested(*arrays))
        expected = reference(arrays)
        gaps = _gaps(problem, actual, expected)
        if not (misses := {name: gap for name, gap in gaps.items() if gap.error > gap.allowed}):
            continue
        of_rounding = list(gaps_of_rounding(arrays, expected))
        with own_dtypes(), jax.default_device(jax.devices("cpu")[0]):
            of_plain = _gaps(problem, _with_inference(plain(*arrays)), expected)
        for name, gap in misses.items():
            moved, missed = max(each[name].error for each in of_rounding), of_plain[name].error
            # "xla" can't vouch for itself, and nor can a result that is wholly lost.
            vouches = implementation != "xla" and missed <= MOST_EXCUSED * gap.largest
            vouches &= not trial.must_beat_plain_jax
            excuses = 4 * moved * (trial.name != ORDINARY), 2 * missed * vouches
            in_terms = _error_in_terms(problem, name, arrays, actual, expected, gap.allowed)
            excused = min(math.inf if in_terms <= 1 else max(excuses), MOST_EXCUSED * gap.largest)
            if verdict != "failed":
                verdict = EXCUSED if gap.error <= excused else "failed"
            lines.append(
                f"  {trial.name}, {name}: {gap.got:.6g} for {gap.wanted:.6g}, of at most "
                f"{gap.largest:.2g}; off by {gap.error:.2g}, allowed {gap.allowed:.2g}, "
                f"rounded operands {moved:.2g}, plain JAX {missed:.2g}"
                + f", {in_terms:.2g} roundings of its terms"
                * (name in problem.terms)
            )
    if verdict == "failed":
        return verdict, "\n".join([problem.description, *lines])
    return verdict, lines[0].strip() if lines else ""


def _error_in_terms(
    problem: Problem, name: str, arrays: Any, actual: Any, expected: Any, allowed: float
) -> float:
    """The worst of the elements that miss, in units of one rounding of each of its own terms."""
    if name not in problem.terms:
        return math.inf
    got, wanted = (
        next(np.float64(leaf) for path, leaf in leaves if jax.tree_util.keystr(path) == name)
        for leaves in map(jax.tree.leaves_with_path, (actual, expected))
    )
    with on_cpu_in_float64():
        magnitudes = np.asarray(problem.terms[name](*jax.tree.map(np.float64, arrays)))
    with np.errstate(all="ignore"):
        errors = np.abs(got - wanted)
        roundings = errors / (2.0 ** ROUNDING[problem.arithmetic] * magnitudes)
    return float(roundings[~(errors <= allowed)].max(initial=0))


def _step(function: Callable[..., Any], infers: bool) -> Callable[..., dict[str, Any]]:
    """Training and inference share a program, which saves a compilation."""

    def step(operands: Any, cotangents: Any) -> dict[str, Any]:
        results, pullback = jax.vjp(function, *operands)
        training = {"results": results, "gradients": pullback(cotangents)}
        return training | {"inference": function(*operands)} if infers else training

    return step


def _with_inference(training: dict[str, Any]) -> dict[str, Any]:
    return jax.device_get(training | {"inference": training["results"]})


def _cotangents(types: Any, scale: float) -> Any:
    """Values that every dtype holds exactly."""
    rng = np.random.default_rng(0)
    return jax.tree.map(
        lambda like: np.asarray(scale / 16 * rng.integers(-16, 17, like.shape)).astype(like.dtype),
        types,
    )


def _jittered(arrays: Any, arithmetic: str, seed: int) -> Any:
    """With each value moved as far as one rounding could move it."""
    rng, most = np.random.default_rng(seed), 2.0 ** ROUNDING[arithmetic]
    return jax.tree.map(
        lambda each: np.asarray(np.float64(each) * (1 + rng.uniform(-most, most, each.shape))),
        arrays,
    )


def _gaps(problem: Problem, actual: Any, expected: Any) -> dict[str, Gap]:
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    tolerance, gaps = problem.tolerance or TOLERANCES[problem.arithmetic], {}
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    for (path, got), wanted in pairs:
        name = jax.tree_util.keystr(path)
        assert got.shape == wanted.shape, name
        if got.size == 0:
            continue
        # float16 has subnormal numbers. In the others a GPU may flush them to 0.
        is_half = "float16" in (got.dtype.name, problem.arithmetic)
        underflow = 2.0**-22 if is_half else float(jnp.finfo(got.dtype).smallest_normal)
        count = problem.gates if name.endswith(BY_GATE) else 1
        parts = zip(got.reshape(count, -1), wanted.reshape(count, -1), strict=True)
        gates = [_gap(*each, GATE_ALLOWANCE * tolerance, underflow) for each in parts]
        largest = max(each.largest for each in gates)
        gaps[name] = max(gates)._replace(largest=largest, allowed=tolerance * largest + underflow)
        if count > 1:
            gaps |= {f"{name}, gate {n}": each for n, each in enumerate(gates)}
    return gaps


def _gap(got: np.ndarray, wanted: np.ndarray, tolerance: float, underflow: float) -> Gap:
    with np.errstate(invalid="ignore"):
        errors = np.abs(got.astype(np.float64) - wanted)
    largest = np.abs(wanted).max()
    if not np.isfinite(errors.max()):  # only equal infinities agree
        errors = np.where(got == wanted, 0, np.where(np.isnan(errors), np.inf, errors))
        largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    at = errors.argmax()
    return Gap(
        *map(float, (errors[at], largest, tolerance * largest + underflow, got[at], wanted[at]))
    )
