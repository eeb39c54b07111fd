"""Finds a cycle's batch: the axes that pass whole through all of its values, once."""

from jax_cudnn._scan.ir import axes
from jax_cudnn._scan.ir.body import Cycle, Value
from jax_cudnn._scan.ir.region import Region
from jax_cudnn._shapes import is_symbolic

Axis = tuple[Value, int]


def batch_axes(region: Region) -> Region:
    cycle, (group, mixed) = region.cycle, _linked_axes(region.cycle)
    first, values = cycle.old[0], cycle.values
    groups = [group[first, axis] for axis, size in enumerate(first.aval.shape) if size != 1]
    free = [
        dict(linked)
        for linked in groups
        if not linked & mixed and len(linked) == len(dict(linked)) == len(values)
    ]
    # Where nothing mixes the units either, the last axis stands for them.
    if free and len(free) == len(groups) and not is_symbolic(first.aval.shape[free[-1][first]]):
        free.pop()
    matmuls = [node for node in cycle.nodes if node.name == "dot_general"]

    def is_member(axis: dict[Value, int]) -> bool:
        return any(axis[node.outvars[0]] < len(axes.dot_of(node, 0).heads) for node in matmuls)

    free.sort(key=is_member)
    members = tuple(n for n, axis in enumerate(free) if is_member(axis))
    batches = {value: tuple(axis[value] for axis in free) for value in values}
    return region._replace(batches=batches, members=members)


def _linked_axes(cycle: Cycle) -> tuple[dict[Axis, set[Axis]], set[Axis]]:
    """Groups the axes that are the same one, and finds those whose elements some node mixes."""
    group = {(v, axis): {(v, axis)} for v in cycle.values for axis in range(v.aval.ndim)}
    mixed = set()

    def join(a: Axis, b: Axis) -> None:
        if group[a] is not group[b]:
            larger, smaller = sorted((group[a], group[b]), key=len, reverse=True)
            larger |= smaller
            group.update(dict.fromkeys(smaller, larger))

    for node in cycle.nodes:
        for n, operand in enumerate(node.invars):
            if (operand, 0) in group:
                passed = axes.passed_axes(node, n)
                mixed |= {(operand, a) for a in range(operand.aval.ndim) if a not in passed}
                for axis, to in passed.items():
                    for result in node.outvars:
                        join((operand, axis), (result, to))
    for old, new in zip(cycle.old, cycle.new, strict=True):
        for axis in range(old.aval.ndim):
            join((old, axis), (new, axis))
    return group, mixed
