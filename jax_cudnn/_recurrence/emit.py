"""Writes a cell's step, and the two halves of its transpose, as plain C++.

The code holds only names that are made here. It expects the macro `JC_CELL` before each function,
`FromBits`, and the functions that `primitives.py` names.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from jax_cudnn._recurrence import primitives

Scalars = tuple[jax.Array, ...]
Step = Callable[[Scalars, Scalars], Scalars]  # one unit's sums and old state, to its new state

_TEMPLATE = """\
struct Cell {{
  static constexpr int kSums = {sums}, kStates = {states};
  using Sums = float[kSums];
  using State = float[kStates];

  JC_CELL static void Step(const Sums& sums, const State& old, State& state) {{
{step}
  }}

  // The part of the backward step that needs only kept values, so it can run while a thread waits.
  struct Slopes {{
{fields}
  }};
  JC_CELL static void Linearize(const Sums& sums, const State& old, Slopes& slopes) {{
{linearize}
  }}

  JC_CELL static void Transpose(const Slopes& slopes, const State& dstate, Sums& dsums,
                                State& dold) {{
{transpose}
  }}
}};
"""


def emit_cell(step: Step, sum_count: int, state_count: int) -> str:
    """Raises `UnsupportedError` for a step that holds anything but pointwise float32 work."""
    scalar = jax.ShapeDtypeStruct((), jnp.float32)
    operands = (scalar,) * sum_count, (scalar,) * state_count
    linearize, pullback = jax.make_jaxpr(lambda *a: jax.vjp(step, *a)[1], return_shape=True)(
        *operands
    )
    transpose = jax.make_jaxpr(lambda pullback, dstate: pullback(dstate))(pullback, operands[1])

    def elements(array: str, count: int) -> list[str]:
        return [f"{array}[{n}]" for n in range(count)]

    kept = [*elements("sums", sum_count), *elements("old", state_count)]
    slopes = [f"slopes.s{n}" for n in range(len(linearize.out_avals))]
    gradients = [*elements("dsums", sum_count), *elements("dold", state_count)]
    fields = (f"{primitives.type_of(each)} s{n};" for n, each in enumerate(linearize.out_avals))
    return _TEMPLATE.format(
        sums=sum_count,
        states=state_count,
        step=_body(jax.make_jaxpr(step)(*operands), kept, elements("state", state_count)),
        fields="\n".join(f"    {each}" for each in fields),
        linearize=_body(linearize, kept, slopes),
        transpose=_body(transpose, [*slopes, *elements("dstate", state_count)], gradients),
    )


def _body(program: Any, operands: Sequence[str], targets: Sequence[str]) -> str:
    statements: list[str] = []
    results = _inline(program, operands, statements)
    statements += [f"{target} = {each};" for target, each in zip(targets, results, strict=True)]
    return "\n".join(f"    {each}" for each in statements)


def _inline(program: Any, operands: Sequence[str], statements: list[str]) -> list[str]:
    """Adds a statement for each operation of a closed jaxpr, and returns its results' names."""
    jaxpr = program.jaxpr
    names = dict(zip(jaxpr.invars, operands, strict=True))
    for variable, value in zip(jaxpr.constvars, program.consts, strict=True):
        names[variable] = primitives.constant(value, variable.aval)

    def read(atom: Any) -> str:
        return (
            primitives.constant(atom.val, atom.aval) if isinstance(atom, Literal) else names[atom]
        )

    for equation in jaxpr.eqns:
        arguments = list(map(read, equation.invars))
        if called := primitives.called_program(equation):
            results = _inline(called, arguments, statements)
        else:
            value, results = primitives.expression(equation, arguments), [f"v{len(statements)}"]
            kind = primitives.type_of(equation.outvars[0].aval)
            statements.append(f"const {kind} {results[0]} = {value};")
        names.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))
