"""The state that Flax, Haiku and Keras keep beside a function's arguments and results.

None of them is imported here. One that the user hasn't imported has no state.
"""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax

from jax_cudnn._accelerate.state import State
from jax_cudnn._errors import UnsupportedError

_IN_LINEN = (
    "jax_cudnn.accelerate can't go {where}. Put it around the loss or the model's `apply`, as in "
    "jax_cudnn.accelerate(model.apply)."
)


@contextlib.contextmanager
def refusing_modules(f: Callable[..., Any], args: Sequence[Any]) -> Iterator[None]:
    """Raises the same on every platform, so that a program that runs on a CPU runs on a GPU."""
    if _is_in_haiku():
        raise UnsupportedError(
            "jax_cudnn.accelerate can't go inside hk.transform. Put it around the loss or the "
            "transformed `apply`, as in jax_cudnn.accelerate(model.apply)."
        )
    modules = _running_linen_modules()
    if modules and args and args[0] is modules[-1] and _decorates(f, type(args[0])):
        raise UnsupportedError(_IN_LINEN.format(where="on a linen module's method"))
    before = _linen_state(modules)
    yield
    if _linen_state(modules) != before:
        where = "around code that creates or changes a linen module's variables or draws its rngs"
        raise UnsupportedError(_IN_LINEN.format(where=where))


def _is_in_haiku() -> bool:
    haiku = sys.modules.get("haiku")
    with contextlib.suppress(ValueError, AttributeError):
        return haiku is not None and haiku.running_init() is not None
    return False


def _running_linen_modules() -> list[Any]:
    context = getattr(sys.modules.get("flax.linen.module"), "_context", None)
    return [m for m in getattr(context, "module_stack", ()) if getattr(m, "scope", None)]


def _decorates(f: Callable[..., Any], owner: type) -> bool:
    """Whether `f` is the method that is running, rather than one that it calls."""
    method = getattr(owner, getattr(f, "__name__", ""), None)
    return method is not None and method is not f and inspect.unwrap(method) is inspect.unwrap(f)


def _linen_state(modules: Iterable[Any]) -> dict[Any, Any]:
    """The ids of the variables, and the counts of the keys that were drawn."""
    found = {}

    def note(value: Any, *path: Any) -> None:
        if isinstance(value, Mapping):
            for name, inner in value.items():
                note(inner, *path, name)
        elif not isinstance(value, int):
            found[path] = list(map(id, jax.tree.leaves(value)))
        elif value:  # Only to look into a submodule starts its counts at 0.
            found[path] = [value]

    for root in {id(module.scope.root): module.scope.root for module in modules}.values():
        note({"variables": root.variables(), "draws": root.rng_counters}, id(root))
    return found


def nnx_owners(state: State) -> list[Any]:
    """The trace state of each nnx module and variable: the only trace that may change it."""
    kind = getattr(sys.modules.get("flax.nnx.tracers"), "TraceState", None)
    return state.instances(kind) if kind else []


def hand_to_current_trace(owners: Iterable[Any]) -> None:
    for owner in owners:
        owner.__setstate__({})  # An object that is unpickled joins the current trace.


def keras_scope() -> Any:
    """Where a `stateless_call` that is running collects its variables' updates and its losses."""
    return _call_keras("stateless_scope", "get_stateless_scope")


def mask_of(array: Any) -> Any:
    """Keras hangs a sequence's mask on the array that holds it."""
    return _call_keras("masking", "get_keras_mask", array)


def set_mask(array: Any, mask: Any) -> None:
    _call_keras("masking", "set_keras_mask", array, mask)


def _call_keras(module: str, name: str, *args: Any) -> Any:
    """Raises if a later Keras has moved `name`, and the user's function then runs as it is."""
    if "keras.src.backend.jax" not in sys.modules:
        return None
    return getattr(sys.modules[f"keras.src.backend.common.{module}"], name)(*args)
