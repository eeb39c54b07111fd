"""What a loop of the suite is. None holds an array, so each can be traced at its full size."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

Function = Callable[..., Any]
Transform = Callable[[Function], Function]

FITTING, REPORTING = HALVES = ("fitting", "reporting")
LONGER = 10


def unchanged(function: Function) -> Function:
    return function


@dataclasses.dataclass(frozen=True)
class Program:
    """`around` is what the user puts outside `jc.accelerate`, and it takes the `arguments`."""

    mode: str
    function: Function
    arguments: tuple[Any, ...]
    around: Transform

    def step(self, accelerate: Transform = unchanged) -> Function:
        return self.around(accelerate(self.function))

    def results(self) -> Any:
        return jax.eval_shape(self.step(), *self.arguments)


def inference(function: Function, *arguments: Any, around: Transform = unchanged) -> Program:
    return Program("inference", function, arguments, around)


def training(function: Function, *arguments: Any, around: Transform = jax.grad) -> Program:
    return Program("training", function, arguments, around)


@dataclasses.dataclass(frozen=True)
class Loop:
    name: str
    kind: str
    half: str
    steps: int
    build: Callable[[int], Program]

    def program(self, steps: int | None = None) -> Program:
        return self.build(self.steps if steps is None else steps)

    def needs_no_more_memory_when_longer(self) -> bool:
        """Whether it is inference, with results whose sizes don't depend on the steps."""
        usual, longer = self.program(), self.program(LONGER * self.steps)
        return usual.mode == "inference" and usual.results() == longer.results()


def loop(half: str, steps: int) -> Callable[[Callable[[int], Program]], Loop]:
    """Makes a loop of a function from the steps to a program. Its module's name is its kind."""

    def make(build: Callable[[int], Program]) -> Loop:
        return Loop(build.__name__, build.__module__.rpartition(".")[2], half, steps, build)

    return make


def floats(*shape: int, dtype: Any = jnp.float32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def flags(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.bool_)


def tokens(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def stacked(count: int, types: Any) -> Any:
    return jax.tree.map(lambda t: jax.ShapeDtypeStruct((count, *t.shape), t.dtype), types)
