"""Random problems with the options and sizes that the tests' own random problems leave out."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn as jc
from jax_cudnn._rnn.cudnn.kernels import ALGORITHMS
from tests.checks import DTYPES, check_against_reference, normal
from tests.rnn.test_fused import TILINGS, random_fused_case

SEARCHES = (None, jc.Tuning(search="heuristic"), jc.Tuning(deterministic=True))


class Dice:
    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng([seed, 1])  # apart from the tests' draws for this seed

    def pick(self, *choices: Any) -> Any:
        return choices[self.rng.integers(len(choices))]

    def pick_many(self, count: int, *choices: Any) -> list[Any]:
        return [self.pick(*choices) for _ in range(count)]


def check_rnn(seed: int, implementation: str, kernels: str) -> None:
    """Default and mixed precision, wider layers, and every algorithm or tiling of `kernels`."""
    dice, case = Dice(seed), random_fused_case(seed)
    hidden = dice.pick(12, 32, 64, 100, 130, 256, 340, 512)
    if kernels == "fused":
        names = [name for name, largest in TILINGS.items() if largest >= hidden]
    else:
        names = list(ALGORITHMS if hidden <= 64 else ALGORITHMS[:1])
        case = case.but(resets=None)
    tuning = dice.pick(dice.pick(*SEARCHES), jc.Tuning(algorithm=dice.pick(None, *names)))
    sizes = {"hidden": hidden, "inputs": dice.pick(3, 16, 45), "layers": min(case.layers, 2)}
    case = dataclasses.replace(case, **sizes).but(precision=None, tuning=tuning)
    if case.mode == "lstm":  # out of reach, since rounding would move a c across a nearer bound
        case = case.but(**dice.pick({}, {"cell_clip": (-30, 30), "clip_nan": seed % 2 == 0}))
    narrow = dice.pick(None, None, "bfloat16", "float16") if case.dtype == "float32" else None

    def run(name: str, weights: Any, x: np.ndarray, state: Any) -> Any:
        return case.run(name, weights, x, state, dtype=None if x.dtype == np.float64 else narrow)

    check_against_reference(run, case.operands(), implementation, narrow or case.tolerance(kernels))


def check_conv(seed: int, implementation: str, is_depthwise: bool = False) -> None:
    """`conv` and `conv_transpose`, on whole numbers. A half in the bias keeps ReLU off its kink."""
    dice, dtype = Dice(seed), DTYPES[seed % 4]
    rank, groups = dice.pick(1, 2, 2, 3), dice.pick(1, 1, 1, 2, 8)
    inputs, outputs = dice.pick_many(2, 1, 3, 8, 24 if groups > 1 else 64)
    if is_depthwise:
        dtype, rank, groups = DTYPES[seed % 3], min(rank, 2), dice.pick(1, 5, 24, 136)
        inputs, outputs = 1, dice.pick(1, 1, 1, 2, 3, 4)
    sizes = dice.pick_many(rank, *[(11, 40, 129), (10, 13, 20), (9, 10)][rank - 1])
    window, batch = dice.pick_many(rank, 1, 2, 3, 4), dice.pick((), (1,), (3,), (2, 2))
    options = {
        "stride": dice.pick_many(rank, 1, 1, 2, 3),
        "dilation": dice.pick_many(rank, 1, 1, 1, 2),
        "padding": dice.pick("SAME", "VALID", 1, dice.pick_many(rank, 0, 2, (0, 1), (3, -1))),
        "groups": groups,
        "precision": dice.pick(None, "highest"),
        "tuning": dice.pick(*SEARCHES),
    }

    def whole_numbers(*shape: int) -> np.ndarray:
        return dice.rng.integers(-1, 2, shape).astype(jnp.dtype(dtype))

    arrays = {
        "x": whole_numbers(*batch, *sizes, inputs * groups),
        "w": whole_numbers(*window, inputs, outputs * groups),
    }
    if dice.pick(True, True, False):
        arrays["bias"] = whole_numbers(outputs * groups) + jnp.dtype(dtype).type(0.5)
    function: Any = dice.pick(jc.conv, jc.conv, jc.conv_transpose)
    if function is jc.conv_transpose:
        options["output_padding"] = dice.pick_many(rank, 0, 1)
        if dice.pick(True, False):
            options["transpose_kernel"] = True
            arrays["w"] = whole_numbers(*window, outputs, inputs * groups)
    else:
        if rank == 1:
            options["padding"] = dice.pick(options["padding"], "CAUSAL")
        if "bias" in arrays:
            options["activation"] = dice.pick(None, "relu")
        if dice.pick(True, False):
            y = jax.eval_shape(functools.partial(jc.conv, **options), **arrays)
            arrays["residual"] = whole_numbers(*y.shape)

    def run(name: str, arrays: dict[str, Any]) -> Any:
        return function(**arrays, **options, implementation=name)

    is_tf32 = dtype == "float32" and options["precision"] is None
    check_against_reference(run, (arrays,), implementation, "tf32" if is_tf32 else dtype)


def check_ctc(seed: int, implementation: str) -> None:
    """Any blank and dtype, gaps between frames, and labels that are many, none or impossible."""
    dice, dtype = Dice(seed), DTYPES[seed % 3]
    classes, width = dice.pick(3, 11, 200), dice.pick(1, 4, 8, 60, 270)
    batch, frames = dice.pick((), (1,), (5,), (2, 3)), 2 * width + dice.pick(1, 9)
    blank = int(dice.rng.integers(-classes, classes))
    labels = (blank + dice.rng.integers(1, classes, (*batch, width))) % classes
    label_paddings = np.arange(width) >= dice.rng.integers(0, width + 1, (*batch, 1))
    paddings = dice.rng.random((*batch, frames)) < dice.rng.choice([0, 0.2, 0.7], (*batch, 1))
    tuning = jc.Tuning(deterministic=width < 256 and dice.pick(False, True))
    options = {"blank_id": blank, "zero_infinity": dice.pick(False, True), "tuning": tuning}

    def run(name: str, logits: np.ndarray) -> Any:
        return jc.ctc_loss(logits, paddings, labels, label_paddings, implementation=name, **options)

    logits = normal(seed, (*batch, frames, classes), dtype, dice.pick(1, 4))
    in_float32 = 1e-4 if width <= 8 else 3e-3  # as in the tests
    check_against_reference(run, (logits,), implementation, in_float32 if seed % 3 == 0 else dtype)


def check_lrn(seed: int, implementation: str) -> None:
    """Other constants, more channels and more rows."""
    dice, dtype = Dice(seed), DTYPES[seed % 4]
    shape = (*dice.pick((7,), (300,), (4, 9, 9)), dice.pick(1, 2, 96, 513))
    options = {
        "size": int(dice.rng.integers(1, 17)),
        "alpha": dice.pick(1e-4, 0.1, 2.0),
        "beta": dice.pick(0.25, 0.75, 1.0),
        "k": dice.pick(0.5, 1.0, 2.0),
    }

    def run(name: str, x: np.ndarray) -> Any:
        return jc.local_response_norm(x, implementation=name, **options)

    check_against_reference(run, (normal(seed, shape, dtype, 2),), implementation, dtype)
