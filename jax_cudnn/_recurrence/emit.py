"""Writes a cell's step, and the two halves of its transpose, as plain C++.

The code holds only names that are made here. It calls the functions of `kernels/cell_math.cuh`.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Literal, jaxpr_as_fun

from jax_cudnn._recurrence import primitives
from jax_cudnn._recurrence.cell import Cell, trace_on_scalars
from jax_cudnn._recurrence.slopes import with_exact_slopes

_TEMPLATE = """\
struct Cell {{
  static constexpr int kSums = {cell.sum_count}, kStates = {cell.state_count};
  static constexpr int kInputGates = {cell.input_gates:d}, kRecurrentGates = {recurrent_gates};
  static constexpr bool kProductsDiffer = {cell.products_differ:d};
  static int SumOfRecurrentGate(int n) {{ return {recurrent_sums}; }}
  static bool ReadsState(int n) {{ return {reads_state}; }}
  static float AfterReset(int n) {{ return {after_reset}; }}
  using Sums = float[kSums];
  using State = float[kStates];

  static void Step(const Sums& sums, const State& old, State& state) {{
{step}
  }}

  // The part of the backward step that needs only kept values, so it can run while a thread waits.
  struct Slopes {{
{fields}
  }};
  static void Linearize(const Sums& sums, const State& old, Slopes& slopes) {{
{linearize}
  }}

  static void Transpose(const Slopes& slopes, const State& dstate, Sums& dsums, State& dold) {{
{transpose}
  }}
}};
"""


@functools.lru_cache(maxsize=256)
def emit_cell(cell: Cell) -> str:
    """Raises `UnsupportedError` for a step that holds anything but pointwise float32 work."""
    kept = [*_elements("sums", cell.sum_count), *_elements("old", cell.state_count)]
    forward, backward = _Writer(), _Writer()
    states = forward.inline(cell.program, [_Value(each) for each in kept])
    for target, value in zip(_elements("state", cell.state_count), states, strict=True):
        forward.early.append(f"{target} = {value.code};")

    dstate = [_Value(each, is_late=True) for each in _elements("dstate", cell.state_count)]
    gradients = backward.inline(_pullback(cell), [*map(_Value, kept), *dstate])
    for target, value in zip(kept, gradients, strict=True):
        backward.late.append(f"d{target} = {backward.read_late(value)};")
    slopes = backward.slopes.items()
    return _TEMPLATE.format(
        cell=cell,
        recurrent_gates=len(cell.recurrent_sums),
        recurrent_sums=_table([f"{each:d}" for each in cell.recurrent_sums]),
        reads_state=_table([f"{each:d}" for each in cell.reads_state]),
        after_reset=_table([primitives.constant(each, "float") for each in cell.after_reset]),
        step=_lines(forward.early),
        fields=_lines(f"{value.type} {name};" for value, name in slopes),
        linearize=_lines(
            [*backward.early, *(f"slopes.{name} = ComputeNow({v.code});" for v, name in slopes)]
        ),
        transpose=_lines(backward.late),
    )


def _pullback(cell: Cell) -> Any:
    """From the sums, the old states and the new ones' gradients, to those of the first two."""

    def pull_back(kept: Sequence[jax.Array], dstate: Sequence[jax.Array]) -> Any:
        return jax.vjp(jaxpr_as_fun(with_exact_slopes(cell.program)), *kept)[1](list(dstate))

    return trace_on_scalars(pull_back, cell.sum_count + cell.state_count, cell.state_count)


class _Value(NamedTuple):
    code: str
    type: str = "float"
    is_constant: bool = False
    is_late: bool = False  # whether it needs the arriving gradient
    factor: "_Value | None" = None  # an early one that a late `code` is yet to be multiplied by


class _Writer:
    """Turns operations into statements, and sorts them by whether they must wait."""

    def __init__(self) -> None:
        self.early: list[str] = []
        self.late: list[str] = []
        self.slopes: dict[_Value, str] = {}  # the early values that late statements read

    def inline(self, program: Any, operands: Sequence[_Value]) -> list[_Value]:
        """Writes a closed jaxpr, and returns its results."""
        jaxpr = program.jaxpr
        values = dict(zip(jaxpr.invars, operands, strict=True))
        for variable, value in zip(jaxpr.constvars, program.consts, strict=True):
            values[variable] = _constant(value, variable.aval)

        def read(atom: Any) -> _Value:
            return _constant(atom.val, atom.aval) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            arguments = list(map(read, equation.invars))
            if called := primitives.called_program(equation):
                results = self.inline(called, arguments)
            else:
                results = [self._operation(equation, arguments)]
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def read_late(self, value: _Value) -> str:
        if value.factor:
            return f"({value.code} * {self.read_late(value.factor)})"
        if value.is_late or value.is_constant:
            return value.code
        return f"slopes.{self.slopes.setdefault(value, f's{len(self.slopes)}')}"

    def _operation(self, equation: JaxprEqn, arguments: Sequence[_Value]) -> _Value:
        form, kind = primitives.form_of(equation), primitives.type_of(equation.outvars[0].aval)
        if not any(each.is_late for each in arguments):
            return self._early(form, kind, arguments)
        if folded := self._fold(form, arguments):
            return folded
        name = f"d{len(self.late)}"
        self.late.append(f"const {kind} {name} = {form.format(*map(self.read_late, arguments))};")
        return _Value(name, kind, is_late=True)

    def _early(self, form: str, kind: str, arguments: Sequence[_Value]) -> _Value:
        code = form.format(*(each.code for each in arguments))
        if all(each.is_constant for each in arguments) and len(code) < 200:
            return _Value(f"static_cast<{kind}>({code})", kind, is_constant=True)
        name = f"v{len(self.early)}"
        self.early.append(f"const {kind} {name} = {code};")
        return _Value(name, kind)

    def _fold(self, form: str, arguments: Sequence[_Value]) -> _Value | None:
        """Gathers all that multiplies one gradient into a single slope, which spares registers."""
        late = [each for each in arguments if each.is_late]
        is_linear = form in primitives.SUMS and len(late) == len(arguments)
        is_scaling = form == primitives.PRODUCT and len(late) == 1
        if not (is_linear or is_scaling) or len({(each.code, each.type) for each in late}) > 1:
            return None
        one = _Value("1.f", is_constant=True)
        factors = [(each.factor or one) if each.is_late else each for each in arguments]
        return late[0]._replace(factor=self._early(form, "float", factors))


def _constant(value: Any, aval: Any) -> _Value:
    kind = primitives.type_of(aval)
    return _Value(primitives.constant(value, kind), kind, is_constant=True)


def _elements(array: str, count: int) -> list[str]:
    return [f"{array}[{n}]" for n in range(count)]


def _table(entries: Sequence[str]) -> str:
    """An expression for `entries[n]`."""
    return "".join(f"n == {n} ? {each} : " for n, each in enumerate(entries[:-1])) + entries[-1]


def _lines(statements: Iterable[str]) -> str:
    return "\n".join(f"    {each}" for each in statements)
