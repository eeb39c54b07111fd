"""What a recurrence needs to know of a cell."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

Arrays = tuple[jax.Array, ...]


def trace_on_scalars(function: Callable[..., Any], *counts: int) -> Any:
    """The closed jaxpr for tuples of so many float32 scalars, whatever the caller's context."""
    scalar, no_mesh = jax.ShapeDtypeStruct((), jnp.float32), jax.sharding.AbstractMesh((), ())
    with jax.enable_x64(False), jax.sharding.use_abstract_mesh(no_mesh):
        return jax.make_jaxpr(function)(*((scalar,) * count for count in counts))


@dataclasses.dataclass(frozen=True, eq=False)
class Cell:
    """Two products add into a few sums for each unit, from which `step` finds the new state.

    The first state is the output, and the operand of the recurrent product.

    Attributes:
        name: For reports. It never becomes code.
        step: From the sums and the old states to the new states, unit by unit.
        input_gates: The input's product adds to this many of the sums, from the first.
        recurrent_sums: The sum that each gate of the recurrent product adds to.
        after_reset: What each state starts from after a reset. The first is 0.
    """

    name: str
    step: Callable[[Arrays, Arrays], Arrays]
    input_gates: int
    recurrent_sums: tuple[int, ...]
    after_reset: tuple[float, ...] = (0.0,)

    @property
    def sum_count(self) -> int:
        return max(self.input_gates, max(self.recurrent_sums) + 1)

    @property
    def state_count(self) -> int:
        return len(self.after_reset)

    @property
    def products_differ(self) -> bool:
        """Whether they add to different sums, and so have different gradients."""
        return self.recurrent_sums != tuple(range(self.input_gates))

    @functools.cached_property
    def program(self) -> Any:
        """`step` for one unit, as a closed jaxpr of the sums and then the states."""
        return trace_on_scalars(self.step, self.sum_count, self.state_count)

    @functools.cached_property
    def reads_state(self) -> tuple[bool, ...]:
        """Which old states `step` itself reads. The backward pass needs only those."""
        jaxpr = self.program.jaxpr
        read = [*jaxpr.outvars, *(each for equation in jaxpr.eqns for each in equation.invars)]
        return tuple(any(each is old for each in read) for old in jaxpr.invars[self.sum_count :])

    def sums(self, from_input: jax.Array, from_state: jax.Array) -> Arrays:
        """Each product has its gates side by side on its last axis."""
        if not self.products_differ:
            return tuple(jnp.split(from_input + from_state, self.sum_count, axis=-1))
        sums = dict(enumerate(jnp.split(from_input, self.input_gates, axis=-1)))
        gates = jnp.split(from_state, len(self.recurrent_sums), axis=-1)
        for n, gate in zip(self.recurrent_sums, gates, strict=True):
            sums[n] = sums[n] + gate if n in sums else gate
        return tuple(sums[n] for n in range(self.sum_count))

    def product_gradients(self, dsums: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
        """The transpose of `sums`."""
        of_input = jnp.concatenate(dsums[: self.input_gates], axis=-1)
        if not self.products_differ:
            return of_input, of_input
        return of_input, jnp.concatenate([dsums[n] for n in self.recurrent_sums], axis=-1)
