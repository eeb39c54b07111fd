"""Random convolutions, CTC losses and LRNs, each with ordinary operands and with extreme ones."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn as jc
from jax_cudnn._select.thresholds import Conv, Depthwise
from stress.dice import Dice, huge_scale, scaled, with_extreme_cotangents
from stress.judge import ORDINARY, Problem, Trial
from tests.checks import DTYPES, TOLERANCES, normal
from tests.conv import cases

SEARCHES = (None, jc.Tuning(search="heuristic"), jc.Tuning(deterministic=True))


def general_conv(seed: int, implementation: str | None) -> Problem:
    """The tests' own cases of `jc.lax.conv_general_dilated`: any layout, on real numbers."""
    run, (x, w) = cases.random_problem(seed)
    trials = _conv_trials(Dice(seed), {"x": x, "w": w})
    description = f"tests.conv.cases.random_problem({seed}): {x.dtype} {x.shape} {w.shape}"
    return Problem(
        description, lambda name, a: run(name, a["x"], a["w"]), trials, x.dtype.name, is_heavy=True
    )


def conv(seed: int, implementation: str | None, is_depthwise: bool = False) -> Problem:
    """Each function, on whole numbers. A half in the bias keeps ReLU off its kink."""
    dice, dtype = Dice(seed), DTYPES[seed % 4]
    rank, groups = dice.pick(1, 2, 2, 3), dice.pick(1, 1, 1, 2, 8)
    inputs, outputs = dice.pick_many(2, 1, 3, 8, 24 if groups > 1 else 64)
    functions = [jc.conv, jc.conv, jc.conv_transpose, jc.lax.conv_general_dilated]
    if is_depthwise:
        dtype, rank, groups = DTYPES[seed % 3], min(rank, 2), dice.pick(1, 5, 24, 136)
        inputs, outputs = 1, dice.pick(1, 1, 1, 2, 3, 4)
    else:
        functions.append(jc.lax.conv_transpose)
    function: Any = dice.pick(*functions)
    is_lax = function.__module__ == jc.lax.__name__
    if implementation is None:  # few channels, as the batch will be large
        groups = dice.pick(8, 12, 24) if is_depthwise else min(groups, 2)
        inputs, outputs = (min(each, 8 if rank < 3 else 3) for each in (inputs, outputs))
    if function is jc.lax.conv_transpose:
        groups = 1
    sizes = dice.pick_many(rank, *[(11, 40, 129), (10, 13, 20), (9, 10)][rank - 1])
    window, batch = dice.pick_many(rank, 1, 2, 3, 4), dice.pick((), (1,), (3,), (2, 2))
    options = {
        "stride": dice.pick_many(rank, 1, 1, 2, 3),
        "dilation": dice.pick_many(rank, 1, 1, 1, 2),
        "padding": dice.pick("SAME", "VALID", 1, dice.pick_many(rank, 0, 2, (0, 1), (3, -1))),
        "groups": groups,
        "precision": dice.pick(None, "highest"),
        "tuning": dice.pick(*SEARCHES[: 2 if implementation is None else 3]),
    }
    shapes = {"w": (*window, inputs, outputs * groups)}
    if function in (jc.conv_transpose, jc.lax.conv_transpose) and dice.pick(True, False):
        options["transpose_kernel"] = True
        shapes["w"] = (*window, outputs, inputs * groups)
    if not is_lax and dice.pick(True, True, False):
        shapes["bias"] = (outputs * groups,)
    if function is jc.conv_transpose:
        options["output_padding"] = dice.pick_many(rank, 0, 1)
    if function is jc.conv and rank == 1:
        options["padding"] = dice.pick(options["padding"], "CAUSAL")
    if function is jc.conv and "bias" in shapes:
        options["activation"] = dice.pick(None, "relu")

    def run(name: str | None, arrays: dict[str, Any]) -> Any:
        if is_lax:
            return _in_lax(function, name, **arrays, **options)
        return function(**arrays, **options, implementation=name)

    def result_of(batch: tuple[int, ...]) -> Any:
        shapes["x"] = (*batch, *sizes, inputs * groups)
        types = {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in shapes.items()}
        return jax.eval_shape(functools.partial(run, "xla"), types)

    if implementation is None:  # just large enough for None to look past XLA
        example = result_of((1,)).shape
        least = Depthwise.FEWEST_VALUES // example[-1] if is_depthwise else Conv.LEAST_POSITIONS
        most = 2**21 // math.prod(shapes["x"])
        batch = (min(least // math.prod(example[:-1]) + 1, most),)
    y = result_of((math.prod(batch),) if is_lax else batch)
    if function is jc.conv and dice.pick(True, False):
        shapes["residual"] = y.shape
    arrays = {
        name: (dice.rng.integers(-1, 2, shape) + (name == "bias") / 2).astype(jnp.dtype(dtype))
        for name, shape in shapes.items()
    }
    arithmetic = "tf32" if dtype == "float32" and options["precision"] is None else dtype
    description = f"{'lax.' * is_lax}{function.__name__}, {dtype}, {shapes}, {options}"
    trials = _conv_trials(dice, arrays)
    return Problem(description, run, trials, arithmetic, reference_dtype=np.float32, is_heavy=True)


def _in_lax(
    function: Any,
    implementation: str | None,
    x: Any,
    w: Any,
    *,
    stride: list[int],
    dilation: list[int],
    padding: Any,
    groups: int,
    **options: Any,
) -> Any:
    """Calls a drop-in with `jc.conv`'s arguments."""
    spatial = "XYZ"[: len(stride)]
    if not isinstance(padding, str):
        by_axis = [padding] * len(stride) if isinstance(padding, int) else padding
        padding = [(each, each) if isinstance(each, int) else each for each in by_axis]
    options["dimension_numbers"] = f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"
    if function is jc.lax.conv_general_dilated:
        options["feature_group_count"] = groups
    options |= {"rhs_dilation": dilation, "implementation": implementation}
    return function(x, w, stride, padding, **options)


def _conv_trials(dice: Dice, arrays: dict[str, np.ndarray]) -> list[Trial]:
    dtype = arrays["x"].dtype.name
    huge = huge_scale(dtype)

    def trial(name: str, of_x: float, of_w: float) -> Trial:
        factors = {"x": of_x, "w": of_w, "bias": of_x * of_w, "residual": of_x * of_w}
        return Trial(name, ({key: scaled(each, factors[key]) for key, each in arrays.items()},))

    both = math.sqrt(huge) if dtype == "float16" else huge
    trials = [
        trial(ORDINARY, 1, 1),
        trial(*dice.pick(("huge x, tiny w", huge, 1 / huge), ("tiny x, huge w", 1 / huge, huge))),
        trial(*dice.pick(("all huge", both, both), ("all tiny", 1 / both, 1 / both))),
        dice.pick(*with_extreme_cotangents((arrays,), dtype)),
    ]
    if "bias" in arrays:
        trials.append(Trial("a huge bias", (arrays | {"bias": scaled(arrays["bias"], 2**11)},)))
    return trials


def ctc(seed: int, implementation: str | None) -> Problem:
    """Any blank and dtype, gaps between frames, and labels that are many, none or impossible."""
    dice, dtype = Dice(seed), DTYPES[seed % (3 if implementation == "cudnn" else 4)]
    classes, width = dice.pick(3, 11, 200), dice.pick(1, 4, 8, 8, 60, 60, 270)
    batch = dice.pick((), (1,), (5,), (2, 3)) if width < 256 else dice.pick((), (2,))
    frames = dice.pick(2 * width + 1, 2 * width + 9, width + 1) if width < 256 else width + 60
    blank = int(dice.rng.integers(-classes, classes))
    labels = (blank + dice.rng.integers(1, classes, (*batch, width))) % classes
    label_paddings = np.arange(width) >= dice.rng.integers(0, width + 1, (*batch, 1))
    paddings = dice.rng.random((*batch, frames)) < dice.rng.choice([0, 0.2, 0.7], (*batch, 1))
    options = {
        "blank_id": blank,
        "log_epsilon": dice.pick(None, -1e5, -(2.0**40)),
        "zero_infinity": dice.pick(False, False, True),
        "tuning": jc.Tuning(deterministic=width < 256 and dice.pick(False, False, True)),
    }

    def run(name: str | None, logits: np.ndarray) -> Any:
        loss = jc.ctc_loss(logits, paddings, labels, label_paddings, implementation=name, **options)
        # Apart, lest the cost of an impossible sequence hide the others' errors.
        is_impossible = loss == -(options["log_epsilon"] or -math.inf)
        return jnp.where(is_impossible, 0, loss), jnp.where(is_impossible, loss, 0)

    logits = normal(seed, (*batch, frames, classes), dtype, dice.pick(1, 4))
    biased = logits.copy()
    biased[..., dice.pick(blank, labels.flat[0])] = dice.pick(-200, -30)
    extremes = {
        "confident": scaled(logits, 16),
        "nearly uniform": scaled(logits, 1 / huge_scale(dtype)),
        "offset": logits + logits.dtype.type(dice.pick(-1000, 1000)),
        "an unlikely class": biased,
    }
    trials = [Trial(ORDINARY, (logits,))]
    for name in dice.rng.permutation(list(extremes))[: 3 if width < 256 else 1]:
        trials.append(Trial(str(name), (extremes[name],)))
    trials.append(dice.pick(*with_extreme_cotangents((logits,), dtype)))
    # It works in at least float32, and only rounds its gradient to 16 bits.
    arithmetic = "float64" if dtype == "float64" else "float32"
    in_float32 = 1e-4 if width <= 8 else 3e-3  # as in the tests
    tolerance = in_float32 if dtype == "float32" else TOLERANCES[dtype]
    description = f"{dtype} {logits.shape}, {width} labels, {options}"
    return Problem(description, run, trials, arithmetic, tolerance, is_heavy=width > 256)


def lrn(seed: int, implementation: str | None) -> Problem:
    """Any constants, channels and rows."""
    dice, dtype = Dice(seed), DTYPES[seed % 4]
    rows = dice.pick((7,), (300,), (4, 9, 9), (3, 2))
    shape = (*rows, dice.pick(1, 2, int(dice.rng.integers(3, 70)), 96, 513))
    options = {
        "size": int(dice.rng.integers(1, 17)),
        "alpha": dice.pick(1e-4, 0.1, 2.0),
        "beta": dice.pick(0.25, 0.75, 1.0),
        "k": dice.pick(0.5, 1.0, 2.0),
    }

    def run(name: str | None, x: np.ndarray) -> Any:
        return jc.local_response_norm(x, implementation=name, **options)

    x = normal(seed, shape, dtype, 2)
    # Past this, cuDNN's running sum in float64 swamps the smallest squares.
    huge = 2.0**4 if dtype in ("float16", "float64") else 2.0**10
    trials = [
        Trial(ORDINARY, (x,)),
        Trial("huge", (scaled(x, huge),)),
        Trial("tiny", (scaled(x, 1 / huge_scale(dtype)),)),
        *with_extreme_cotangents((x,), dtype),
    ]
    return Problem(f"{dtype} {shape}, {options}", run, trials, dtype)
