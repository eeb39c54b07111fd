"""Weights stored by the first release give the same results in every later one.

Never regenerate `stored_weights.npz`. Its keys are paths: `<cell>/weights/layer_0/forward/w_ih`,
`<cell>/x`, `<cell>/y`, and so on. The results in it are PyTorch's, computed in float64.
"""

from pathlib import Path

import jax
import numpy as np
import pytest

import jax_cudnn as jc
from tests.interop.support import assert_close, assert_same


def load(cell):
    tree = {}
    with np.load(Path(__file__).with_name("stored_weights.npz")) as file:
        for path, array in file.items():
            *parents, name = path.split("/")
            node = tree
            for parent in parents:
                node = node.setdefault(parent, {})
            node[name] = array
    return tree[cell]


@pytest.mark.parametrize("cell", ["lstm", "gru", "rnn"])
def test_stored_weights_give_their_stored_results(cell):
    stored = load(cell)
    results = jax.tree.leaves(getattr(jc, cell)(stored["weights"], stored["x"]))
    assert_close(results, [stored[name] for name in ("y", "h", "c") if name in stored])


def test_a_stored_flat_buffer_opens():
    stored = load("lstm")
    sizes = {"num_layers": 2, "bidirectional": True, "proj_size": 2}
    assert_same(jc.interop.from_flat(stored["flat"], "lstm", 3, 4, **sizes), stored["weights"])
