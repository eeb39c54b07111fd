"""Cuts a body at the cycles through its carries. All that lies on none runs once, on all steps."""

import functools
from typing import NamedTuple

from jax_cudnn._jax import jaxprs
from jax_cudnn._scan.body import Body, Node, Value


class Cycle(NamedTuple):
    """Carries that depend on each other. One that depends on no carry of its own has no nodes."""

    carries: tuple[int, ...]
    old: list[Value]
    new: list[Value]
    nodes: list[Node]
    outputs: list[Value]  # its values, old carries too, that something else reads

    @property
    def has_floats(self) -> bool:
        values = (each for node in self.nodes for each in node.outvars)
        return any(jaxprs.is_float(each.aval) for each in (*self.old, *values))

    @property
    def is_delay(self) -> bool:
        return not self.new[0].carries >> self.carries[0] & 1 and len(self.carries) == 1

    @property
    def increment(self) -> Value | None:
        """What a running sum adds at each step."""
        if len(self.carries) > 1 or [node.name for node in self.nodes] != ["add"]:
            return None
        others = [each for each in self.nodes[0].invars if each is not self.old[0]]
        return others[0] if others else None


def cut(body: Body) -> list[Cycle]:
    """Each needs only those before it. A carry that never changes is in none."""
    moving = [n for n, each in enumerate(body.old) if each.carries]
    needs = {n: body.new[n].carries | 1 << n for n in moving}
    for through in moving:
        for n in moving:
            if needs[n] >> through & 1:
                needs[n] |= needs[through]
    groups = sorted(dict.fromkeys(needs.values()), key=int.bit_count)
    return [_cycle(body, tuple(n for n in moving if needs[n] == each)) for each in groups]


def _cycle(body: Body, carries: tuple[int, ...]) -> Cycle:
    bits = functools.reduce(int.__or__, (1 << n for n in carries))
    old, new = [body.old[n] for n in carries], [body.new[n] for n in carries]
    nodes = [n for n in jaxprs.live_equations(body.nodes, new) if n.outvars[0].carries & bits]
    inside, own = set(nodes), {*old, *(each for node in nodes for each in node.outvars)}
    read = [
        *(each for node in body.nodes if node not in inside for each in node.invars),
        *(each for n, each in enumerate(body.new) if n not in carries),
        *body.outputs,
    ]
    return Cycle(carries, old, new, nodes, [each for each in dict.fromkeys(read) if each in own])
