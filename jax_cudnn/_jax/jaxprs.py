"""The primitives that hold programs. Their parameters change between releases of JAX."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import linear_util, source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, jaxprs_in_params
from jax.interpreters import partial_eval

from jax_cudnn._jax.sources import is_from_jax, nearest_users

# The primitives that only wrap a program, and the names that its parameter has had.
_CALLS = dict.fromkeys(("jit", "remat2", "closed_call", "eval_jaxpr"), ("jaxpr", "call_jaxpr"))
_WITH_RULES = dict.fromkeys(("custom_jvp_call", "custom_vjp_call"), ("call_jaxpr",))
# All the primitives whose programs may be exchanged for others of the same types.
_HOLDERS = (
    _CALLS
    | _WITH_RULES
    | {
        "scan": ("jaxpr",),
        "shard_map": ("jaxpr",),
        "cond": ("branches",),
        "while": ("cond_jaxpr", "body_jaxpr"),
    }
)
# Under JAX's upgrade flags, these "hijax" classes take the place of primitives.
_UPGRADES = {
    "CustomJVPTraced": "custom_jvp_call",
    "CustomVJPTraced": "custom_vjp_call",
    "RematTraced": "remat2",
    "CheckpointName": "name",
}
# The parameters of the primitives that we restate. A later JAX may add one that changes a result.
_PARAMETERS = {
    "scan": "jaxpr length reverse unroll num_consts num_carry ft_in ft_out",
    "dot_general": "dimension_numbers precision preferred_element_type",
    "conv_general_dilated": "dimension_numbers precision preferred_element_type window_strides "
    "padding lhs_dilation rhs_dilation feature_group_count batch_group_count",
    **dict.fromkeys(("reduce_sum", "reduce_max", "reduce_min", "reduce_or", "reduce_and"), "axes"),
    **dict.fromkeys(("add", "select_n", "copy"), ""),
    **dict.fromkeys(("stack", "unstack"), "axis"),
    "broadcast_in_dim": "shape broadcast_dimensions",
    "reshape": "new_sizes dimensions",
    "squeeze": "dimensions",
    "transpose": "permutation",
    "tile": "reps",
    "slice": "start_indices limit_indices strides",
    "dynamic_slice": "slice_sizes",
    "split": "axis sizes",
    "concatenate": "dimension",
}


def name_of(equation: JaxprEqn) -> str:
    """The name of an equation's primitive, or of the primitive whose place it takes."""
    upgrade = type(equation.params.get("_prim"))
    if upgrade.__module__.startswith("jax.") and upgrade.__name__ in _UPGRADES:
        is_known = upgrade.__name__ == "CheckpointName" or _upgraded_program(equation) is not None
        return _UPGRADES[upgrade.__name__] if is_known else upgrade.__name__
    return upgrade.__name__ if "_prim" in equation.params else equation.primitive.name


def _upgraded_program(equation: JaxprEqn) -> Any:
    call = equation.params["_prim"]
    program = getattr(getattr(call, "traced", call), "jaxpr", None)
    if program is None or len(program.in_avals) != len(equation.invars):
        return None
    return None if any(isinstance(const, jax.core.Tracer) for const in program.consts) else program


def unknown_parameter(equation: JaxprEqn, names: str | None = None) -> str | None:
    """Returns `name=value` for a parameter that is set and that we don't know the meaning of.

    `names` are those that the caller knows, if the primitive is not listed here.
    """
    if (names := _PARAMETERS.get(equation.primitive.name, names)) is None:
        return None
    known = "sharding", "out_sharding", *names.split()
    given = equation.params.items()
    return next((f"{k}={v}" for k, v in given if k not in known and v is not None), None)


class Scan(NamedTuple):
    body: Any  # a closed jaxpr, from the constants, carries and inputs to the carries and outputs
    constant_count: int
    carry_count: int
    length: Any
    reverse: bool

    def split_operands(self, operands: Sequence[Any]) -> tuple[list[Any], ...]:
        return split_operands(operands, self.constant_count, self.carry_count)


def split_operands(operands: Sequence[Any], constants: int, carries: int) -> tuple[list[Any], ...]:
    """Splits the operands of a scan, or of its body, into constants, carries and inputs."""
    ends = 0, constants, constants + carries, len(operands)
    return tuple(list(operands[start:end]) for start, end in itertools.pairwise(ends))


