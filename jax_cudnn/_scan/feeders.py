"""Moves pointwise work on the inputs into a cell with no product, whose speed is the memory's."""

from jax_cudnn._errors import UnsupportedError
from jax_cudnn._jax import jaxprs
from jax_cudnn._recurrence.codegen.primitives import operation_of
from jax_cudnn._scan.body import Body, Node, Value
from jax_cudnn._scan.cut import Cycle

_MOST_FEEDERS = 16


def with_feeders(body: Body, cycle: Cycle) -> Cycle:
    """Adds the work that only the cycle reads, unless it would then read more arrays."""
    if cycle.increment or any(node.name == "dot_general" for node in cycle.nodes):
        return cycle
    inside, blocked = set(cycle.nodes), {*body.new, *body.outputs}
    for node in reversed(body.nodes):
        is_pointwise = _is_pointwise(node)
        result = node.outvars[0]
        if is_pointwise and result.per_step and not result.carries and result not in blocked:
            inside.add(node)
        blocked.update(
            each
            for each in node.invars
            if not (node in inside and is_pointwise and each.aval.shape == result.aval.shape)
        )
    wider = cycle._replace(nodes=[node for node in body.nodes if node in inside])
    is_small = len(wider.nodes) - len(cycle.nodes) <= _MOST_FEEDERS
    return wider if is_small and len(_inputs(wider)) <= len(_inputs(cycle)) else cycle


def _is_pointwise(node: Node) -> bool:
    """Within one float dtype."""
    try:
        operation_of(node.equation)
    except UnsupportedError:
        return False
    result = node.outvars[0].aval
    return jaxprs.is_float(result) and all(each.aval.dtype == result.dtype for each in node.invars)


def _inputs(cycle: Cycle) -> set[Value]:
    own = {*cycle.old, *(each for node in cycle.nodes for each in node.outvars)}
    return {each for node in cycle.nodes for each in node.invars if each.per_step} - own
