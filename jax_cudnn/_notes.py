"""Marks the equations of one call of ours, for `accelerate` to leave and `explain` to report."""

from collections.abc import Callable, Sequence
from typing import Any, Self

from jax.extend.core import JaxprEqn

from jax_cudnn._jax.jaxprs import scopes_of
from jax_cudnn._select.decision import Decision


class Note(str):
    """A name for `jax.named_scope`, which every transformation keeps with the equations.

    Attributes:
        decide: What runs the call, given its `Use`. It must hold no array.
        replaced: The equations of the user's that the call stands for, if it has such.
    """

    operation: str
    decide: Callable[[Any], Decision]
    replaced: Sequence[JaxprEqn]

    def __new__(
        cls, operation: str, decide: Callable[[Any], Decision], replaced: Sequence[JaxprEqn] = ()
    ) -> Self:
        note = super().__new__(cls, f"jax_cudnn_{operation}")
        note.operation, note.decide, note.replaced = operation, decide, replaced
        return note


def notes_on(equation: JaxprEqn) -> list[Note]:
    """The notes on an equation, outermost first."""
    return [name for name in scopes_of(equation) if isinstance(name, Note)]
