"""The Python objects that a function can reach, and what they hold."""

import collections
import contextlib
import functools
import gc
import inspect
import threading
import types
from collections.abc import Iterator, Mapping, MappingView
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Primitive, get_opaque_trace_state

from jax_cudnn._jax.sources import is_library

Contents = dict[Any, Any]  # by key, by index, or by the name of a slot or a global

# A longer list or dict is a data set, which would take long to go through.
_MOST_ITEMS = 10_000
_SCALARS = {bool, int, float, complex, str, bytes, types.NoneType}
_OPAQUE = (
    *(jax.Array, np.ndarray, np.generic, type, types.ModuleType),
    *(jax.core.Tracer, jax.core.Trace, jax.core.AbstractValue, Jaxpr, ClosedJaxpr, Primitive),
)
# Other threads change these packages' objects, so we must never put back what they held.
_SHARED = "asyncio", "concurrent", "logging", "multiprocessing", "queue", "threading", "weakref"
_READ_ONLY = tuple, set, frozenset, functools.partial, types.MethodType, types.MappingProxyType
_ITERATORS = Iterator, MappingView
_MEMO = type(functools.cache(id))  # One with no bound keeps its results in a plain dict.


class State:
    """All that can be reached from some objects, as it is at one moment.

    Attributes:
        objects: All that it has reached, except numbers and text.
        size: How many references it has followed.
    """

    def __init__(self, *roots: Any) -> None:
        self.objects: list[Any] = []
        self.size = 0
        self._holders: list[tuple[Any, Contents]] = []
        seen, classes, waiting = set(), set(), list(roots)
        while waiting:
            value, self.size = waiting.pop(), self.size + 1
            if type(value) in _SCALARS or id(value) in seen:
                continue
            seen.add(id(value))
            self.objects.append(value)
            if _may_enter(value):
                self._holders.append((value, contents := _contents(value)))
                waiting += (*contents.values(), *_fixed_parts(value))
                if type(value) not in classes:
                    classes.add(type(value))
                    waiting += _own_methods(type(value))

    def instances(self, kind: Any) -> list[Any]:
        return [value for value in self.objects if issubclass(type(value), kind)]

    def restore(self) -> None:
        """Undoes changes. In what another thread may share, it undoes only those of a trace."""
        changed = [pair for pair in self._holders if not _are_same(_contents(pair[0]), pair[1])]
        shared = set(map(id, _state_of_other_threads().objects)) if changed else set()
        traced = jax.core.Tracer, type(get_opaque_trace_state())
        for holder, contents in changed:
            now = _contents(holder).items()
            new = (value for key, value in now if value is not contents.get(key))
            if id(holder) not in shared or State(*new).instances(traced):
                _fill(holder, contents)

    def replace(self, new: Mapping[int, Any]) -> None:
        """Exchanges the objects that have these ids, wherever they can be written."""
        for holder, contents in self._holders:
            replaced = {key: _replaced(value, new) for key, value in contents.items()}
            if not _are_same(replaced, contents):
                _fill(holder, replaced)
            if type(holder) is types.FunctionType:
                holder.__defaults__ = _replaced(holder.__defaults__, new)


def _state_of_other_threads() -> State:
    others = set(threading.enumerate()) - {threading.current_thread()}
    return State(*map(vars, others))


def _may_enter(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, dict | list | tuple | set | collections.deque):
        return len(value) <= _MOST_ITEMS
    return not issubclass(kind, _OPAQUE) and str(kind.__module__).split(".")[0] not in _SHARED


def _contents(holder: Any) -> Contents:
    kind = type(holder)
    if issubclass(kind, dict):
        return dict(dict.items(holder))
    if issubclass(kind, list | collections.deque):
        return dict(enumerate(holder))
    if kind is types.FunctionType and not is_library(holder.__code__.co_filename):
        names = filter(holder.__globals__.__contains__, _names(holder.__code__))
        return {name: holder.__globals__[name] for name in names}
    with contextlib.suppress(ValueError, TypeError):  # The cell is empty, or the type is from C.
        if kind is types.CellType:
            return {"cell_contents": holder.cell_contents}
        if hasattr(kind, "__slots__") and isinstance(state := object.__getstate__(holder), tuple):
            return state[1]
    return {}


def _fixed_parts(value: Any) -> Iterator[Any]:
    kind = type(value)
    if kind.__dictoffset__:
        with contextlib.suppress(TypeError):  # A `TypeVar` has a dictionary that it doesn't show.
            yield vars(value)
    is_iterator = kind.__module__ in ("builtins", "itertools") and issubclass(kind, _ITERATORS)
    is_memo = kind is _MEMO and value.cache_info().maxsize is None
    if issubclass(kind, _READ_ONLY) or is_iterator or is_memo:
        yield from gc.get_referents(value)
    elif kind is types.FunctionType:
        yield from (value.__closure__, value.__defaults__, value.__kwdefaults__)


def _own_methods(kind: type) -> list[Any]:
    """The methods that the user wrote, which may name globals."""
    members = (member for base in kind.__mro__ for member in vars(base).values())
    methods = (inspect.unwrap(member) for member in members if inspect.isfunction(member))
    return [f for f in methods if inspect.isfunction(f) and not is_library(f.__code__.co_filename)]


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _replaced(value: Any, new: Mapping[int, Any]) -> Any:
    """Tuples and partial functions can't be written, so they are made anew."""
    kind = type(value)
    if issubclass(kind, tuple):
        items = [_replaced(item, new) for item in value]
        is_same = _are_same(dict(enumerate(items)), dict(enumerate(value)))
        return value if is_same else tuple.__new__(kind, items)
    if issubclass(kind, functools.partial):
        args = _replaced(value.args, new)
        keywords = {name: _replaced(item, new) for name, item in value.keywords.items()}
        return value if args is value.args else kind(value.func, *args, **keywords)
    return new.get(id(value), value)


def _are_same(a: Contents, b: Contents) -> bool:
    return a.keys() == b.keys() and all(a[key] is b[key] for key in a)


def _fill(holder: Any, contents: Contents) -> None:
    """Goes around the holder's own setters, which may refuse or have effects."""
    present = _contents(holder)
    if isinstance(holder, types.FunctionType):
        holder = holder.__globals__
    if isinstance(holder, dict):
        base: Any = collections.OrderedDict if isinstance(holder, collections.OrderedDict) else dict
        for key in present.keys() - contents.keys():
            base.__delitem__(holder, key)
        for key, value in contents.items():
            base.__setitem__(holder, key, value)
    elif isinstance(holder, list | collections.deque):
        base = list if isinstance(holder, list) else collections.deque
        base.clear(holder)
        base.extend(holder, contents.values())
    else:
        for name, value in contents.items():
            object.__setattr__(holder, name, value)
