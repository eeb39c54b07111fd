"""Writes a unit's step and its transpose as C++, with only names that are made here."""

import collections
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn

from jax_cudnn._jax import jaxprs
from jax_cudnn._recurrence.codegen import primitives
from jax_cudnn._tiled import operations
from jax_cudnn._tiled.step import Flow, Step
from jax_cudnn._transforms.derivatives import only

TYPES = {
    "bool": "bool",
    "int32": "int",
    "float16": "Half",
    "bfloat16": "BFloat16",
    "float32": "float",
    "complex64": "Complex",
}
_MOVES = primitives.IDENTITIES | {"broadcast_in_dim", "reshape", "squeeze", "stop_gradient"}
_GIVEN = "const Constants& constants, const States& old, const Inputs& inputs"


def type_of(aval: Any) -> str:
    return TYPES[operations.working_dtype(aval).name]


@functools.lru_cache(maxsize=256)
def forward_function(step: Step) -> str:
    writer, count = _Writer(step), step.state_count
    results = writer.inline(step.program, _operands(step))
    writer.assign("next", results[:count], step.program.out_avals[:count])
    writer.assign("outputs", results[count:], step.output_types)
    return writer.function("States", f"Forward({_GIVEN}, Outputs& outputs)")


@functools.lru_cache(maxsize=256)
def backward_functions(step: Step, flow: Flow) -> str:
    """Raises `UnsupportedError` if a slope needs an operation that no kernel has."""
    states_only = step.with_outputs((False,) * len(step.output_types))
    advance, types = _Writer(step), step.split(step.program.in_avals)
    advance.assign("next", advance.inline(states_only.program, _operands(step)), types[1])

    constants, states, inputs = map(only, map(tuple, step.split(flow.operands)), types)
    given = *_fields("dnew", states), *_fields("doutputs", only(flow.outputs, step.output_types))
    program = step.pullback(flow)
    # The kernel already holds the new states.
    known = dict(zip(map(id, program.jaxpr.outvars), _fields("now", types[1]), strict=False))
    back = _Writer(step, known)
    gradients = back.inline(program, [*_operands(step), *given])[step.state_count :]
    parts = jaxprs.split_operands(gradients, len(constants), len(states))
    totals = zip(_fields("dconstants", constants), parts[0], strict=True)
    sums = [_Value(f"{total.code} + {term.code}", total.is_row) for total, term in totals]
    back.assign("dconstants", sums, constants)
    back.assign("next", parts[1], states)
    back.assign("dinputs", parts[2], inputs)
    signature = (
        "Backward(const Constants& constants, const States& old, const States& now, "
        "const Inputs& inputs, const StateGradients& dnew, const OutputGradients& doutputs, "
        "ConstantGradients& dconstants, InputGradients& dinputs)"
    )
    first = advance.function("States", f"Advance({_GIVEN})")
    return first + back.function("StateGradients", signature)


def struct(name: str, types: Sequence[Any], arrays: Iterable[str]) -> str:
    """A list of values, which hands each to a function together with its `Array`."""
    # Turning a loaded byte into a `bool` would wait for the load, which is meant to run ahead.
    kinds = (type_of(aval).replace("bool", "int") for aval in types)
    counts = ("kHeld" if aval.shape else "1" for aval in types)
    fields = map("{} v{}[{}];".format, kinds, itertools.count(), counts)
    calls = (f"  f({array}(), v{n});" for n, array in enumerate(arrays))
    lines = f"static constexpr int kCount = {len(types)};", *fields, "void Each(auto f) {", *calls
    return f"  struct {name} {{\n{_indented([*lines, '}'])}  }};\n"


class _Value(NamedTuple):
    code: str
    is_row: bool = False  # whether the code holds the index `r`


def _fields(name: str, types: Sequence[Any]) -> list[_Value]:
    return [
        _Value(f"{name}.v{n}[{'r' if aval.shape else 0}]", bool(aval.shape))
        for n, aval in enumerate(types)
    ]


def _operands(step: Step) -> list[_Value]:
    lists = zip(("constants", "old", "inputs"), step.split(step.program.in_avals), strict=True)
    return [value for name, types in lists for value in _fields(name, types)]


class _Writer:
    def __init__(self, step: Step, known: dict[int, _Value] | None = None) -> None:
        self._known, self._lines, self._values = known or {}, list[str](), dict[str, _Value]()
        self._has_quick_exp = _only_scales_by_exp(step)

    def inline(self, program: Any, operands: Sequence[_Value]) -> list[_Value]:
        return jaxprs.interpret(program, operands, self._equation, _constant)

    def assign(self, name: str, values: Sequence[_Value], types: Sequence[Any]) -> None:
        for field, value in zip(_fields(name, types), values, strict=True):
            self._state(f"{field.code} = {value.code};", field.is_row)

    def function(self, result: str, signature: str) -> str:
        body = _indented([f"{result} next;", *self._lines, "return next;"])
        return f"  static {result} {signature} {{\n{body}  }}\n"

    def _state(self, statement: str, is_row: bool) -> None:
        loop = "#pragma unroll", f"for (int r = 0; r < kHeld; ++r) {statement}"
        self._lines += loop if is_row else [statement]

    def _equation(self, equation: JaxprEqn, operands: list[_Value]) -> Sequence[_Value]:
        name, (result, *_) = jaxprs.name_of(equation), equation.outvars
        if len(equation.outvars) == 1 and id(result) in self._known:
            return [self._known[id(result)]]
        if called := jaxprs.called_program(equation):
            return self.inline(called, operands)
        if name in _MOVES or (name == "reduce_sum" and not equation.params["axes"]):
            return operands
        kind, codes = type_of(result.aval), [operand.code for operand in operands]
        if name == "reduce_sum":
            return [self._named(kind, f"SumOverRow([&](int r) {{ return {codes[0]}; }})", False)]
        is_row, form = any(v.is_row for v in operands), operations.operation_of(equation).form
        if is_row and name == "exp" and self._has_quick_exp:
            form = form.replace("kIsExact", "false")
        return [self._named(kind, form.format(*codes), is_row)]

    def _named(self, kind: str, expression: str, is_row: bool) -> _Value:
        if (code := f"{kind}({expression})") not in self._values:
            name = f"t{len(self._values)}"
            self._values[code] = value = _Value(name + "[r]" * is_row, is_row)
            self._lines.append(f"{kind} {name}{'[kHeld]' * is_row};")
            self._state(f"{value.code} = {code};", is_row)
        return self._values[code]


def _only_scales_by_exp(step: Step) -> bool:
    """Whether each row's exponential is only a factor, so that flushing a tiny one is harmless."""
    jaxpr, readers = step.program.jaxpr, collections.defaultdict[int, set[str]](set)
    for equation in jaxpr.eqns:
        for operand in equation.invars:
            readers[id(operand)].add(jaxprs.name_of(equation))
    results = (e.outvars[0] for e in jaxpr.eqns if jaxprs.name_of(e) == "exp")
    return all(readers[id(v)] <= {"mul", "select_n"} for v in results if v.aval.shape)


def _constant(value: Any, aval: Any) -> _Value:
    if (kind := type_of(aval)) != "Complex":
        return _Value(primitives.constant(value, kind))
    parts = (primitives.constant(part(value), "float") for part in (np.real, np.imag))
    return _Value(f"Complex{{{', '.join(parts)}}}")


def _indented(lines: Iterable[str]) -> str:
    return "".join(f"{'' if line.startswith('#') else '    '}{line}\n" for line in lines)
