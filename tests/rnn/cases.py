"""Random RNN problems."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import jax_cudnn as jc
from jax_cudnn._rnn.weights import Architecture, as_weights
from tests.checks import DTYPES, check_against_reference, normal

MODES = ("lstm", "gru", "tanh", "relu")
BOTH = ("forward", "reverse")
FUNCTIONS = {
    "lstm": jc.lstm,
    "gru": jc.gru,
    "tanh": jc.rnn,
    "relu": functools.partial(jc.rnn, activation="relu"),
}

ON_FUSED = ["fused-stand-in", pytest.param("fused", marks=pytest.mark.gpu)]
on_fused = pytest.mark.parametrize("implementation", ON_FUSED, indirect=True)
on_all = pytest.mark.parametrize(
    "implementation",
    ["xla", "stand-in", pytest.param("cudnn", marks=pytest.mark.gpu), *ON_FUSED],
    indirect=True,
)


@dataclasses.dataclass(frozen=True)
class Case:
    mode: str = "lstm"
    steps: int = 6
    batch: tuple = (3,)
    inputs: int = 5
    hidden: int = 8
    layers: int = 1
    directions: tuple = ("forward",)
    proj_size: int | None = None
    biases: tuple = ("b_ih", "b_hh")
    dtype: str = "float32"
    has_state: bool = True
    options: dict = dataclasses.field(default_factory=dict)
    seed: int = 0

    @property
    def sizes(self):
        cell = self.mode if self.mode in ("lstm", "gru") else "rnn"
        return Architecture(
            cell, self.inputs, self.hidden, self.proj_size, self.layers, self.directions
        )

    @property
    def step_shape(self):
        time_major = self.options.get("time_major")
        return (self.steps, *self.batch) if time_major else (*self.batch, self.steps)

    def precision(self, implementation):
        """The most that the implementation has, unless the case names one."""
        return self.options.get("precision", None if implementation == "fused" else "highest")

    def tolerance(self, implementation):
        is_tf32 = self.dtype == "float32" and self.precision(implementation) != "highest"
        return "tf32" if is_tf32 else self.dtype

    def but(self, **options):
        return dataclasses.replace(self, options=self.options | options)

    def operands(self):
        """Weights, `x` and the state, as NumPy arrays."""
        rng = np.random.default_rng(self.seed)
        layers = [{} for _ in range(self.layers)]
        for layer, direction, name, shape in self.sizes.flat_layout():
            if name.startswith("w") or name in self.biases:
                scale = 0.6 * shape[-1] ** -0.5 if name.startswith("w") and shape[-1] else 0.3
                layers[layer].setdefault(direction, {})[name] = normal(
                    rng, shape, self.dtype, scale
                )
        state = tuple(
            normal(rng, each, self.dtype, 0.7) for each in self.sizes.state_shapes(self.batch)
        )
        state = state if self.mode == "lstm" else state[0]
        x = normal(rng, (*self.step_shape, self.inputs), self.dtype)
        return as_weights(layers), x, state if self.has_state else None

    def run(self, implementation, weights, x, state=None, **options):
        options = {"precision": self.precision(implementation)} | self.options | options
        if options.get("dropout"):
            options.setdefault("key", jax.random.key(self.seed))
        if implementation == "xla":
            options.pop("tuning", None)
        return FUNCTIONS[self.mode](weights, x, state, implementation=implementation, **options)

    def check(self, implementation):
        return check_against_reference(
            self.run, self.operands(), implementation, self.tolerance(implementation)
        )


def random_case(seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    dtype, hidden = DTYPES[seed % 4], pick(1, 3, 8, 17, 32, 70)
    # A kink would turn a rounding error into a different gradient, so kinks get the exact dtypes.
    is_exact = dtype in ("float32", "float64")
    mode = pick("lstm", *MODES[: 4 if is_exact else 3])
    case = Case(
        mode=mode,
        steps=pick(1, 2, 7, 19),
        batch=pick((), (1,), (5,), (18,), (2, 3)),
        inputs=pick(1, 3, 8, 21),
        hidden=hidden,
        layers=pick(1, 1, 2, 3),
        directions=pick(BOTH[:1], BOTH[:1], BOTH[1:], BOTH, BOTH),
        proj_size=pick(None, None, hidden // 2 or None) if mode == "lstm" else None,
        biases=pick(("b_ih", "b_hh"), ("b_ih", "b_hh"), ("b_ih",), ("b_hh",), ()),
        dtype=dtype,
        has_state=pick(True, True, False),
        options={"time_major": pick(False, True)},
        seed=seed,
    )
    # Errors are measured against an array's largest value, which must not be small by chance: a
    # lone 16-bit sum may cancel, and with no bias or state the signal fades through the layers.
    if not is_exact:
        case = dataclasses.replace(
            case, hidden=4 if hidden == 1 else hidden, inputs=max(case.inputs, 3)
        )
    if not case.biases and case.layers == 3:
        case = dataclasses.replace(case, has_state=True)
    lengths = rng.integers(0, case.steps + 1, case.batch)
    case = case.but(**pick({}, {"lengths": lengths}, {"mask": rng.random(case.step_shape) < 0.7}))
    if case.layers > 1:
        case = case.but(dropout=pick(0.0, 0.25))
    if mode == "lstm" and is_exact:
        case = case.but(cell_clip=pick(None, (-0.5, 0.75)))
    return case


def run_alone(case, weights, x, state, row, steps):
    """The reference on one sequence of a batch, made of the given steps."""
    state = jax.tree.map(lambda array: array[:, row], state)
    alone = dataclasses.replace(case, options={})
    with jax.default_device(jax.devices("cpu")[0]):
        return alone.run("xla", weights, x[row][steps], state)
