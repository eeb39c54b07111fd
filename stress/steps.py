"""Seeded small states, deep cells and rescheduled loops, against float64 and beside plain JAX."""

import contextlib
import functools
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

# The tests' settings, before JAX starts.
import tests.conftest  # noqa: F401

# isort: split
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_cudnn as jc
from jax_cudnn._generic.deep import DeepForm
from jax_cudnn._generic.launch import Step
from jax_cudnn._generic.small import SmallForm
from stress.dice import Dice
from stress.jobs import Outcome, run_jobs
from stress.judge import ORDINARY, Problem, Trial, judge
from stress.step_programs import FAMILIES, Arrays, Draft


def kind_of(number: int) -> str:
    return FAMILIES[number % len(FAMILIES)].__name__


def draft_of(number: int) -> Draft:
    return FAMILIES[number % len(FAMILIES)](Dice(number))


def problem_of(number: int) -> Problem:
    d = draft_of(number)
    axis = 0 if d.batching == "by hand" else d.axis
    places, operands = {}, {}
    for name, operand in d.operands.items():
        shape, place = list(operand.shape), d.axis_of(name, axis)
        if place is not None and d.batching != "none":
            shape.insert(place, d.batch)
        if operand.role == "input":
            shape, place = [d.steps, *shape], None if place is None else place + 1
        values = operand.scale * d.dice.rng.uniform(-1, 1, shape)
        places[name], operands[name] = place, np.asarray(values).astype(jnp.dtype(d.dtype))

    def run(implementation: str | None, x: Arrays) -> Any:
        is_ours = implementation != "xla"
        named = functools.partial(jc.lax.scan, implementation="rescheduled")
        f: Any = functools.partial(_loop, d, named if is_ours and d.is_named else lax.scan)
        mapped = functools.partial(jax.vmap, in_axes=(places, 0))
        f = mapped(f) if d.batching == "vmap inside" else f
        f = jc.accelerate(f) if is_ours and not d.is_named else f
        f = mapped(f) if d.batching == "vmap outside" else f
        seeds = jnp.arange(d.batch, dtype="int32")
        return f(x, seeds if d.batching != "none" else seeds[0])

    choices = "; ".join(f"{name}: {each}" for name, each in d.choices.items())
    description = f"program {number} ({kind_of(number)}: {', '.join(d.names)}; {choices})"
    return Problem(description, run, [Trial(ORDINARY, (operands,))], d.dtype)


def _loop(d: Draft, scan: Callable[..., Any], x: Arrays, seeds: Any) -> Any:
    """The judge takes and gives only floats, so integers and keys begin and end here."""
    dtype, roles = x["h"].dtype, {name: each.role for name, each in d.operands.items()}
    inner = dtype if d.is_coarse else jnp.promote_types(dtype, "float32")
    x = {n: lax.stop_gradient(a) if roles[n] == d.fixed else a for n, a in x.items()}
    parameters, first, inputs = (
        {n: a if role == "input" else a.astype(inner) for n, a in x.items() if roles[n] == role}
        for role in ("parameter", "state", "input")
    )
    if "count" in d.whole_states:
        first["count"] = seeds
    if "key" in d.whole_states:
        first["key"] = (jax.vmap(jax.random.key) if seeds.ndim else jax.random.key)(seeds)
    if d.skips:
        # A step that is skipped must pass on none of these.
        gaps = jnp.where(x["skip"] > 0.4, np.nan, 0).astype(dtype)
        is_batch_last = d.batching == "vmap of the step" and d.axis != 0
        gaps = jnp.expand_dims(gaps, 1 if is_batch_last else -1)
        inputs["x"] += jnp.expand_dims(gaps, range(gaps.ndim, x["x"].ndim))

    def step(carry: Any, now: Arrays) -> Any:
        (states, total), one = carry, d.step
        given = parameters | states | {name: a.astype(inner) for name, a in now.items()}
        if d.batching == "vmap of the step":
            one = jax.vmap(one, (d.axes(given, d.axis),), (d.axes(states, d.axis), d.axis))
        states, y = one(given)
        return (states, total + (y**2).mean() if d.has_total else total), y.astype(dtype)

    carry = first, jnp.zeros((), inner) if d.has_total else None
    body = jax.checkpoint(step) if d.checkpoints else step
    (last, total), outputs = scan(body, carry, inputs, reverse=d.reverse)
    if "count" in last:
        last["count"] %= 128
    if "key" in last:
        last["key"] = jax.random.key_data(last["key"]) % 128
    final = jax.tree.map(lambda a: a.astype(dtype), (last, total))
    return {"both": (final, outputs), "last": final, "outputs": outputs}[d.used]


@contextlib.contextmanager
def on_generic_kernels(form: str | None = None, sequences: int | None = None) -> Iterator[None]:
    """Takes this form wherever it can run the step, with about so many sequences in a block."""

    def cycles(self: Any, tiling: Any, _: int) -> float:
        # Of the tilings that are as near, any may win.
        any_order = Dice(tiling.threads, sequences or 0).rng.random() / 2
        return 100.0 * (self.name != form) + abs(tiling.sequences - (sequences or 1)) + any_order

    with contextlib.ExitStack() as stack:
        # The numbers must hold also where the kernels would gain too little to be chosen.
        stack.enter_context(mock.patch("jax_cudnn._select.scans._gains", lambda *_: True))
        stack.enter_context(mock.patch("jax_cudnn._select.scans.Fused.FEWEST_CHEAP_STEPS", 2))
        stack.enter_context(jax.default_matmul_precision("highest"))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("error", RuntimeWarning)
        for each in (SmallForm, DeepForm) if form else ():
            stack.enter_context(mock.patch.object(each, "cycles", cycles))
        yield


@contextlib.contextmanager
def _fallbacks() -> Iterator[list[str]]:
    """Collects why passes of a fused loop run on XLA, which `jc.explain` doesn't show."""
    reasons, run_on_xla = list[str](), Step.run_on_xla

    def noted(step: Step, *arguments: Any) -> Any:
        reasons.append(f"its {step.role} pass runs on XLA: {step._sequences}")
        return run_on_xla(step, *arguments)

    with mock.patch.object(Step, "run_on_xla", noted):
        yield reasons


def check(number: int) -> Outcome:
    """It fails too if the loop is declined, or if one of its passes falls back to XLA."""
    problem, dice = problem_of(number), Dice(number, stream=2)
    form, sequences = dice.pick(None, "small", "deep"), dice.pick(1, 2, 4, 8, 16, 32)
    may_be_rescheduled = kind_of(number) == "rescheduled"
    wanted = ("fused", "rescheduled") if may_be_rescheduled else ("fused",)
    about = f"{problem.description}, form {form}, {sequences} in a block"
    try:
        with on_generic_kernels(form, sequences), _fallbacks() as reasons:
            verdict, report = judge(problem, None)
            with jax.enable_x64(problem.arithmetic == "float64"):
                plain = functools.partial(problem.run, "xla")
                entries = jc.explain(plain, *problem.trials[0].operands)
            entry = next(each for each in entries if each.operation == "scan")
    except Exception:
        return "failed", f"{about}: {traceback.format_exc()}"
    if verdict == "failed":
        return verdict, report.replace(problem.description, about)
    if entry.implementation not in wanted and not draft_of(number).is_named:
        return "failed", f"{about}: it runs as {entry.implementation!r}: {entry.reason}"
    if reasons and not may_be_rescheduled:
        return "failed", f"{about}: {reasons[0]}"
    return verdict, report


if __name__ == "__main__":
    run_jobs("steps", __doc__, check, count=128, kind_of=kind_of, most_excused=10)
