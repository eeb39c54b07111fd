"""Seeded linear recurrences on the tiled kernels, against float64 and beside plain JAX."""

import contextlib
import functools
import traceback
from collections.abc import Iterator
from typing import Any
from unittest import mock

# The tests' settings, before JAX starts.
import tests.conftest  # noqa: F401

# isort: split
import jax
import jax.numpy as jnp
from jax import lax

import jax_cudnn as jc
from jax_cudnn._tiled import tiling
from stress.dice import Dice
from stress.jobs import Outcome, run_jobs
from stress.judge import ORDINARY, Problem, Trial, judge
from stress.linear_programs import FAMILIES, Arrays
from tests.tiled.support import launches

MOST_STATES = 1 << 21  # of all steps together
# These give a small program the lanes, segments and chunks of a large one, which is slow to judge.
AS_IF_LARGE = {
    "_FULL_THREADS": 0,
    "_FREE_BYTES": 0,
    "_FEWEST_STEPS_TO_CUT": 2,
    "_SHORTEST_CHUNK": 2,
}
_ONE_COMPILING_THREAD = "--xla_cpu_parallel_codegen_split_count=1"


def kind_of(number: int) -> str:
    return FAMILIES[number % len(FAMILIES)].__name__


def problem_of(number: int, most_states: int = MOST_STATES) -> Problem:
    dice = Dice(number)
    program = FAMILIES[number % len(FAMILIES)](dice, most_states)
    draft = program.draft
    if draft.choices.get("spelling", "associative") == "associative":
        # A shorter one can't always be proved, and `accelerate` would decline it by its length.
        draft.sizes["t"] = max(draft.sizes["t"], 4)
    dtypes = ("float32",) if draft.complex else ("float32", "float32", "bfloat16", "float16")
    dtype = draft.choose("dtype", *dtypes)
    widens = dtype != "float32" and draft.choose("float32 inside", False, True, True)
    vmap = draft.choose("vmap", None, None, "inside", "outside")
    places, operands = {}, {}
    for name, axes in draft.axes.items():
        is_mapped = vmap and (name == "value" or dice.pick(False, True))
        places[name] = place = dice.pick(0, 0, min(len(axes), 1)) if is_mapped else None
        shape = draft.shape(axes)
        shape = shape if place is None else (*shape[:place], 2, *shape[place:])
        operands[name] = draft.draw(name, shape).astype(jnp.dtype(dtype))

    def model(x: Arrays) -> Any:
        if not widens:
            return program.run(x)
        wide = jnp.promote_types(x["value"].dtype, "float32")
        results = program.run({n: a if n == "done" else a.astype(wide) for n, a in x.items()})
        return jax.tree.map(lambda result: result.astype(x["value"].dtype), results)

    def run(implementation: str | None, x: Arrays) -> Any:
        f = jax.vmap(model, (places,)) if vmap == "inside" else model
        f = f if implementation == "xla" else jc.accelerate(f)
        f = jax.vmap(f, (places,)) if vmap == "outside" else f
        # The judge takes real arrays, so flags and complex values are made outside the program.
        x = x | {n: lax.complex(x[n][..., 0], x[n][..., 1]) for n in x if n in draft.complex}
        x = x | {n: x[n] > 0.5 for n in x if n == "done"}
        return jax.tree.map(lambda y: (y.real, y.imag) if jnp.iscomplexobj(y) else y, f(x))

    sizes = {axis: n for axis, n in draft.sizes.items() if axis in "".join(draft.axes.values())}
    choices = "; ".join(f"{name}: {each}" for name, each in (draft.choices | sizes).items())
    description = f"program {number} ({kind_of(number)}; {choices})"
    return Problem(description, run, [Trial(ORDINARY, (operands,))], dtype)


@contextlib.contextmanager
def on_tiled_kernels(as_if_large: bool) -> Iterator[None]:
    """The numbers must hold also where the kernels would gain too little to be chosen."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch("jax_cudnn._select.scans._gains", lambda *_: True))
        stack.enter_context(mock.patch("jax_cudnn._select.scans.Fused.FEWEST_CHEAP_STEPS", 2))
        stack.enter_context(jax.default_matmul_precision("highest"))
        for name, value in AS_IF_LARGE.items() if as_if_large else ():
            stack.enter_context(mock.patch.object(tiling, name, value))
        yield


def check(number: int, most_states: int = MOST_STATES) -> Outcome:
    """It fails too if it doesn't take the tiled kernels, or gives them a matrix state's steps."""
    problem = problem_of(number, most_states)
    ours, plain = (functools.partial(problem.run, name) for name in (None, "xla"))
    operands = problem.trials[0].operands
    try:
        with on_tiled_kernels(as_if_large=Dice(number, stream=2).pick(False, True)):
            rows = [e.params["kernel"].problem.step.row_size for e in launches(ours, *operands)]
            if not rows:
                report = f"not tiled: {jc.explain(plain, *operands)}"
            elif kind_of(number) == "matrix_state" and max(rows) == 1:
                report = "its state is run unit by unit, so every step's state is stored"
            else:
                return judge(problem, None)
    except Exception:
        report = traceback.format_exc()
    return "failed", f"{problem.description}: {report}"


if __name__ == "__main__":
    # With the CPU's older emitters, a scan's time is quadratic in its length.
    with mock.patch("stress.jobs.QUICK_CPU_COMPILATION", _ONE_COMPILING_THREAD):
        run_jobs("linear", __doc__, check, count=200, kind_of=kind_of, most_excused=10)
