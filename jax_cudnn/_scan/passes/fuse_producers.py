"""Moves pointwise work on the inputs into a cell with no matmul, whose speed is the memory's."""

from jax_cudnn._errors import UnsupportedError
from jax_cudnn._jax import jaxprs
from jax_cudnn._recurrence.codegen.primitives import operation_of
from jax_cudnn._scan.ir.body import Cycle, Node, Value
from jax_cudnn._scan.ir.region import Region

_MOST_PRODUCERS = 16


def fuse_producers(region: Region) -> Region:
    """Adds the work that only the cycle reads, unless it would then read more arrays."""
    body, cycle = region.partition.body, region.cycle
    if cycle.increment or any(node.name == "dot_general" for node in cycle.nodes):
        return region
    inside, blocked = set(cycle.nodes), {*body.new, *body.outputs}
    for node in reversed(body.nodes):
        is_pointwise = _is_pointwise(node)
        result = node.outvars[0]
        if is_pointwise and result.per_step and not result.carries and result not in blocked:
            inside.add(node)
        blocked.update(
            value
            for value in node.invars
            if not (node in inside and is_pointwise and value.aval.shape == result.aval.shape)
        )
    wider = cycle._replace(nodes=[node for node in body.nodes if node in inside])
    is_small = len(wider.nodes) - len(cycle.nodes) <= _MOST_PRODUCERS
    gains = is_small and len(_inputs(wider)) <= len(_inputs(cycle))
    return region._replace(cycle=wider) if gains else region


def _is_pointwise(node: Node) -> bool:
    """Whether it is pointwise, within one float dtype."""
    try:
        operation_of(node.equation)
    except UnsupportedError:
        return False
    result = node.outvars[0].aval
    return jaxprs.is_float(result) and all(
        value.aval.dtype == result.dtype for value in node.invars
    )


def _inputs(cycle: Cycle) -> set[Value]:
    return {v for node in cycle.nodes for v in node.invars if v.per_step} - set(cycle.values)
