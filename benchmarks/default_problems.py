"""Seeded problems over all operations, from tiny to large, and some that once were slow."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn as jc

# What `vmap` maps over. It is inside `grad` for the first two, and around it for the others.
MAPPINGS = ("inputs", "weights", "examples", "ensemble")
FORMATS = ("float32", "float32", "highest", "bfloat16", "bfloat16", "float16", "float64")


class Problem(NamedTuple):
    name: str
    operation: str
    run: Callable[[str | None, Any, jax.Array], jax.Array]  # (implementation, weights, x)
    weights: Any  # their types
    x: jax.ShapeDtypeStruct
    scale: float = 1.0  # of the weights
    mapping: str | None = None
    copies: int = 1

    def mapped(self, mapping: str | None, copies: int) -> "Problem":
        if mapping is None:
            return self
        return self._replace(
            name=f"{self.name}, {copies} {mapping}", mapping=mapping, copies=copies
        )


def _dtype_and_precision(number_format: str) -> tuple[str, str | None]:
    return ("float32", "highest") if number_format == "highest" else (number_format, None)


def rnn(
    mode: str,
    number_format: str,
    steps: int,
    batch: int,
    inputs: int,
    hidden: int,
    extra: str = "",
    **sizes: Any,
) -> Problem:
    cell = mode if mode in ("lstm", "gru") else "rnn"
    dtype, precision = _dtype_and_precision(number_format)
    options: dict[str, Any] = {"activation": mode} if cell == "rnn" else {}

    def run(implementation: str | None, weights: Any, x: jax.Array) -> jax.Array:
        # Drawn from x, so that XLA can't fold them.
        extras = {"lengths": steps - (x[..., 0] > 1).sum(axis=-1), "resets": x[..., 0] > 2}
        given = options | ({extra: extras[extra]} if extra else {})
        function = getattr(jc, cell)
        return function(weights, x, precision=precision, implementation=implementation, **given)[0]

    types = jax.eval_shape(
        lambda: jc.init_weights(jax.random.key(0), cell, inputs, hidden, **sizes)
    )
    weights = jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, dtype), types)
    details = "".join(f" {name}={value}" for name, value in sizes.items())
    name = f"{mode} {number_format} T{steps} B{batch} I{inputs} H{hidden}{details} {extra}".strip()
    x = jax.ShapeDtypeStruct((batch, steps, inputs), dtype)
    return Problem(name, "rnn", run, weights, x, (3 * hidden) ** -0.5)


def conv(
    number_format: str,
    x_shape: tuple[int, ...],
    outputs: int,
    window: int,
    transposed: bool = False,
    epilogue: bool = False,
    **options: int,
) -> Problem:
    dtype, precision = _dtype_and_precision(number_format)
    function: Any = jc.conv_transpose if transposed else jc.conv
    if epilogue and not transposed:
        function = functools.partial(function, activation="relu")

    def run(implementation: str | None, weights: Any, x: jax.Array) -> jax.Array:
        return function(x, *weights, precision=precision, implementation=implementation, **options)

    w_shape = (*[window] * (len(x_shape) - 2), x_shape[-1] // options.get("groups", 1), outputs)
    weights = [
        jax.ShapeDtypeStruct(shape, dtype) for shape in (w_shape, (outputs,))[: 1 + epilogue]
    ]
    details = "".join(f" {name}={value}" for name, value in options.items() if value != 1)
    name = (
        f"conv{'_transpose' * transposed} {number_format} {'x'.join(map(str, x_shape))} to "
        f"{outputs} window={window}{details}{' epilogue' * epilogue}"
    )
    return Problem(name, "conv", run, weights, jax.ShapeDtypeStruct(x_shape, dtype), 0.05)


def ctc(dtype: str, batch: int, frames: int, classes: int, labels: int) -> Problem:
    def run(implementation: str | None, _: Any, x: jax.Array) -> jax.Array:
        rows = (abs(x[:, :labels, 0]) * 997).astype(jnp.int32) % (classes - 1) + 1
        return jc.ctc_loss(x, x[..., 0] > 4, rows, rows < 0, implementation=implementation)

    name = f"ctc {dtype} B{batch} T{frames} classes={classes} labels={labels}"
    return Problem(name, "ctc", run, (), jax.ShapeDtypeStruct((batch, frames, classes), dtype))


def lrn(dtype: str, rows: int, channels: int, size: int) -> Problem:
    def run(implementation: str | None, _: Any, x: jax.Array) -> jax.Array:
        return jc.local_response_norm(x, size, implementation=implementation)

    name = f"lrn {dtype} {rows}x{channels} size={size}"
    return Problem(name, "lrn", run, (), jax.ShapeDtypeStruct((rows, channels), dtype))


def once_slow() -> list[Problem]:
    return [
        rnn("lstm", "highest", 64, 1, 64, 128).mapped("examples", 256),
        rnn("lstm", "float32", 35, 1, 650, 650).mapped("examples", 32),
        conv("float32", (1, 32, 32, 32), 32, 3).mapped("examples", 128),
        rnn("relu", "float32", 64, 16, 32, 64).mapped("weights", 256),
        rnn("lstm", "highest", 64, 8, 32, 64).mapped("weights", 128),
        rnn("lstm", "float32", 50, 16, 128, 640).mapped("weights", 8),
        conv("float32", (8, 16, 16, 16), 16, 3).mapped("weights", 256),
        rnn("relu", "highest", 20_000, 8, 32, 64),
        ctc("float32", 65_535, 4, 5, 2),
        ctc("float32", 8, 3000, 32, 600),
        rnn("gru", "float32", 8, 500_000, 4, 4),
        rnn("lstm", "float32", 100, 32, 256, 512, proj_size=256),
        conv("bfloat16", (64, 14, 14, 1024), 256, 1),
        conv("bfloat16", (64, 28, 28, 256), 256, 3, stride=2),
    ]


class _Dice:
    """Each `draw_` method gives a problem, or None if `"xla"` would take too long over it."""

    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)

    def pick(self, *choices: Any) -> Any:
        return choices[self.rng.integers(len(choices))]

    def size(self, low: int, high: int) -> int:
        """Log-uniform, and most often round, as real sizes are."""
        size = math.exp(self.rng.uniform(math.log(low), math.log(high)))
        return round(size) if self.rng.random() < 0.25 else 2 ** round(math.log2(size))

    def draw_rnn(self, mapping: str | None, copies: int) -> Problem | None:
        mode = self.pick("lstm", "lstm", "gru", "gru", "tanh", "relu")
        steps, batch, hidden = self.size(1, 1024), self.size(1, 65536), self.size(4, 2048)
        batch = self.pick(1, 1, batch) if mapping in ("inputs", "examples") else batch
        inputs = self.pick(hidden, self.size(4, 1024))
        sizes = self.pick({}, {}, {}, {}, {"num_layers": 2}, {"bidirectional": True})
        scans = 1 + len(sizes)
        if mode == "lstm":
            sizes |= self.pick({}, {}, {}, {"proj_size": hidden // 2})
        weights = 4 * scans * hidden * (hidden + inputs)
        sets = 1 if mapping == "inputs" else copies
        positions = steps * batch * copies
        if (
            positions * scans * (hidden + inputs) > 2**26
            or positions * weights > 2**38
            or sets * weights > min(2**27, 2**33 // steps)
        ):
            return None
        extra = self.pick("", "", "", "", "lengths", "resets")
        return rnn(mode, self.pick(*FORMATS), steps, batch, inputs, hidden, extra, **sizes)

    def draw_conv(self, mapping: str | None, copies: int) -> Problem | None:
        rank = self.pick(1, 1, 2, 2, 2, 3)
        batch = self.pick(1, 1, 4) if mapping in ("inputs", "examples") else self.size(1, 256)
        spatial = [self.size(8, (16384, 256, 64)[rank - 1])] * rank
        inputs, outputs = self.pick(3, *[self.size(8, 512)] * 5), self.size(8, 512)
        window, options = self.pick(1, 3, 3, 3, 4, (7, 5, 3)[rank - 1]), {}
        kind = self.pick(
            "dense", "dense", "strided", "dilated", "transposed", "transposed", "grouped"
        )
        if kind == "grouped":
            outputs = inputs
            options["groups"] = self.pick(inputs, math.gcd(inputs, 8))
        elif kind == "dilated":
            options["dilation"] = self.pick(2, 4)
        elif kind != "dense":
            options["stride"] = 2
        positions = copies * batch * math.prod(spatial) * (2**rank if kind == "transposed" else 1)
        weights = window**rank * inputs * outputs
        if (
            positions * (inputs + outputs) > 2**27
            or positions * weights > 2**37
            or copies * weights > 2**26
        ):
            return None
        shape, epilogue = (batch, *spatial, inputs), self.pick(False, False, True)
        return conv(
            self.pick(*FORMATS), shape, outputs, window, kind == "transposed", epilogue, **options
        )

    def draw_ctc(self, _: str | None, copies: int) -> Problem | None:
        batch, frames, classes = self.size(1, 16384), self.size(2, 2048), self.size(4, 4096)
        labels = self.size(1, max(frames // 3, 1))
        if copies * batch * frames * (classes + 4 * labels) > 2**26:
            return None
        return ctc(self.pick("float32", "float32", "bfloat16"), batch, frames, classes, labels)

    def draw_lrn(self, _: str | None, copies: int) -> Problem | None:
        rows, channels = self.size(1, 2**20), self.size(4, 512)
        if copies * rows * channels > 2**25:
            return None
        return lrn(self.pick("float32", "bfloat16", "float64"), rows, channels, self.pick(3, 5, 9))


def drawn(seed: int) -> Iterator[Problem]:
    """Endless. Half of the problems are under `vmap`."""
    dice = _Dice(seed)
    draws = [dice.draw_rnn, dice.draw_conv] * 8 + [dice.draw_ctc, dice.draw_rnn]
    for draw in itertools.cycle([*draws, dice.draw_ctc, dice.draw_lrn]):
        has_weights = draw in (dice.draw_rnn, dice.draw_conv)
        mapping = dice.pick(None, dice.pick(*(MAPPINGS if has_weights else MAPPINGS[::2])))
        problem = None
        while problem is None:
            copies = dice.size(2, 512) if mapping else 1
            problem = draw(mapping, copies)
        yield problem.mapped(mapping, copies)
