"""Each element of an equation's result, as a formula of its index and its operands' elements."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from jax_cudnn._generic import arithmetic, indexing, labels
from jax_cudnn._generic.indexing import Place, Read
from jax_cudnn._generic.scalars import (
    Scalar,
    all_of,
    apply,
    clip,
    constant,
    equal,
    kind_of,
    lifted,
    ravel,
    unravel,
    where,
    within,
)
from jax_cudnn._jax import jaxprs

_THREEFRY_INSTRUCTIONS = 70


def element(equation: JaxprEqn, place: Place, read: Read) -> Scalar:
    name = jaxprs.name_of(equation)
    if formula := _FORMULAS.get(name):
        return formula(equation, place, read)
    types = enumerate(jaxprs.operand_types(equation))
    return arithmetic.pointwise(equation, *(read(n, _fitted(place, t.shape)) for n, t in types))


class Reduction(NamedTuple):
    """An element as a total of terms, in any order."""

    terms: int
    term: Callable[[Place, Any], Scalar]  # from the element's place and the term's number
    combine: Callable[[Scalar, Scalar], Scalar]
    finish: Callable[[Scalar], Scalar]


def reduction_of(equation: JaxprEqn, read: Read) -> Reduction | None:
    name = jaxprs.name_of(equation)
    if name not in labels.REDUCTIONS:
        return None
    types, result = jaxprs.operand_types(equation), jaxprs.result_type(equation)
    found = labels.einsum_labels(equation)
    sizes = {
        n: size
        for t, ns in zip(types, found, strict=True)
        for n, size in zip(ns, t.shape, strict=True)
    }
    shape = [sizes[n] for n in range(result.ndim, len(sizes))]

    def factors(place: Place, number: Any) -> list[Scalar]:
        index = *place, *unravel(number, shape)
        return [read(n, tuple(index[label] for label in own)) for n, own in enumerate(found)]

    if name.startswith("arg"):
        kind = f"Best<{kind_of(types[0])}, {str(name == 'argmax').lower()}>"
        return Reduction(
            math.prod(shape),
            lambda place, n: apply(
                kind, f"{kind}{{{{{{0}}, {{1}}}}}}", *factors(place, n), lifted(n)
            ),
            lambda a, b: apply(kind, "Better({0}, {1})", a, b, instructions=5),
            lambda best: apply(kind_of(result), "{0}.index", best),
        )

    def term(place: Place, number: Any) -> Scalar:
        pairs = zip(factors(place, number), types, strict=True)
        # A product's factors meet in the result's type, but aren't rounded to it first.
        first, *rest = (
            s if s.kind == kind_of(result) else arithmetic.converted(s, t, result) for s, t in pairs
        )
        return arithmetic.operate("mul", result, first, *rest) if rest else first

    return Reduction(
        math.prod(shape),
        term,
        lambda a, b: arithmetic.operate(labels.REDUCTIONS[name], result, a, b),
        lambda total: arithmetic.rounded(total, result),
    )


def total(combine: Callable[[Scalar, Scalar], Scalar], terms: Sequence[Scalar]) -> Scalar:
    """A few terms are taken in turn, which fuses their products. More are halved, to overlap."""
    if len(terms) > 6:
        half = len(terms) // 2
        return combine(total(combine, terms[:half]), total(combine, terms[half:]))
    return terms[0] if len(terms) == 1 else combine(total(combine, terms[:-1]), terms[-1])


def _fitted(place: Place, shape: Sequence[int]) -> Place:
    """The place in an operand that is broadcast."""
    return tuple(at if size > 1 else 0 for at, size in zip(place, shape, strict=False))


def _shape(equation: JaxprEqn, n: int = 0) -> tuple[int, ...]:
    return jaxprs.operand_types(equation)[n].shape


def _broadcast(equation: JaxprEqn, place: Place, read: Read) -> Scalar:
    own = tuple(place[axis] for axis in equation.params["broadcast_dimensions"])
    return read(0, _fitted(own, _shape(equation)))


def _reshape(equation: JaxprEqn, place: Place, read: Read) -> Scalar:
    old, new = _shape(equation), jaxprs.result_type(equation).shape
    if [size for size in old if size > 1] != [size for size in new if size > 1]:
        return read(0, unravel(ravel(place, new), old))
    kept = (at for at, size in zip(place, new, strict=True) if size > 1)
    return read(0, tuple(next(kept) if size > 1 else 0 for size in old))


def _transpose(equation: JaxprEqn, place: Place, read: Read) -> Scalar:
    order = equation.params["permutation"]
    return read(0, tuple(place[order.index(axis)] for axis in range(len(order))))


def _slice(equation: JaxprEqn, place: Place, read: Read) -> Scalar:
    starts, strides = equation.params["start_indices"], equation.params["strides"]
    rows = zip(place, starts, strides or [1] * len(place), strict=True)
    return read(0, tuple(at * int(stride) + int(start) for at, start, stride in rows))


def _reverse(equation: JaxprEqn, place: Place, read: Read) -> Scalar:
    axes, pairs = (
        equation.params["dimensions"],
        enumerate(zip(place, _shape(equation), strict=True)),
    )
    return read(0, tuple(size - 1 - at if n in axes else at for n, (at, size) in pairs))


def _concatenate(equation: JaxprEqn, place: Place, read: Read) -> Scalar:
    axis, found = equation.params["dimension"], None
    at = place[axis]
    for n, aval in enumerate(jaxprs.operand_types(equation)):
        size = aval.shape[axis]
        if (is_here := within(at, size)) is not False:
            part = read(n, (*place[:axis], clip(at, size), *place[axis + 1 :]))
            found = part if found is None else where(is_here, part, found)
        at = at - size
    assert found
    return found


def _pad(equation: JaxprEqn, place: Place, read: Read) -> Scalar:
    flags, inner = [], []
    rows = zip(place, _shape(equation), equation.params["padding_config"], strict=True)
    for at, size, widths in rows:
        low, high, gap = map(int, widths)
        if low or high or gap:
            span = (size - 1) * (gap + 1) + 1
            flags += [within(at - low, span), equal(clip(at - low, span) % (gap + 1), 0)]
            at = clip(at - low, span) // (gap + 1)
        inner.append(at)
    return where(all_of(flags), read(0, tuple(inner)), read(1, ()))


def _iota(equation: JaxprEqn, place: Place, read: Read) -> Scalar:
    at, result = place[equation.params["dimension"]], jaxprs.result_type(equation)
    kind = kind_of(result)
    found = (
        apply(kind, f"Cast<{kind}>({{0}})", at) if isinstance(at, Scalar) else constant(at, kind)
    )
    return arithmetic.rounded(found, result)


def _hashed(key: Scalar, counter: Any) -> Scalar:
    form, count = "Threefry({0}, {1})", _THREEFRY_INSTRUCTIONS
    return apply("uint64_t", form, key, lifted(counter), instructions=count)


def _split_key(equation: JaxprEqn, place: Place, read: Read) -> Scalar:
    rank = len(_shape(equation))
    return _hashed(read(0, place[:rank]), ravel(place[rank:], equation.params["shape"]))


def _random_bits(equation: JaxprEqn, place: Place, read: Read) -> Scalar:
    form = "{0} << 32 | {0} >> 32" if equation.params["bit_width"] == 64 else "{0} ^ {0} >> 32"
    return apply(kind_of(jaxprs.result_type(equation)), form, _split_key(equation, place, read))


def _fold_in(equation: JaxprEqn, place: Place, read: Read) -> Scalar:
    return _hashed(*(read(n, _fitted(place, _shape(equation, n))) for n in range(2)))


def _wrap_key(equation: JaxprEqn, place: Place, read: Read) -> Scalar:
    words = (read(0, (*place, n)) for n in range(2))
    return apply("uint64_t", "{0} | uint64_t({1}) << 32", *words)


def _unwrap_key(equation: JaxprEqn, place: Place, read: Read) -> Scalar:
    return apply("uint32_t", "{0} >> 32 * {1}", read(0, place[:-1]), lifted(place[-1]))


_FORMULAS: dict[str, Callable[[JaxprEqn, Place, Read], Scalar]] = {
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "transpose": _transpose,
    "slice": _slice,
    "rev": _reverse,
    "concatenate": _concatenate,
    "pad": _pad,
    "iota": _iota,
    "dynamic_slice": indexing.dynamic_slice,
    "dynamic_update_slice": indexing.dynamic_update_slice,
    "gather": indexing.gather,
    **dict.fromkeys(labels.SCATTERS, indexing.scatter),
    "random_split": _split_key,
    "random_bits": _random_bits,
    "random_fold_in": _fold_in,
    "random_wrap": _wrap_key,
    "random_unwrap": _unwrap_key,
}
