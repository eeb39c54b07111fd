"""Every release's interface is still there, and its layers' checkpoints still open."""

import argparse
import importlib
import json
import pickle
import types
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.checks import assert_close
from tests.releases import checkpoints, interface

ROOT = Path(__file__).parents[1]
RELEASES = sorted(each.parent for each in ROOT.glob("tests/releases/*/interface.json"))


def recorded(part):
    return [
        pytest.param(name, description, id=f"{release.name}-{name}")
        for release in RELEASES
        for name, description in json.loads((release / "interface.json").read_text())[part].items()
    ]


def stored():
    for release in RELEASES:
        with np.load(release / "checkpoints.npz") as arrays:
            for path in sorted({each.rpartition("/")[0] for each in arrays}):
                contents = arrays[f"{path}/file"].tobytes(), arrays[f"{path}/results"]
                yield pytest.param(*path.split("/"), *contents, id=f"{release.name}-{path}")


def unless_a_dependency_is_missing(function, *arguments):
    try:
        return function(*arguments)
    except ModuleNotFoundError as error:
        if error.name.startswith("jax_cudnn"):
            raise
        pytest.skip(f"{error.name} is not installed")


def test_the_first_release_is_on_record():
    assert RELEASES[0].name == "0.1.0"


@pytest.mark.parametrize(("name", "released"), recorded("modules"))
def test_a_module_keeps_its_interface(name, released):
    module = unless_a_dependency_is_missing(importlib.import_module, name)
    assert list(interface.breaks(released, interface.describe_module(module))) == []


@pytest.mark.parametrize(("name", "released"), recorded("programs"))
def test_a_program_keeps_its_flags(name, released):
    parser = unless_a_dependency_is_missing(interface.parser_of, ROOT / name)
    assert list(interface.breaks(released, interface.describe_parser(parser))) == []


@pytest.mark.parametrize(("framework", "layer", "file", "results"), list(stored()))
def test_a_checkpoint_opens_whole(framework, layer, file, results):
    model = unless_a_dependency_is_missing(checkpoints.FRAMEWORKS[framework], layer, 1)
    model.restore(file)
    assert_close(checkpoints.results_of(model), results)
    assert len(model.save()) == len(file)  # a framework may pass over what a file has in excess


@pytest.mark.parametrize("framework", checkpoints.FRAMEWORKS)
def test_a_gru_that_was_pickled_before_reset_after_runs(framework):
    model = unless_a_dependency_is_missing(checkpoints.FRAMEWORKS[framework], "gru", 0)
    expected, structure = checkpoints.results_of(model), jax.tree.structure(model.layer)
    del vars(model.layer)["reset_after"]
    model.layer = pickle.loads(pickle.dumps(model.layer))
    assert_close(checkpoints.results_of(model), expected)
    if framework == "equinox":  # its optimisers map over a layer and its gradients together
        assert jax.tree.structure(model.layer) == structure


@pytest.mark.parametrize(
    ("later", "found"),
    [
        (lambda a, b=1, new=0, *, newer=0, c=2: 0, []),
        (lambda a=0, b=1, c=2, **rest: 0, []),
        (lambda a, b=1: 0, ["c is gone"]),
        (lambda a, new=0, b=1, *, c=2: 0, ["b has moved"]),
        (lambda a, *, b=1, c=2: 0, ["b was either, and is keyword"]),
        (lambda a, /, b=1, *, c=2: 0, ["a was either, and is positional"]),
        (lambda a, b=1, *, c: 0, ["c had the default 2, and has none"]),
        (lambda a, b=3, *, c=2: 0, ["b had the default 1, and has 3"]),
        (lambda a, b=1, *, c=2, new: 0, ["new is new and required"]),
    ],
)
def test_breaks_in_a_function_are_found(later, found):
    old, new = (
        interface.describe_module(types.SimpleNamespace(__all__=["f"], f=function))
        for function in (lambda a, b=1, *, c=2: 0, later)
    )
    assert list(interface.breaks(old, new)) == [f"f: {each}" for each in found]


@pytest.mark.parametrize(
    ("name", "changes", "is_break"),
    [
        ("--mode", {"choices": "abc"}, False),
        ("--mode", {"choices": "a"}, True),
        ("--mode", {"default": "b"}, True),
        ("--mode", {"required": True}, True),
        ("--mode", {"nargs": 2}, True),
        ("--kind", {}, True),
    ],
)
def test_breaks_in_a_command_line_are_found(name, changes, is_break):
    def describe(name, **changes):
        parser = argparse.ArgumentParser()
        parser.add_argument(name, **{"choices": "ab", "default": "a"} | changes)
        return interface.describe_parser(parser)

    assert any(interface.breaks(describe("--mode"), describe(name, **changes))) == is_break
