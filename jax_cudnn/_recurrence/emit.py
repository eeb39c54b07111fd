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
  static constexpr int kInputGates = {cell.input_gates:d};
  static int SumOfGate(int k, int n) {{ return {sums_of_gates}; }}
  static bool HasOwnGradient(int k) {{ return {has_own_gradient}; }}
  static bool ReadsState(int n) {{ return {reads_state}; }}
  static float AfterReset(int n) {{ return {after_reset}; }}
  using Sums = float[kSums];
  using State = float[kStates];

  static float Operand(int k, const Sums& sums, const State& old) {{
{operands}
    return old[0];
  }}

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

  // Adds what reaches the sums and the old states by way of a later product's operand.
  static void TransposeOperand(int k, const Slopes& slopes, float doperand, Sums& dsums,
                               State& dold) {{
{transpose_operands}
  }}
}};
"""


@functools.lru_cache(maxsize=256)
def emit_cell(cell: Cell) -> str:
    """Raises `UnsupportedError` for a step that holds anything but pointwise float32 work."""
    kept = [*_elements("sums", cell.sum_count), *_elements("old", cell.state_count)]
    (step, *operands), backward = cell.programs, _Writer()

    def forward(program: Any, starts: Sequence[str]) -> list[str]:
        writer = _Writer()
        results = writer.inline(program, list(map(_Value, kept)))
        return writer.early + [f"{a} {b.code};" for a, b in zip(starts, results, strict=True)]

    def transpose(program: Any, cotangents: Sequence[str], is_added: bool) -> list[str]:
        arriving = [_Value(each, is_late=True) for each in cotangents]
        gradients = backward.inline(_pullback(program), [*map(_Value, kept), *arriving])
        for target, value in zip(kept, gradients, strict=True):
            if value.is_late or not is_added:
                backward.late.append(f"d{target} {'+' * is_added}= {backward.read_late(value)};")
        statements, backward.late = backward.late, []
        return statements

    of_step = transpose(step, _elements("dstate", cell.state_count), is_added=False)
    of_operands = [transpose(each, ["doperand"], is_added=True) for each in operands]
    slopes = backward.slopes.items()
    return _TEMPLATE.format(
        cell=cell,
        sums_of_gates=_table([f"({_table(map(int, each.sums))})" for each in cell.products], "k"),
        has_own_gradient=_table(map(int, cell.has_own_gradient), "k"),
        reads_state=_table(map(int, cell.reads_state)),
        after_reset=_table(primitives.constant(each, "float") for each in cell.after_reset),
        operands=_by_product(forward(each, ["return"]) for each in operands),
        step=_lines(forward(step, [f"{each} =" for each in _elements("state", cell.state_count)])),
        fields=_lines(f"{value.type} {name};" for value, name in slopes),
        linearize=_lines(
            [*backward.early, *(f"slopes.{name} = ComputeNow({v.code});" for v, name in slopes)]
        ),
        transpose=_lines(of_step),
        transpose_operands=_by_product(of_operands),
    )


def _pullback(program: Any) -> Any:
    """From a program's operands and its results' gradients, to its operands' gradients."""

    def pull_back(operands: Sequence[jax.Array], cotangents: Sequence[jax.Array]) -> Any:
        return jax.vjp(jaxpr_as_fun(with_exact_slopes(program)), *operands)[1](list(cotangents))

    return trace_on_scalars(pull_back, len(program.in_avals), len(program.out_avals))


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


def _table(entries: Iterable[Any], index: str = "n") -> str:
    """An expression for `entries[index]`."""
    *others, last = entries
    return "".join(f"{index} == {n} ? {each} : " for n, each in enumerate(others)) + str(last)


def _by_product(bodies: Iterable[Sequence[str]]) -> str:
    """A branch for each product after the first."""
    return _lines(
        line
        for k, body in enumerate(bodies, start=1)
        for line in (f"if (k == {k}) {{", *(f"  {each}" for each in body), "}")
    )


def _lines(statements: Iterable[str]) -> str:
    return "\n".join(f"    {each}" for each in statements)
