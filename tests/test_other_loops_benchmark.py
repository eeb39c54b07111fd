"""The tables of the suite of other loops, at tiny sizes."""

import argparse
import functools

from benchmarks import other_loops


def test_each_loop_is_compared_with_its_faster_unrolling(monkeypatch, capsys):
    for name in ("viterbi", "orbit"):
        tiny = functools.partial(other_loops.PROGRAMS[name], steps=8, batch=2)
        monkeypatch.setitem(other_loops.PROGRAMS, name, tiny)
    table = other_loops.run(argparse.Namespace(only=["viterbi", "orbit"], peers=True))
    printed = capsys.readouterr().out
    assert list(table) == ["viterbi", "orbit"] and "geometric mean" in printed
    for cells in table.values():
        stock = min(cells["unroll 1"]["ms"], cells["unroll 8"]["ms"])
        assert f"{stock / cells['accelerated']['ms']:.2f}" in printed
