"""Checks every engine that is timed for a random convolution, and not just the winner."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

# The tests' settings, before JAX starts.
import tests.conftest  # noqa: F401

# isort: split
import jax_cudnn as jc
from stress.jobs import Outcome, run_jobs
from tests import stand_in
from tests.checks import TOLERANCES, normal, on_cpu_in_float64
from tests.conv.cases import random_problem
from tests.raw_calls import raw_calls, run_raw


def engine_errors(
    handler: str, results: list[Any], types: list[Any], attributes: dict[str, Any]
) -> Iterator[tuple[str, float | None]]:
    """Each engine's largest error, in tolerances, or None if the handler finds it wrong."""
    operands = [normal(n, each.shape, each.dtype) for n, each in enumerate(types)]
    with on_cpu_in_float64():
        wide = [jax.ShapeDtypeStruct(each.shape, np.float64) for each in results]
        reference = functools.partial(getattr(stand_in, f"_{handler}"), wide, **attributes)
        (expected,) = jax.device_get(jax.jit(reference)(*(a.astype(np.float64) for a in operands)))
    dtype = results[0].dtype.name
    is_tf32 = dtype == "float32" and not attributes["highest_precision"]
    tolerance = TOLERANCES["tf32" if is_tf32 else dtype] * max(np.abs(expected).max(), 1e-30)
    run_raw(handler, results, operands, attributes)
    plan = jc.plans()[-1]
    for engine in plan.candidates:
        name = f"{engine} on {plan.problem}"
        try:
            (actual,) = run_raw(handler, results, operands, attributes | {"algorithm": engine})
        except jax.errors.JaxRuntimeError as error:
            if "gives wrong numbers" not in str(error):
                raise
            yield name, None
        else:
            yield name, np.abs(np.float64(actual) - expected).max() / tolerance


def variations(seed: int) -> Iterator[tuple[Any, ...]]:
    """The raw calls of a random problem, at either precision, and also with an epilogue."""
    run, (x, w) = random_problem(seed)
    # A limit of its own makes each a new plan, and so the last to be reported.
    changes = {"highest_precision": seed // 4 % 2 == 0, "workspace_limit": np.int64(2**40 + seed)}
    for handler, results, types, attributes in raw_calls(lambda *a: run("cudnn", *a).sum(), x, w):
        yield handler, results, types, attributes | changes
        is_dense = attributes["channels_last"] and types[0].shape[-1] == types[1].shape[-1]
        if handler == "conv_forward" and is_dense and x.dtype != np.float64:
            bias = jax.ShapeDtypeStruct(results[0].shape[-1:], x.dtype)
            yield handler, results, [*types[:2], bias, types[3]], attributes | changes


def check(seed: int) -> Outcome:
    with jax.enable_x64():
        errors = [each for call in variations(seed) for each in engine_errors(*call)]
    refused = [f"problem {seed}: {name} is refused" for name, n in errors if n is None]
    wrong = [
        f"problem {seed}: {name} is off by {n:.3g} tolerances"
        for name, n in errors
        if n is not None and not n <= 1
    ]
    verdict = "failed" if wrong else "passed with an engine refused" if refused else "passed"
    return verdict, "\n".join(refused + wrong)


if __name__ == "__main__":
    run_jobs("engines", __doc__, check, count=300)