def scan_of(equation: JaxprEqn) -> Scan:
    parameters = equation.params
    if "ft_in" in parameters:
        constants, carries, _ = map(len, parameters["ft_in"].unpack())
    else:
        constants, carries = parameters["num_consts"], parameters["num_carry"]
    body, length, reverse = (parameters[name] for name in ("jaxpr", "length", "reverse"))
    return Scan(body, constants, carries, length, bool(reverse))


def operand_types(equation: JaxprEqn) -> list[Any]:
    return [v.aval for v in equation.invars]


def result_types(equation: JaxprEqn) -> list[Any]:
    return [v.aval for v in equation.outvars]


def result_type(equation: JaxprEqn) -> Any:
    """That of its first result."""
    return equation.outvars[0].aval


def all_types(equation: JaxprEqn) -> list[Any]:
    return [*operand_types(equation), *result_types(equation)]


def has_own_rule(equation: JaxprEqn) -> bool:
    return name_of(equation) in _WITH_RULES


def policy_of(checkpoint: JaxprEqn) -> Any:
    return getattr(checkpoint.params.get("_prim"), "params", checkpoint.params)["policy"]


def file_of(program: Any) -> str:
    """The file of the function that was traced to this program."""
    return program.jaxpr.debug_info.func_filename or ""


def only_restates_derivative(equation: JaxprEqn) -> bool:
    """Whether its rule is one that JAX has only to keep less, and so can be dropped."""
    program = called_program(equation)
    name = program.jaxpr.debug_info.func_name
    return is_from_jax(file_of(program)) and name in ("_softmax", "_logsumexp_impl")


def is_reverse_only(equation: JaxprEqn) -> bool:
    return name_of(equation) == "custom_vjp_call"


def closed_over_count(equation: JaxprEqn) -> int:
    """How many of a custom function's first operands its rule doesn't know of."""
    if "_prim" not in equation.params:
        return equation.params["num_consts"]
    first, *_ = equation.params["_prim"].in_avals
    return len(first) if isinstance(first, list) else 0


def called_program(equation: JaxprEqn) -> Any:
    """The closed jaxpr that gives an equation's values, if it is only a call."""
    names = (_CALLS | _WITH_RULES).get(name_of(equation), ())
    if names and "_prim" in equation.params:
        return _upgraded_program(equation)
    program = next((equation.params[name] for name in names if name in equation.params), None)
    return program and (program if hasattr(program, "consts") else ClosedJaxpr(program, ()))


def expansion_of(equation: JaxprEqn) -> Callable[..., Any] | None:
    """What gives the values of one of JAX's own "hijax" primitives, as of its `searchsorted`."""
    call = equation.params.get("_prim")
    is_known = type(call).__module__.startswith("jax.") and name_of(equation) == "SearchSorted"
    return getattr(call, "expand", None) if is_known else None


def branch_for_gpus(equation: JaxprEqn) -> Any:
    """The branch that a `platform_dependent` takes on a GPU, if it takes the same on a CPU."""
    platforms = equation.params.get("branches_platforms") or ()
    taken = [n for n, own in enumerate(platforms) if own is None or {"cpu", "cuda", "gpu"} & {*own}]
    return equation.params["branches"][taken[0]] if taken and platforms[taken[0]] is None else None


def with_inner_program(equation: JaxprEqn, rewrite: Callable[[Any], Any]) -> JaxprEqn:
    """Rewrites what a `jit` calls. A function with a derivative of its own is left alone."""
    if equation.primitive.name != "jit":
        return equation
    return equation.replace(params=equation.params | {"jaxpr": rewrite(equation.params["jaxpr"])})


def holds_programs(equation: JaxprEqn) -> bool:
    """Whether it holds programs that `with_programs` can exchange."""
    return equation.primitive.name in _HOLDERS or name_of(equation) == "remat2"


def with_programs(equation: JaxprEqn, rewrite: Callable[[Any], Any]) -> JaxprEqn:
    """Rewrites each jaxpr that it holds. If none changes, this is the same equation."""
    parameters, changed = equation.params, {}
    with equation.ctx.manager:
        if "_prim" in parameters and holds_programs(equation):
            call = parameters["_prim"]
            if (new := with_jaxpr(call.jaxpr, rewrite)) is not call.jaxpr:
                changed["_prim"] = type(call)(**call.params | {"jaxpr": new})
        for name in filter(parameters.__contains__, _HOLDERS.get(equation.primitive.name, ())):
            old = parameters[name]
            task = functools.partial(
                jax.tree.map, lambda program: with_jaxpr(program, rewrite), old
            )
            new = _on_shards(parameters, task) if equation.primitive.name == "shard_map" else task()
            if any(map(operator.is_not, jax.tree.leaves(new), jax.tree.leaves(old))):
                changed[name] = new
    return equation.replace(params=parameters | changed) if changed else equation


