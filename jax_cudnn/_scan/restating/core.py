"""A loop over time as the equations around it see it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from jax_cudnn._jax import jaxprs
from jax_cudnn._shapes import is_symbolic
from jax_cudnn._tiled.problem import Join
from jax_cudnn._transforms.kernel import Arrays


class Timed(NamedTuple):
    """An atom of a jaxpr, and its axis of time if it has one.

    Attributes:
        is_flipped: Whether its steps lie in the other order than the loop's own arrays'.
        is_short: Whether it lacks the step that the loop takes first.
    """

    atom: Any
    axis: Any  # or None
    is_flipped: bool = False
    is_short: bool = False

    @property
    def key(self) -> tuple[Any, ...]:
        return id(self.atom), *self[1:]

    @property
    def step_shape(self) -> tuple[int, ...]:
        return tuple(1 if n == self.axis else size for n, size in enumerate(self.atom.aval.shape))


class Core(NamedTuple):
    """A scan or an associative scan.

    Attributes:
        equations: Those that it stands for.
        step: From the carries and one step of each input, to the carries and one step of each
            output. One step of an array has an axis of time with one element.
        initial: The atoms that the carries start from. Without them, they start from zeros.
    """

    equations: Sequence[JaxprEqn]
    steps: int
    reverse: bool
    inputs: Sequence[Timed]
    outputs: Sequence[Timed]
    step: Callable[[Arrays, Arrays], tuple[Arrays, Arrays]]
    carry_types: Sequence[Any]
    initial: Sequence[Any] = ()
    final: Sequence[Any] = ()
    join: Join | None = None

    @property
    def all_states(self) -> int:
        """The number of elements in the largest state at all steps."""
        return self.steps * max((aval.size for aval in self.carry_types), default=0)

    def is_large(self, atom: Any) -> bool:
        """Whether it is as large as the states of all steps, or of all but one."""
        size = getattr(atom.aval, "size", 0)
        return not is_symbolic(size) and size >= self.all_states // self.steps * max(
            self.steps - 1, 2
        )

    def first_step(self, timed: Timed) -> int:
        """Where the step that the loop takes first lies in such an array, or would lie."""
        return self.steps - 1 if self.reverse != timed.is_flipped else 0


def core_of_scan(equation: JaxprEqn) -> Core:
    scan = jaxprs.scan_of(equation)
    constants, initial, inputs = scan.split_operands(equation.invars)
    count = scan.carry_count

    def step(carries: Arrays, given: Arrays) -> tuple[Arrays, Arrays]:
        now = (jnp.squeeze(x, 0) for x in given[len(constants) :])
        results = jaxpr_as_fun(scan.body)(*given[: len(constants)], *carries, *now)
        return results[:count], [jnp.expand_dims(y, 0) for y in results[count:]]

    timed = [*(Timed(atom, None) for atom in constants), *(Timed(atom, 0) for atom in inputs)]
    outputs, final = [Timed(v, 0) for v in equation.outvars[count:]], equation.outvars[:count]
    types = scan.body.out_avals[:count]
    return Core([equation], scan.length, scan.reverse, timed, outputs, step, types, initial, final)
