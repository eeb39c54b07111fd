"""Expressions on single elements and on their indices, and their C++."""

import dataclasses
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jax_cudnn._errors import UnsupportedError
from jax_cudnn._recurrence.codegen import primitives

KEY = "key<fry>"  # Its two words are the halves of one integer.
_KINDS = {
    **dict.fromkeys(("float16", "bfloat16", "float32"), "float"),
    **dict.fromkeys(("uint64", KEY), "uint64_t"),
    **{"float64": "double", "bool": "bool", "int8": "signed char", "uint8": "unsigned char"},
    **{"int16": "short", "uint16": "uint16_t", "int32": "int", "uint32": "uint32_t"},
    "int64": "int64_t",
}
_LATENCY = 5  # in cycles, of an instruction that waits for the last


def kind_of(aval: Any) -> str:
    """The C++ type that an element is held in."""
    if str(aval.dtype) not in _KINDS:
        raise UnsupportedError(f"values of type {aval.dtype}")
    return _KINDS[str(aval.dtype)]


@dataclasses.dataclass(frozen=True, eq=False)
class Scalar:
    """Equal expressions are one object. Its operators are C++'s."""

    kind: str
    form: str  # C++, with `{0}` and so on for the operands
    operands: tuple["Scalar", ...]
    instructions: int
    cycles: int  # until it is known, however many instructions run at once
    changes: bool  # from step to step
    value: Any = None  # if it is a known integer or flag

    def __add__(self, other: Any) -> "Scalar":
        return self if other == 0 else self._with("{0} + {1}", other)

    def __sub__(self, other: Any) -> "Scalar":
        return self if other == 0 else self._with("{0} - {1}", other)

    def __rsub__(self, other: Any) -> "Scalar":
        return self._with("{1} - {0}", other)

    def __mul__(self, other: Any) -> "Scalar":
        return self if other == 1 else self._with("{0} * {1}", other)

    def __truediv__(self, other: Any) -> "Scalar":
        return self._with("Divide({0}, {1})", other, 8)

    # An index that is divided is never negative.
    def __floordiv__(self, other: int) -> "Scalar":
        return self if other == 1 else self._with("unsigned({0}) / {1}", other)

    def __mod__(self, other: int) -> "Index":
        return 0 if other == 1 else self._with("unsigned({0}) % {1}", other)

    def __lt__(self, other: Any) -> "Scalar":
        return apply("bool", "{0} < {1}", self, lifted(other, self.kind))

    def __gt__(self, other: Any) -> "Scalar":
        return apply("bool", "{0} > {1}", self, lifted(other, self.kind))

    __radd__, __rmul__ = __add__, __mul__

    def _with(self, form: str, other: Any, instructions: int = 1) -> "Scalar":
        return apply(self.kind, form, self, lifted(other, self.kind), instructions=instructions)


Index = int | Scalar
Flag = bool | Scalar
_made: "weakref.WeakValueDictionary[Any, Scalar]" = weakref.WeakValueDictionary()


def apply(
    kind: str, form: str, *operands: Scalar, instructions: int = 1, changes: bool = False
) -> Scalar:
    if (found := _made.get(key := (kind, form, *operands))) is None:
        cycles = max((s.cycles for s in operands), default=0) + _LATENCY * instructions
        changes = changes or any(operand.changes for operand in operands)
        _made[key] = found = Scalar(kind, form, operands, instructions, cycles * changes, changes)
    return found


def variable(kind: str, name: str) -> Scalar:
    return apply(kind, name, instructions=0, changes=True)


def constant(value: Any, kind: str) -> Scalar:
    known = None
    if kind == "float":
        form = primitives.constant(value, kind)
    elif kind == "double":
        form = f"DoubleFromBits({np.asarray(value, np.float64).view(np.uint64):#x}ull)"
    else:
        known = int(value)
        form = f"Cast<{kind}>({known % 2**64:#x}ull)" if known >> 31 else f"Cast<{kind}>({known})"
    return _made.setdefault((kind, form), Scalar(kind, form, (), 0, 0, False, known))


def lifted(value: Any, kind: str = "int") -> Scalar:
    return value if isinstance(value, Scalar) else constant(value, kind)


def where(flag: Flag, chosen: Any, other: Any) -> Any:
    known = flag.value if isinstance(flag, Scalar) else flag
    if known is not None or chosen is other:
        return chosen if known else other
    kind = next((s.kind for s in (chosen, other) if isinstance(s, Scalar)), "int")
    return apply(kind, "{0} ? {1} : {2}", lifted(flag), lifted(chosen, kind), lifted(other, kind))


def equal(a: Index, b: Index) -> Flag:
    if isinstance(a, Scalar) or isinstance(b, Scalar):
        return a is b or apply("bool", "{0} == {1}", lifted(a), lifted(b))
    return bool(a == b)


def all_of(flags: Iterable[Flag]) -> Flag:
    found: Flag = True
    for flag in flags:
        if flag is False or found is True:
            found = flag
        elif flag is not True and found is not False:
            found = apply("bool", "{0} & {1}", found, flag)
    return found


def within(index: Index, size: int) -> Flag:
    if isinstance(index, Scalar):
        return apply("bool", f"unsigned({{0}}) < {size}u", index)
    return bool(0 <= index < size)


def clip(index: Index, size: int) -> Index:
    """The nearest index into an axis of this size."""
    if size == 1:
        return 0
    if isinstance(index, Scalar):
        return apply("int", f"Min(Max({{0}}, 0), {size - 1})", index, instructions=2)
    return min(max(index, 0), size - 1)


def as_index(scalar: Scalar) -> Index:
    """An integer of any width. One that is far out of range stays so, and can be added to."""
    if scalar.value is not None:
        return min(max(scalar.value, -(2**30)), 2**30)
    return apply("int", "AsIndex({0})", scalar, instructions=2)


def ravel(index: Sequence[Index], shape: Sequence[int]) -> Index:
    flat: Index = 0
    for place, size in zip(index, shape, strict=True):
        flat = flat if size == 1 else flat * size + place
    return flat


def unravel(flat: Index, shape: Sequence[int]) -> tuple[Index, ...]:
    first, index = next((n for n, size in enumerate(shape) if size > 1), None), list[Index]()
    for axis, size in reversed(list(enumerate(shape))):
        index.append(flat if axis == first else flat % size)
        flat = flat // size
    return tuple(index[::-1])


def needed_for(results: Iterable[Scalar]) -> Iterator[Scalar]:
    """Yields each expression once, after its operands."""
    seen, waiting = set[Scalar](), list(results)[::-1]
    while waiting:
        if missing := [operand for operand in waiting[-1].operands if operand not in seen]:
            waiting += missing[::-1]
        elif (scalar := waiting.pop()) not in seen:
            seen.add(scalar)
            yield scalar


class Writer:
    """Names expressions in C++ declarations."""

    def __init__(self) -> None:
        self._names: dict[Scalar, str] = {}

    def __getitem__(self, scalar: Scalar) -> str:
        return self._names.get(scalar, scalar.form)

    def declare(self, scalars: Iterable[Scalar]) -> list[str]:
        lines = []
        for scalar in scalars:
            if scalar.instructions and scalar not in self._names:
                code = scalar.form.format(*map(self.__getitem__, scalar.operands))
                self._names[scalar] = name = f"t{len(self._names)}"
                lines.append(f"const {scalar.kind} {name} = {code};")
        return lines