def with_jaxpr(program: Any, rewrite: Callable[[Any], Any]) -> Any:
    """Rewrites a program that may be closed. In later releases, a jaxpr holds its constants."""
    old = getattr(program, "jaxpr", program)
    new = rewrite(old)
    return program if new is old else new if old is program else ClosedJaxpr(new, program.consts)


def _on_shards(parameters: dict[str, Any], task: Callable[[], Any]) -> Any:
    """Does a task in the context that a `shard_map` gives its function."""
    results = []
    mapped = jax.shard_map(
        lambda: results.append(task()),
        mesh=parameters["mesh"],
        in_specs=(),
        out_specs=None,
        axis_names=parameters["newly_manual_axes"],
        check_vma=parameters["check_vma"],
    )
    jax.make_jaxpr(mapped)()
    return results[0]


def with_rules(
    equation: JaxprEqn,
    rewrite: Callable[[Any, int], Any],
    wrap: Callable[[Callable[..., Any]], Callable[..., Any]],
) -> JaxprEqn:
    """Has a custom derivative's rules rewritten, when JAX comes to trace them.

    `rewrite` takes a jaxpr, and how many of its last operands are tangents. `wrap` takes a
    `custom_vjp`'s backward function.
    """
    parameters = dict(equation.params)
    name = "fwd_jaxpr_thunk" if is_reverse_only(equation) else "jvp_jaxpr_fun"
    thunk, backward = parameters[name], parameters.get("bwd")
    rewrite_once = functools.cache(rewrite)

    def rewritten(*flags: bool) -> tuple[Any, ...]:
        jaxpr, *rest = thunk.call_wrapped(*flags)  # each time, since JAX needs its side effects
        return rewrite_once(jaxpr, 0 if backward else flags.count(False)), *rest

    parameters[name] = linear_util.wrap_init(rewritten, debug_info=thunk.debug_info)
    if backward and not hasattr(backward.f, "call_with_accums"):
        function = wrap(backward.call_wrapped)
        parameters["bwd"] = linear_util.wrap_init(function, debug_info=backward.debug_info)
    return equation.replace(params=parameters)


def pruned(jaxpr: Any) -> Any:
    """Drops what no result needs, at any depth."""
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


