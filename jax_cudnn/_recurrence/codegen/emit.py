"""Writes a cell's step, and its transpose in three parts, as plain C++.

The code holds only names that are made here. It calls the functions of `cell_math.cuh`.
"""

import enum
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from jax_cudnn._jax import jaxprs
from jax_cudnn._recurrence.cell import Cell, Point, Stage, trace_on_scalars
from jax_cudnn._recurrence.codegen import primitives
from jax_cudnn._recurrence.codegen.slopes import with_exact_slopes

_TEMPLATE = """\
struct Cell {{
  static constexpr int kSums = {cell.sum_count}, kTotals = {cell.total_count};
  static constexpr int kStates = {cell.state_count}, kOutputs = {cell.output_count:d};
  static constexpr int kInputGates = {cell.input_gates:d}, kScalars = {cell.scalar_count:d};
  static constexpr int kConstants = {cell.constant_count:d}, kStages = {stage_count};
  static constexpr bool kIsExact = {cell.is_exact:d};
  // Whether `TransposeFirst` adds to more than the old states.
  static constexpr bool kFinishesLate = {finishes_late:d};
  static constexpr Stage StageAt(int s) {{ return {stages}; }}
  static int SumOf(int s, int n) {{ return {sums_of_stages}; }}
  static float AfterReset(int n) {{ return {after_reset}; }}

  struct Point {{
    float {point};
  }};
  struct Stepped {{
    float {stepped};
  }};

  // A stage's operands need only the sums of earlier ones. The compiler drops what isn't used.
  static Stepped Step(const Point& at) {{
    Stepped to = {{}};
{step}
    return to;
  }}

  // The part of the backward step that needs only kept values, so it can run while a thread waits.
  struct Slopes {{
{slopes}
  }};
  static void Linearize(const Point& at, Slopes& slopes) {{
{linearize}
  }}

  // All but what comes by way of the first stage's operands, whose gradients arrive last.
  struct Held {{
{held}
  }};
  static Point Transpose(const Slopes& slopes, const Stepped& dto, Held& held) {{
    Point dat = {{}};
{transpose}
    return dat;
  }}

  static void TransposeFirst(const Held& held, const Stepped& dto, Point& dat) {{
{transpose_first}
  }}
}};
"""


class Emitted(NamedTuple):
    source: str
    reads_sum: tuple[bool, ...]  # which sums the backward pass needs
    reads_state: tuple[bool, ...]  # and which old states
    keeps_state: tuple[bool, ...]  # those, and the ones that a matrix's gradient needs
    starts_without_sums: bool  # whether the first stage's operands need none


@functools.lru_cache(maxsize=256)
def emit_cell(cell: Cell) -> Emitted:
    """Writes a cell as C++. Raises `UnsupportedError` if its step is not all pointwise work."""
    point, stepped = cell.layouts()
    at, to = _elements("at", point), _elements("to", stepped)
    forward, backward = _Writer(folds=False), _Writer(folds=not cell.is_exact)
    results = forward.inline(cell.program, list(map(_Value, at)))
    step = [f"{target} = {value.code};" for target, value in zip(to, results, strict=True)]

    first = cell.stages[0].operand_count if cell.stages else 0
    arriving = [
        _Value(f"d{element}", phase=_Phase.FIRST if n < first else _Phase.TRANSPOSE)
        for n, element in enumerate(to)
    ]
    gradients = backward.inline(_pullback(cell.program), [*map(_Value, at), *arriving])
    for target, value in zip(at, gradients, strict=True):
        backward.assign(f"d{target}", value)
    linearize, transpose, transpose_first = map(backward.body, _Phase)
    reads_sum = tuple(f"at.sums[{n}]" in linearize for n in point.sums)
    reads_state = tuple(f"at.old[{n}]" in linearize for n in point.old)
    keeps_state = tuple(map(operator.or_, reads_state, _read_by(cell, cell.multiplied).old))
    at_first = _read_by(cell, lambda point: cell.stepped(point).operands[:1])
    pairs = zip(at, gradients, strict=True)
    source = _TEMPLATE.format(
        cell=cell,
        stage_count=len(cell.stages),
        finishes_late=any(v.phase == _Phase.FIRST and ".old[" not in name for name, v in pairs),
        stages=_table(_stages(cell, stepped.operands) or ["Stage{}"], "s"),
        sums_of_stages=_table([f"({_table(map(int, stage.sums))})" for stage in cell.stages], "s"),
        after_reset=_table(primitives.constant(initial, "float") for initial in cell.after_reset),
        point=_arrays(point),
        stepped=_arrays(stepped),
        step=_lines([*forward.statements[_Phase.LINEARIZE], *step]),
        slopes=backward.fields(_Phase.LINEARIZE),
        linearize=linearize,
        held=backward.fields(_Phase.TRANSPOSE),
        transpose=transpose,
        transpose_first=transpose_first,
    )
    return Emitted(source, reads_sum, reads_state, keeps_state, not any(at_first.sums))


