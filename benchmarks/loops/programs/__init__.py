"""Loops in stock JAX that could lose under `jc.accelerate`, a module for each kind.

Estimates of cost may be fitted only to the `FITTING` half, so that the other half tests them.
"""

from benchmarks.loops.program import Loop
from benchmarks.loops.programs import (
    cells,
    checkpointed,
    linear,
    populations,
    readouts,
    short,
    tiny_states,
)

LOOPS = {
    each.name: each
    for kind in (short, tiny_states, readouts, checkpointed, populations, linear, cells)
    for each in vars(kind).values()
    if isinstance(each, Loop)
}
