"""Runs a scan on the kernels, from and to the arrays that `jax.lax.scan` has."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import jaxpr_as_fun

from jax_cudnn._dispatch import scan_unroll
from jax_cudnn._errors import UnsupportedError
from jax_cudnn._generic import kernel, products
from jax_cudnn._generic.flatten import flatten
from jax_cudnn._generic.kernel import Flags
from jax_cudnn._generic.sequences import Sequences, sequences_of
from jax_cudnn._jax import jaxprs
from jax_cudnn._transforms.derivatives import only
from jax_cudnn._transforms.kernel import Arrays
from jax_cudnn._transforms.sharding import vary_alike


class Course(NamedTuple):
    steps: int
    reverse: bool
    is_named: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """A scan's body, which is compiled when it is first needed.

    Attributes:
        program: A closed jaxpr from constants, carries and inputs, to carries and outputs.
        state_count: The first so many carries have the batch axes. Others may be sums over them.
    """

    program: Any
    constant_count: int
    carry_count: int
    state_count: int
    role: str = "forward"
    has_x64: bool = dataclasses.field(default_factory=lambda: jax.enable_x64.value)

    def split(self, operands: Sequence[Any]) -> tuple[list[Any], ...]:
        return jaxprs.split_operands(operands, self.constant_count, self.carry_count)

    @property
    def is_used(self) -> Flags:
        """Which operands it reads."""
        return self._flat[1]

    @property
    def product_count(self) -> int:
        """Of those with a large constant matrix."""
        scan = self._flat[0]
        constants = products.constants_of(scan)
        return sum(bool(products.with_constant(equation, constants)) for equation in scan.body.eqns)

    @property
    def has_batch(self) -> bool:
        return isinstance(self._sequences, Sequences) and self._sequences.sizes != (1,)

    def check(self) -> None:
        """Raises `UnsupportedError`, with the reason, if no kernel can run it."""
        if isinstance(self._sequences, UnsupportedError):
            raise self._sequences

    def run(self, operands: Sequence[Any], course: Course) -> Arrays:
        """Runs on XLA if no kernel can. An operand that isn't used may be None."""
        steps, reverse, is_named = course
        if isinstance(sequences := self._sequences, UnsupportedError):
            return self.run_on_xla(operands, steps, reverse, scan_unroll(steps))
        used = vary_alike(only(self.is_used, operands))
        parts = self._flat[0].split_operands(used)
        with jax.enable_x64(self.has_x64):
            arrays = sequences.arrange(*parts)
            problem = kernel.Problem(sequences, steps, reverse, self.role, self.has_x64, is_named)
            return sequences.restore(kernel.run(problem, arrays, self._all_outputs))

    def run_on_xla(self, operands: Sequence[Any], steps: int, reverse: bool, unroll: int) -> Arrays:
        constants, carries, inputs = self.split(operands)

        def step(carries: Arrays, inputs: Arrays) -> Any:
            pairs = zip((*constants, *carries, *inputs), self.program.in_avals, strict=True)
            given = (jax.lax.full(t.shape, 0, t.dtype) if a is None else a for a, t in pairs)
            results = jaxpr_as_fun(self.program)(*given)
            return results[: len(carries)], results[len(carries) :]

        final, outputs = jax.lax.scan(step, carries, inputs, steps, reverse, unroll)
        return [*final, *outputs]

    @property
    def _all_outputs(self) -> Flags:
        return (True,) * (len(self.program.out_avals) - self.carry_count)

    @functools.cached_property
    def _flat(self) -> tuple[jaxprs.Scan, Flags]:
        with self._tracing():
            flat = flatten(self.program)
        jaxpr = flat.jaxpr
        read = {id(v) for v in (*jaxpr.outvars, *(v for e in jaxpr.eqns for v in e.invars))}
        read.update(map(id, self.split(jaxpr.invars)[1]))
        is_used = tuple(id(v) in read for v in jaxpr.invars)
        smaller = flat.replace(jaxpr=jaxpr.replace(invars=only(is_used, jaxpr.invars)))
        counts = sum(self.split(is_used)[0]), self.carry_count
        return jaxprs.Scan(smaller, *counts, None, False), is_used

    @functools.cached_property
    def _sequences(self) -> Sequences | UnsupportedError:
        try:
            with self._tracing():
                sequences = sequences_of(self._flat[0], self.state_count, self.role == "backward")
            kernel.forms_of(sequences, self._all_outputs)
        except UnsupportedError as reason:
            return reason.with_traceback(None)
        return sequences

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        no_mesh = jax.sharding.AbstractMesh((), ())
        with jax.enable_x64(self.has_x64), jax.sharding.use_abstract_mesh(no_mesh):
            yield