def when_pruned(primitive: Any, rewrite: Callable[[JaxprEqn, list[bool]], JaxprEqn]) -> None:
    """Has JAX rewrite the equations of a pure primitive, once it knows which results are used."""

    def rule(is_used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
        equation = next(argument for argument in rest if isinstance(argument, JaxprEqn))
        is_live = any(is_used)
        return [is_live] * len(equation.invars), rewrite(equation, is_used) if is_live else None

    # JAX changes how it calls these rules, and a fault in one would stop the user's program.
    if jax.__version_info__ < (0, 13):
        partial_eval.dce_rules[primitive] = rule


def operands_for(jaxpr: Any, result: int) -> list[bool]:
    """Which of its operands one result needs, at any depth."""
    return partial_eval.dce_jaxpr(jaxpr, [n == result for n in range(len(jaxpr.outvars))])[1]


def with_results(equation: JaxprEqn, is_used: Sequence[bool]) -> JaxprEqn:
    """Prunes a scan to the results that are used. If none is, it stays as it is."""
    operands = list(dict.fromkeys(v for v in equation.invars if not isinstance(v, Literal)))
    results = list(itertools.compress(equation.outvars, is_used))
    try:
        body = scan_of(equation).body.jaxpr
        alone = pruned(body.replace(invars=operands, outvars=results, eqns=[equation]))
    except Exception:  # Whatever reads the scan next meets the same fault, and reports it.
        return equation
    return next(iter(alone.eqns), equation)


def transformations_of(equation: JaxprEqn) -> set[str]:
    """The transformations that made an equation, such as "jvp" and "transpose"."""
    stack = equation.source_info.name_stack.stack
    return {scope.name for scope in stack if type(scope).__name__ == "Transform"}


def has_device_of_its_own(equation: JaxprEqn) -> bool:
    return getattr(equation.ctx, "compute_type", None) not in (None, "device")


def has_partitionable_keys(equation: JaxprEqn) -> bool:
    """Which of threefry's two streams it draws, as was set where it was traced."""
    with equation.ctx.manager:
        return bool(jax.threefry_partitionable.value)


def must_keep_its_place(equation: JaxprEqn) -> bool:
    return bool(equation.effects) or any(equation.params.get("donated_invars", ()))


def is_pick(equation: JaxprEqn) -> bool:
    """Whether it is `array[rows, columns]`, for two vectors of indices."""
    if equation.primitive.name != "gather":
        return False
    parameters, (array, indices) = equation.params, operand_types(equation)
    numbers = jax.lax.GatherDimensionNumbers(tuple(range(1, array.ndim - 1)), (0, 1), (0, 1))
    return (
        indices.ndim == 2
        and parameters["dimension_numbers"] == numbers
        and tuple(parameters["slice_sizes"]) == (1, 1, *array.shape[2:])
        and parameters["mode"] == jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS
    )


def experimental_lstm_of(equation: JaxprEqn) -> tuple[dict[str, Any], list[int]] | None:
    """The options of a call of `jax.experimental.rnn.lstm`, and which results it still has."""
    jaxpr = called_program(equation).jaxpr if is_reverse_only(equation) else None
    if jaxpr is None or [inner.primitive.name for inner in jaxpr.eqns] != ["rnn_fwd"]:
        return None
    (call,) = jaxpr.eqns
    if (
        "_prim" in equation.params
        or equation.params["bwd"].debug_info.func_name != "lstm_bwd"
        or call.invars != jaxpr.invars
    ):
        return None
    return call.params, list(map(call.outvars.index, jaxpr.outvars))


def as_written(calls: Sequence[JaxprEqn]) -> contextlib.AbstractContextManager[Any]:
    """Gives new equations the line and the scopes of these calls, each inside the one before."""
    stacks = (call.source_info.name_stack for call in calls)
    scopes = sum(stacks, source_info_util.current_name_stack())
    traceback = nearest_users(calls).source_info.traceback
    return source_info_util.user_context(traceback, name_stack=scopes)


def inner_programs(equation: JaxprEqn) -> Iterator[Any]:
    """The jaxprs that it holds."""
    if "_prim" not in equation.params:
        return jaxprs_in_params(equation.params)
    program = _upgraded_program(equation)
    return jaxprs_in_params({"jaxpr": program} if program else equation.params["_prim"].params)


def all_equations(jaxpr: Any) -> Iterator[JaxprEqn]:
    """Yields a jaxpr's equations, at any depth."""
    for equation in jaxpr.eqns:
        yield equation
        yield from inner_equations(equation)


def inner_equations(equation: JaxprEqn) -> Iterator[JaxprEqn]:
    """The equations of the programs that it holds, at any depth."""
    for jaxpr in inner_programs(equation):
        yield from all_equations(jaxpr)


def evaluate(equation: JaxprEqn, *operands: Any) -> list[Any]:
    with equation.ctx.manager:
        parameters = equation.primitive.get_bind_params(equation.params)
        results = equation.primitive.bind(*operands, **parameters)
    return list(results) if equation.primitive.multiple_results else [results]


def interpret(
    program: Any,
    operands: Sequence[Any],
    apply: Callable[[JaxprEqn, list[Any]], Sequence[Any]],
    constant: Callable[[Any, Any], Any],
) -> list[Any]:
    """A closed jaxpr's results, where `apply` gives those of each equation that they need."""
    jaxpr = program.jaxpr
    values = dict(zip(jaxpr.invars, operands, strict=True))
    constants = dict(zip(jaxpr.constvars, program.consts, strict=True))

    def read(atom: Any) -> Any:
        if isinstance(atom, Literal):
            return constant(atom.val, atom.aval)
        return constant(constants[atom], atom.aval) if atom in constants else values[atom]

    for equation in live_equations(jaxpr.eqns, jaxpr.outvars):
        results = apply(equation, list(map(read, equation.invars)))
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def live_equations(equations: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    """The equations that `results` need, or that have effects, in order."""
    needed, live = set(map(id, results)), []
    for equation in reversed(equations):
        if equation.effects or not needed.isdisjoint(map(id, equation.outvars)):
            needed.update(map(id, equation.invars))
            live.append(equation)
    return live[::-1]


def scopes_of(equation: JaxprEqn) -> list[str]:
    """The names of the scopes and transformations around it, outermost first."""
    return [scope.name for scope in equation.source_info.name_stack.stack]


def is_float(aval: Any) -> bool:
    return jax.dtypes.issubdtype(aval.dtype, jax.numpy.inexact)
