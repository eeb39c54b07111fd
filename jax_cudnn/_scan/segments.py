"""Runs a loop on a segment of its steps at a time, which bounds the memory of what is hoisted."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_cudnn._jax import jaxprs
from jax_cudnn._select.decision import Schedule
from jax_cudnn._shapes import Size, typed_like
from jax_cudnn._transforms.kernel import Arrays, Function


def in_segments(
    function_for: Callable[[Size], Function],
    scan: jaxprs.Scan,
    schedule: Schedule,
    policies: Collection[Any],
    operands: Sequence[jax.Array],
) -> Arrays:
    """Runs a scan in segments. `function_for(steps)` runs the same scan over fewer steps."""
    constants, carries, inputs = scan.split_operands(operands)
    # What one of the user's policies wouldn't save must not be saved.
    count, policy = len(carries), next(iter(policies)) if len(policies) == 1 else None

    def segment(steps: Size, is_repeated: bool, carries: Arrays, inputs: Arrays) -> Any:
        function = function_for(steps)
        if schedule.recomputes:
            function = jax.checkpoint(function, policy=policy, prevent_cse=not is_repeated)
        results = function(*constants, *carries, *inputs)
        return list(map(typed_like, scan.body.out_avals[:count], results)), results[count:]

    if schedule.steps == scan.length:
        carries, outputs = segment(scan.length, False, carries, inputs)
        return [*carries, *outputs]

    cut = _Cut(functools.partial(segment, schedule.steps, True), scan, schedule.steps)
    if not cut.rest:
        return cut.on_a_reshape(carries, inputs)
    left_over = slice(-cut.rest, None) if scan.reverse else slice(cut.rest)
    carries, first = segment(cut.rest, False, carries, [x[left_over] for x in inputs])
    if not schedule.recomputes:
        return cut.in_place(carries, inputs, first)
    # The gradient of each dynamic slice would be as large as all the steps.
    results = cut.on_a_reshape(carries, inputs)
    pairs = zip(first, results[count:], strict=True)
    return [*results[:count], *(jnp.concatenate(p[::-1] if scan.reverse else p) for p in pairs)]


@dataclasses.dataclass(frozen=True)
class _Cut:
    """A loop over whole segments. The steps that are left over run before it."""

    segment: Callable[[Arrays, Arrays], tuple[Arrays, Arrays]]
    scan: jaxprs.Scan
    steps: int

    @property
    def rest(self) -> int:
        return self.scan.length % self.steps

    @property
    def count(self) -> int:
        return self.scan.length // self.steps

    @property
    def start(self) -> int:
        return 0 if self.scan.reverse else self.rest

    def on_a_reshape(self, carries: Arrays, inputs: Arrays) -> Arrays:
        """Scans over the inputs cut into segments. This copies them if any steps are left over."""
        own = slice(self.start, self.start + self.count * self.steps)
        cut = [x[own].reshape(self.count, self.steps, *x.shape[1:]) for x in inputs]
        carries, outputs = jax.lax.scan(self.segment, carries, cut, self.count, self.scan.reverse)
        return [*carries, *(jax.lax.collapse(y, 0, 2) for y in outputs)]

    def in_place(self, carries: Arrays, inputs: Arrays, first: Arrays) -> Arrays:
        """Writes each segment's outputs in place. `first` holds those of the steps left over."""

        def turn(state: Any, n: jax.Array) -> Any:
            start = self.start + n * self.steps
            own = [jax.lax.dynamic_slice_in_dim(x, start, self.steps) for x in inputs]
            carries, parts = self.segment(state[0], own)
            pairs = zip(state[1], parts, strict=True)
            return (carries, [jax.lax.dynamic_update_slice_in_dim(*p, start, 0) for p in pairs]), ()

        def widened(y: jax.Array) -> jax.Array:
            whole = jax.lax.broadcast(y[0], (self.scan.length,))
            start = self.count * self.steps if self.scan.reverse else 0
            return jax.lax.dynamic_update_slice_in_dim(whole, y, start, 0)

        state, numbers = (carries, list(map(widened, first))), jnp.arange(self.count)
        (carries, outputs), _ = jax.lax.scan(turn, state, numbers, reverse=self.scan.reverse)
        return [*carries, *outputs]
