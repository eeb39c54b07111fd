"""Which steps each position of an array is the total of."""

from collections.abc import Sequence
from typing import NamedTuple

from jax_cudnn._scan.ir.body import NotACell

UNPROVED = "its equations can't be proved to be an associative scan"


def require(condition: object) -> None:
    if not condition:
        raise NotACell(UNPROVED)


class Span(NamedTuple):
    """Position `n` totals the `width` steps before `ends[n]`, or all of them if that is 0."""

    ends: range
    width: int

    @property
    def is_prefix(self) -> bool:
        return self.width == 0 or self.ends == range(self.width, self.width + 1)

    def precedes(self, later: "Span") -> bool:
        ends, width = later
        return width > 0 and self.ends == range(ends.start - width, ends.stop - width, ends.step)

    def then(self, later: "Span") -> "Span":
        return Span(later.ends, self.width and self.width + later.width)


def joined(parts: Sequence[tuple[Span, slice]]) -> Span:
    """The span of an array whose positions are shared out among prefixes, at these places."""
    count = sum(len(span.ends) for span, _ in parts)
    first, last = min(span.ends[0] for span, _ in parts), max(span.ends[-1] for span, _ in parts)
    ends = range(first, last + 1, max((last - first) // max(count - 1, 1), 1))
    require(len(ends) == count)
    require(all(span.is_prefix and ends[places] == span.ends for span, places in parts))
    return Span(ends, 0)
