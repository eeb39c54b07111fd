"""Describes the public interface as text, and finds what a later one breaks.

A description maps each name to its arguments, in order. An argument is `"<kind> <name>"`, followed
by `"=<default>"` if it is optional.
"""

import argparse
import importlib
import inspect
import pkgutil
import runpy
import sys
from inspect import Parameter
from pathlib import Path
from unittest import mock

import jax_cudnn

KINDS = {
    Parameter.POSITIONAL_ONLY: "positional",
    Parameter.POSITIONAL_OR_KEYWORD: "either",
    Parameter.KEYWORD_ONLY: "keyword",
    Parameter.VAR_POSITIONAL: "*",
    Parameter.VAR_KEYWORD: "**",
}
ADDED_BY_LINEN = {"name", "parent", "scope"}
# Beside the package, so that a release's programs are described along with it.
ROOT = Path(jax_cudnn.__file__).parents[1]


def public_modules(package=jax_cudnn):
    yield package.__name__
    for each in pkgutil.iter_modules(getattr(package, "__path__", [])):
        if not each.name.startswith("_"):
            yield from public_modules(importlib.import_module(f"{package.__name__}.{each.name}"))


def describe_module(module):
    description = {}
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isclass(value):
            description |= describe_class(name, value)
        else:
            description[name] = describe_member(value)
    return description


def describe_member(value):
    return describe_arguments(inspect.signature(value).parameters) if callable(value) else []


def describe_arguments(parameters):
    return [
        f"{KINDS[each.kind]} {name}" + ("" if each.default is each.empty else f"={each.default!r}")
        for name, each in parameters.items()
        if name != "self"
    ]


def describe_class(name, cls):
    """Leaves out what a framework's base class gives, which varies with the framework's version."""
    ours = [each for each in cls.__mro__ if each.__module__.startswith("jax_cudnn")]
    base = next(each for each in cls.__mro__ if each not in ours)
    description = {
        name: describe_arguments(_constructor(ours, base)),
        f"{name} is a {base.__module__.partition('.')[0]} {base.__name__}": [],
    }
    members = {n for each in ours for n in (*vars(each), *inspect.get_annotations(each))}
    for member in sorted(members - _given_by(base)):
        if member == "__call__" or not member.startswith("_"):
            value = getattr(cls, member, None)
            is_method = inspect.isroutine(value)
            description[f"{name}.{member}"] = describe_member(value) if is_method else []
    return description


def _given_by(base):
    is_linen = base.__module__.startswith("flax.linen")
    return {*getattr(base, "__dataclass_fields__", ()), *(ADDED_BY_LINEN if is_linen else ())}


def _constructor(classes, base):
    """Follows `**options` to the base class that takes them."""
    first, *others = classes
    if "__init__" not in vars(first):
        return _constructor(others, base) if others else {}
    given = inspect.signature(first.__init__).parameters
    parameters = {name: each for name, each in given.items() if name not in _given_by(base)}
    rest = next((name for name, each in given.items() if each.kind is each.VAR_KEYWORD), None)
    if rest and (inherited := _constructor(others, base) if others else {}):
        del parameters[rest]
        parameters |= {name: each for name, each in inherited.items() if name not in parameters}
    return parameters


def breaks(old, new):
    """How a program written against the description `old` could fail against `new`."""
    for name, arguments in old.items():
        if name in new:
            yield from (f"{name}: {each}" for each in _argument_breaks(arguments, new[name]))
        else:
            yield f"{name} is gone"


def _argument_breaks(*lists):
    old, new = (dict(_parse(*each) for each in enumerate(arguments)) for arguments in lists)
    for name, (place, kind, default) in old.items():
        if name not in new:
            yield f"{name} is gone"
            continue
        new_place, new_kind, new_default = new[name]
        if new_kind not in (kind, "either"):
            yield f"{name} was {kind}, and is {new_kind}"
        elif kind in ("positional", "either", "*") and new_place != place:
            yield f"{name} has moved"
        if default and new_default != default:
            yield f"{name} had the default {default}, and has {new_default or 'none'}"
    for name, (_, kind, default) in new.items():
        if name not in old and not default and kind not in ("*", "**"):
            yield f"{name} is new and required"


def _parse(place, argument):
    declaration, _, default = argument.partition("=")
    kind, name = declaration.split()
    return kind if "*" in kind else name, (place, kind, default)


def programs():
    examples = sorted(each.relative_to(ROOT).as_posix() for each in ROOT.glob("examples/*.py"))
    return ["jax_cudnn/__main__.py", *examples]


class _Parsing(Exception):
    """Stops a program where it would read its command line."""


def parser_of(path):
    def stop(parser, *_):
        raise _Parsing(parser)

    beside = [] if path.name == "__main__.py" else [str(path.parent)]  # as for any script
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", stop),
        mock.patch.object(sys, "path", beside + sys.path),
    ):
        try:
            runpy.run_path(str(path), run_name="__main__")
        except _Parsing as stopped:
            return stopped.args[0]
    raise AssertionError(f"{path} reads no command line")


def describe_parser(parser):
    """Each choice, and each item of a default list, is a name of its own, so more may be added."""
    positionals, flags, details = [], [], {}
    for action in (each for each in parser._actions if each.dest != "help"):
        is_list = isinstance(action.default, list | tuple)
        default = "" if action.required else f"={'[...]' if is_list else action.default}"
        for name in action.option_strings or [action.dest]:
            if action.option_strings:
                flags.append(f"keyword {name}{default}")
            else:
                positionals.append(f"positional {name}{default}")
            facts = [f"with nargs={action.nargs}", *map(str, action.choices or ["with any value"])]
            facts += [f"{each} by default" for each in action.default] if is_list else []
            details |= {f"{name} {fact}": [] for fact in facts}
    return {"arguments": positionals + flags} | details
