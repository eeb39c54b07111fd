"""Cuts a body at the cycles through its carries, and checks that all else may leave the loop."""

from jax_cudnn._jax import jaxprs
from jax_cudnn._jax.derivative_rules import has_linear_rules
from jax_cudnn._scan import hoisting
from jax_cudnn._scan.ir.body import Body, Cycle, Partition


def partition(body: Body) -> Partition:
    cycles = cycles_of(body)
    in_kernels = {node for cycle in cycles if cycle.needs_kernel for node in cycle.nodes}
    hoisted = [node for node in body.nodes if node not in in_kernels]
    for node in hoisted:
        if not node.outvars[0].per_step:
            hoisting.check_runs_once(node)
    per_step = [node for node in hoisted if node.outvars[0].per_step]
    stepwise = {node for node in per_step if hoisting.runs_step_by_step(node, body.source.copies)}
    nonlinear = {node for node in per_step if not has_linear_rules(node.equation)}
    may_be_mapped = not stepwise and all(map(hoisting.may_be_mapped, hoisted))
    return Partition(body, cycles, stepwise, nonlinear, may_be_mapped)


def cycles_of(body: Body) -> list[Cycle]:
    """Finds the cycles, each after those that it needs. A carry that never changes is in none."""
    moving = [n for n, value in enumerate(body.old) if value.carries]
    needs = {n: body.new[n].carries | 1 << n for n in moving}
    for through in moving:
        for n in moving:
            if needs[n] >> through & 1:
                needs[n] |= needs[through]
    groups = sorted(dict.fromkeys(needs.values()), key=int.bit_count)
    return [_cycle(body, tuple(n for n in moving if needs[n] == bits)) for bits in groups]


def _cycle(body: Body, carries: tuple[int, ...]) -> Cycle:
    bits = sum(1 << n for n in carries)
    old, new = [body.old[n] for n in carries], [body.new[n] for n in carries]
    nodes = [n for n in jaxprs.live_equations(body.nodes, new) if n.outvars[0].carries & bits]
    inside, own = set(nodes), {*old, *(value for node in nodes for value in node.outvars)}
    read = [
        *(value for node in body.nodes if node not in inside for value in node.invars),
        *(value for n, value in enumerate(body.new) if n not in carries),
        *body.outputs,
    ]
    return Cycle(carries, old, new, nodes, [value for value in dict.fromkeys(read) if value in own])
