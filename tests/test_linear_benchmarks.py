"""The linear suite's programs, and its tables, at tiny sizes."""

import argparse
import functools
import json

import jax
import numpy as np
import pytest

pytest.importorskip("flax")

from benchmarks import data, linear, timing
from benchmarks.stock.linear import PROGRAMS

HEADS = {"heads": 2, "keys": 4, "values": 5, "dtype": "float32"}
SIZES = {
    "diagonal": {"width": 3, "dtype": "float32"},
    "complex": {"width": 3},
    "selective": {"channels": 3, "states": 4, "dtype": "float32"},
    "gated": HEADS,
    "delta": HEADS,
    "mamba": {"width": 4, "channels": 8, "states": 3},
    "s5": {"width": 4, "states": 3, "layers": 1},
}
# Six steps are three chunks, and give the associative scan a level of odd length.
TINY = {
    row: functools.partial(build, batch=2, steps=6, **SIZES[linear.shape_of(row)])
    for row, build in PROGRAMS.items()
    if linear.shape_of(row) in SIZES
}


@functools.cache
def results(row):
    function, arguments = TINY[row]()
    dy = data.like(jax.eval_shape(function, *arguments), 1.0)
    with jax.default_matmul_precision("highest"):
        return jax.tree.leaves(jax.jit(linear.with_every_gradient(function))(dy, *arguments))


@pytest.mark.parametrize("row", [row for row in TINY if "-" in row and "-scan" not in row])
def test_spellings_agree_in_values_and_gradients(row):
    for got, expected in zip(results(row), results(f"{linear.shape_of(row)}-scan"), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5, strict=True)


def test_the_delta_rule_recalls_the_value_just_written():
    function, (_, k, v, g, beta) = TINY["delta-scan"]()
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(function(k, k, v, g, np.ones_like(beta)), v, atol=1e-5)


@pytest.mark.parametrize("row", ["delta-scan", *linear.MODELS])
def test_every_argument_gets_a_gradient(row):
    assert all(np.isfinite(each).all() and np.any(each) for each in results(row))


@pytest.fixture
def suite(monkeypatch):
    monkeypatch.setattr(linear, "PROGRAMS", TINY)
    monkeypatch.setitem(timing.BYTES_PER_SECOND, jax.devices()[0].device_kind, 1e3)
    return lambda *only, peers: linear.run(argparse.Namespace(only=only, peers=peers))


def test_a_shape_selects_its_spellings_and_peers_can_be_skipped(suite):
    table = suite("diagonal", "gated-chunked", peers=False)
    assert list(table) == ["diagonal-scan", "diagonal-associative"]
    for cells in table.values():
        assert list(cells) == ["accelerated", "floor"]
        assert cells["floor"]["ms"] == pytest.approx(8 * (2 * 6 * 3) * 4)


def test_running_out_of_memory_is_a_result(suite, monkeypatch, capsys):
    def measure(entries):
        if (entries[0].row, entries[0].column) == ("gated-scan", "stock"):
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return timing.measure(entries)

    monkeypatch.setattr(linear, "measure", measure)
    table = json.loads(json.dumps(suite("gated-scan", "gated-chunked", peers=True)))
    assert table["gated-scan"]["stock"]["out_of_memory"]
    assert table["gated-scan"]["accelerated"]["ms"] > 0
    assert table["gated-scan"]["best plain"] == table["gated-chunked"]["stock"]
    assert "out of memory" in capsys.readouterr().out
