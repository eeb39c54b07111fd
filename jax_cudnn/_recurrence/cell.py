"""What a recurrence needs to know of a cell."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

Arrays = tuple[jax.Array, ...]


def trace_on_scalars(function: Callable[..., Any], *counts: int) -> Any:
    """The closed jaxpr for tuples of so many float32 scalars, whatever the caller's context."""
    scalar, no_mesh = jax.ShapeDtypeStruct((), jnp.float32), jax.sharding.AbstractMesh((), ())
    with jax.enable_x64(False), jax.sharding.use_abstract_mesh(no_mesh):
        return jax.make_jaxpr(function)(*((scalar,) * count for count in counts))


class Product(NamedTuple):
    """One of a step's products with a matrix.

    Attributes:
        sums: The sum that each of its gates adds to.
        operand: From the sums and the old states, unit by unit. It gets None for each sum that is
            not yet whole. The first product has none, and takes the first state.
    """

    sums: tuple[int, ...]
    operand: Callable[[Any, Arrays], jax.Array] | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Cell:
    """Products add into a few sums for each unit, from which `step` finds the new state.

    Attributes:
        name: For reports. It never becomes code.
        step: From the sums and the old states to the new states, unit by unit. The first state is
            the output.
        input_gates: The input's product adds to this many of the sums, from the first.
        products: Those that follow it, in order.
        after_reset: What each state starts from after a reset. The first is 0.
    """

    name: str
    step: Callable[[Arrays, Arrays], Arrays]
    input_gates: int
    products: tuple[Product, ...]
    after_reset: tuple[float, ...] = (0.0,)

    @property
    def sum_count(self) -> int:
        return max(self.input_gates, *(max(each.sums) + 1 for each in self.products))

    @property
    def state_count(self) -> int:
        return len(self.after_reset)

    @property
    def has_own_gradient(self) -> tuple[bool, ...]:
        """For each product, whether it adds to other sums than the input's does."""
        return tuple(each.sums != tuple(range(self.input_gates)) for each in self.products)

    def operand(self, k: int, sums: Sequence[Any], old: Arrays) -> jax.Array:
        """That of product `k`."""
        unfinished = {n for each in self.products[k:] for n in each.sums}
        whole = tuple(None if n in unfinished else each for n, each in enumerate(sums))
        function = self.products[k].operand
        return old[0] if function is None else function(whole, old)

    @functools.cached_property
    def programs(self) -> tuple[Any, ...]:
        """For one unit, closed jaxprs of the sums and states: `step`, then each later operand."""
        later = (functools.partial(self.operand, k) for k in range(1, len(self.products)))
        counts = self.sum_count, self.state_count
        functions: list[Callable[..., Any]] = [self.step, *later]
        return tuple(trace_on_scalars(each, *counts) for each in functions)

    @functools.cached_property
    def reads_state(self) -> tuple[bool, ...]:
        """Which old states those programs read. The backward pass needs only them."""

        def reads(jaxpr: Any, n: int) -> bool:
            read = [*jaxpr.outvars, *(each for equation in jaxpr.eqns for each in equation.invars)]
            return any(each is jaxpr.invars[self.sum_count + n] for each in read)

        return tuple(
            any(reads(each.jaxpr, n) for each in self.programs) for n in range(self.state_count)
        )

    def first_sums(self, from_input: jax.Array, from_state: jax.Array) -> list[Any]:
        """After the first product, with None for the rest. Gates lie along the last axis."""
        blank, inputs = [None] * self.sum_count, range(self.input_gates)
        if not self.has_own_gradient[0]:
            return _added(blank, inputs, from_input + from_state)
        return _added(_added(blank, inputs, from_input), self.products[0].sums, from_state)

    def sums(
        self,
        from_input: jax.Array,
        old: Arrays,
        multiply: Callable[[int, jax.Array], jax.Array],
        biases: jax.Array | None = None,
    ) -> Arrays:
        """One step's, where `multiply(k, operand)` gives the gates of product `k`."""
        sums = self.first_sums(from_input, multiply(0, old[0]))
        if biases is not None:
            sums = _added(sums, range(self.sum_count), biases)
        for k in range(1, len(self.products)):
            sums = _added(sums, self.products[k].sums, multiply(k, self.operand(k, sums, old)))
        return tuple(sums)


def _added(sums: Sequence[Any], targets: Sequence[int], gates: jax.Array) -> list[Any]:
    sums = list(sums)
    for n, gate in zip(targets, jnp.split(gates, len(targets), axis=-1), strict=True):
        sums[n] = gate if sums[n] is None else sums[n] + gate
    return sums
