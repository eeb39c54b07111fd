"""Trains a recogniser for strings of handwritten digits: convolutions, an LSTM, and CTC.

The digits are scikit-learn's copy of the UCI "Optical Recognition of Handwritten Digits" set, by
E. Alpaydin and C. Kaynak.
"""

import argparse
import functools
import itertools
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import jax_cudnn as jc
import jax_cudnn.nnx

SIDE = 8  # of a digit, in pixels
MAX_DIGITS, MAX_GAP = 6, 2
WIDTH = MAX_DIGITS * (SIDE + MAX_GAP)
STRIDE = 2  # columns to a frame
BLANK = 10


class Strings(NamedTuple):
    images: np.ndarray  # [batch, WIDTH, SIDE]: column by column
    frames: np.ndarray  # [batch]
    labels: np.ndarray  # [batch, MAX_DIGITS], padded with -1


def draw_strings(rng: np.random.Generator, digits: tuple[np.ndarray, ...], count: int) -> Strings:
    images, classes = digits
    strings = Strings(
        np.zeros((count, WIDTH, SIDE), np.float32),
        np.zeros(count, np.int32),
        np.full((count, MAX_DIGITS), -1, np.int32),
    )
    for row in range(count):
        end = 0
        for n, chosen in enumerate(rng.integers(len(images), size=rng.integers(MAX_DIGITS) + 1)):
            end += rng.integers(MAX_GAP + 1) + SIDE
            strings.images[row, end - SIDE : end] = images[chosen].T / 16
            strings.labels[row, n] = classes[chosen]
        strings.frames[row] = -(-end // STRIDE)
    return strings


class Recogniser(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        conv = functools.partial(nnx.Conv, conv_general_dilated=jc.lax.conv_general_dilated)
        self.first = conv(1, 16, (3, 3), rngs=rngs)
        self.second = conv(16, 32, (3, 3), strides=STRIDE, rngs=rngs)
        self.lstm = jax_cudnn.nnx.LSTM(32 * SIDE // STRIDE, 64, bidirectional=True, rngs=rngs)
        self.readout = nnx.Linear(2 * 64, BLANK + 1, rngs=rngs)

    def __call__(self, strings: Strings) -> jax.Array:
        features = nnx.relu(self.second(nnx.relu(self.first(strings.images[..., None]))))
        y, _ = self.lstm(jax.lax.collapse(features, 2), lengths=strings.frames)
        return self.readout(y)


@nnx.jit
def train_step(model: Recogniser, optimizer: nnx.Optimizer, strings: Strings) -> jax.Array:
    def mean_loss(model: Recogniser) -> jax.Array:
        paddings = jnp.arange(WIDTH // STRIDE) >= strings.frames[:, None]
        labels = strings.labels
        return jc.ctc_loss(model(strings), paddings, labels, labels < 0, blank_id=BLANK).mean()

    loss, gradients = nnx.value_and_grad(mean_loss)(model)
    optimizer.update(model, gradients)
    return loss


def train(model: Recogniser, digits: tuple[np.ndarray, ...], steps: int) -> None:
    schedule = optax.cosine_decay_schedule(5e-3, steps)
    rule = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))
    optimizer, rng = nnx.Optimizer(model, rule, wrt=nnx.Param), np.random.default_rng(0)
    for n in (progress := trange(steps, desc="training")):
        loss = train_step(model, optimizer, draw_strings(rng, digits, 32))
        if n % 20 == 0:
            progress.set_postfix(loss=f"{loss:.3f}")


def read(model: Recogniser, strings: Strings) -> list[str]:
    """The likeliest class of each frame, with repeats merged and blanks dropped."""
    paths = np.asarray(nnx.jit(Recogniser.__call__)(model, strings).argmax(axis=-1))
    return [
        "".join(str(digit) for digit, _ in itertools.groupby(path[:frames]) if digit != BLANK)
        for path, frames in zip(paths, strings.frames, strict=True)
    ]


def edit_distance(a: str, b: str) -> int:
    row = list(range(len(b) + 1))
    for i, left in enumerate(a, 1):
        above, row = row, [i]
        for j, right in enumerate(b):
            row.append(min(above[j] + (left != right), above[j + 1] + 1, row[j] + 1))
    return row[-1]


def save_picture(path: Path, strings: Strings, readings: list[str], truths: list[str]) -> None:
    figure = Figure(figsize=(10, 5), layout="constrained")
    for n, axes in enumerate(figure.subplots(6, 3).flat):
        axes.imshow(strings.images[n].T, cmap="gray_r")
        axes.set_title(readings[n], color="black" if readings[n] == truths[n] else "red")
        axes.set_axis_off()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("ocr-output"), help="a folder to fill")
    parser.add_argument("--steps", type=int, default=1000, help="0 only restores and evaluates")
    options = parser.parse_args()
    checkpoint = options.output.resolve() / "checkpoint"
    if options.steps < 0 or (options.steps == 0 and not checkpoint.exists()):
        parser.error(f"--steps must be positive, or 0 with a checkpoint in {options.output}")

    data = load_digits()
    parts = train_test_split(data.images, data.target, test_size=0.25, random_state=0)
    training, held_out = tuple(parts[0::2]), tuple(parts[1::2])
    with ocp.StandardCheckpointer() as checkpointer:
        if options.steps:
            trained = Recogniser(nnx.Rngs(0))
            train(trained, training, options.steps)
            checkpointer.save(checkpoint, nnx.state(trained), force=True)
            checkpointer.wait_until_finished()
        model = Recogniser(nnx.Rngs(1))
        nnx.update(model, checkpointer.restore(checkpoint, nnx.state(model)))

    strings = draw_strings(np.random.default_rng(1), held_out, 1000)
    readings = read(model, strings)
    truths = ["".join(map(str, row[row >= 0])) for row in strings.labels]
    rate = sum(map(edit_distance, readings, truths)) / sum(map(len, truths))
    save_picture(picture := options.output / "predictions.png", strings, readings, truths)
    print(f"restored from {checkpoint}, and drew {picture}")
    print(f"held-out character error rate: {rate:.2%}")


if __name__ == "__main__":
    main()