def _read_by(cell: Cell, function: Callable[[Point], Any]) -> Point:
    """For each value of a point, whether the function's results depend on it."""
    point = cell.layouts()[0]
    jaxpr = trace_on_scalars(function, point).jaxpr
    live = jaxprs.live_equations(jaxpr.eqns, jaxpr.outvars)
    read = {*map(id, jaxpr.outvars), *(id(v) for equation in live for v in equation.invars)}
    return jax.tree.unflatten(jax.tree.structure(point), [id(v) in read for v in jaxpr.invars])


def _pullback(program: Any) -> Any:
    """Traces a program's VJP, which takes its operands and its results' cotangents."""

    def pull_back(operands: Sequence[jax.Array], cotangents: Sequence[jax.Array]) -> Any:
        return jax.vjp(jaxpr_as_fun(with_exact_slopes(program)), *operands)[1](list(cotangents))

    return trace_on_scalars(pull_back, list(program.in_avals), list(program.out_avals))


class _Phase(enum.IntEnum):
    """The function of the backward step in which a value can first be found."""

    LINEARIZE = 0
    TRANSPOSE = 1
    FIRST = 2


class _Value(NamedTuple):
    """`code * factor + addend`. Those two, of earlier phases, are applied when it is read."""

    code: str
    type: str = "float"
    phase: _Phase = _Phase.LINEARIZE
    is_constant: bool = False
    factor: "_Value | None" = None
    addend: "_Value | None" = None


class _Writer:
    """Turns operations into statements, and sorts them by what they must wait for.

    With `folds` it multiplies a gradient's factors first, though their product may overflow.
    """

    def __init__(self, folds: bool) -> None:
        self._folds = folds
        self.statements: list[list[str]] = [[] for _ in _Phase]
        self._passed: list[dict[_Value, str]] = [{} for _ in _Phase]  # from a phase to the next
        self._names: dict[tuple[_Phase, str], str] = {}  # by expression

    def inline(self, program: Any, operands: Sequence[_Value]) -> list[_Value]:
        """Writes a closed jaxpr, and returns its results."""
        return jaxprs.interpret(program, operands, self._equation, _constant)

    def assign(self, target: str, value: _Value) -> None:
        is_first = value.phase == _Phase.FIRST
        before = value.addend if is_first else value
        code = self._read(before, _Phase.TRANSPOSE) if before else "-0.f"
        self.statements[_Phase.TRANSPOSE].append(f"{target} = {code};")
        if is_first:
            code = self._read(value._replace(addend=None), _Phase.FIRST)
            self.statements[_Phase.FIRST].append(f"{target} += {code};")

    def fields(self, phase: _Phase) -> str:
        return _lines(f"{value.type} {name};" for value, name in self._passed[phase].items())

    def body(self, phase: _Phase) -> str:
        form = "slopes.{} = ComputeNow({});" if phase == _Phase.LINEARIZE else "held.{} = {};"
        stores = (form.format(name, value.code) for value, name in self._passed[phase].items())
        return _lines([*self.statements[phase], *stores])

    def _read(self, value: _Value, phase: _Phase) -> str:
        if value.is_constant:
            return value.code
        if value.phase < phase:
            source = _Phase(phase - 1)
            passed, code = self._passed[source], self._read(value, source)
            name = passed.setdefault(_Value(code, value.type), f"s{len(passed)}")
            return f"{'slopes' if source == _Phase.LINEARIZE else 'held'}.{name}"
        code = f"({value.code} * {self._read(value.factor, phase)})" if value.factor else value.code
        return f"({code} + {self._read(value.addend, phase)})" if value.addend else code

    def _equation(self, equation: JaxprEqn, arguments: list[_Value]) -> Sequence[_Value]:
        if called := jaxprs.called_program(equation):
            return self.inline(called, arguments)
        result = jaxprs.result_types(equation)[0]
        is_plain = equation.primitive.name in primitives.IDENTITIES | {"broadcast_in_dim"}
        if is_plain and result.shape == ():
            return arguments
        form, kind = primitives.operation_of(equation).form, primitives.type_of(result)
        return [self._fold(form, arguments) or self._write(form, kind, arguments)]

    def _write(self, form: str, kind: str, arguments: Sequence[_Value]) -> _Value:
        phase = max(argument.phase for argument in arguments)
        code = f"static_cast<{kind}>({form.format(*(self._read(a, phase) for a in arguments))})"
        if all(argument.is_constant for argument in arguments) and len(code) < 200:
            return _Value(code, kind, is_constant=True)
        if (phase, code) not in self._names:
            self._names[phase, code] = f"v{len(self._names)}"
            self.statements[phase].append(f"const auto {self._names[phase, code]} = {code};")
        return _Value(self._names[phase, code], kind, phase)

    def _fold(self, form: str, arguments: Sequence[_Value]) -> _Value | None:
        """Gathers all that multiplies one gradient into a single slope, which spares registers."""
        if any(argument.type != "float" for argument in arguments):
            return None
        last, *others = sorted(arguments, key=lambda argument: -argument.phase)
        is_addition = form == primitives.ADDITION
        if is_addition and last.phase == _Phase.FIRST > others[0].phase and not last.addend:
            return last._replace(addend=others[0])
        late = [argument for argument in arguments if argument.phase > _Phase.LINEARIZE]
        is_sum = is_addition or form in (primitives.DIFFERENCE, primitives.NEGATION)
        is_linear = len(late) == len(arguments) if is_sum else len(late) == 1
        if not (self._folds and (is_sum or form == primitives.PRODUCT) and is_linear):
            return None
        if any(value.addend or value.code != last.code for value in late):
            return None
        one = _Value("1.f", is_constant=True)
        factors = [(value.factor or one) if value in late else value for value in arguments]
        return last._replace(factor=self._write(form, "float", factors))


def _constant(value: Any, aval: Any) -> _Value:
    kind = primitives.type_of(aval)
    return _Value(primitives.constant(value, kind), kind, is_constant=True)


def _elements(name: str, layout: Any) -> list[str]:
    fields = layout._asdict().items()
    return [f"{name}.{field}[{n}]" for field, places in fields for n in jax.tree.leaves(places)]


def _arrays(layout: Any) -> str:
    sizes = {field: len(jax.tree.leaves(places)) for field, places in layout._asdict().items()}
    return ", ".join(f"{field}[{max(size, 1)}]" for field, size in sizes.items())


def _stages(cell: Cell, operands: Sequence[Sequence[int]]) -> list[str]:
    def written(s: int, stage: Stage) -> str:
        peers = cell.reductions if stage.is_reduction else cell.matmuls
        index = sum(earlier in peers for earlier in cell.stages[:s])
        counts = index, operands[s][0], stage.operand_count, len(stage.sums)
        return f"Stage{{Stage::{stage.kind.value}, {', '.join(map(str, counts))}}}"

    return list(itertools.starmap(written, enumerate(cell.stages)))


def _table(entries: Iterable[Any], index: str = "n") -> str:
    """An expression for `entries[index]`."""
    *others, last = list(entries) or [0]
    return "".join(f"{index} == {n} ? {entry} : " for n, entry in enumerate(others)) + str(last)


def _lines(statements: Iterable[str]) -> str:
    return "\n".join(f"    {statement}" for statement in statements)
