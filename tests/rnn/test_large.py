"""Very long sequences, very large batches and very wide layers."""

import functools

import numpy as np
import pytest

from tests.checks import assert_close, reference, with_gradients
from tests.rnn.cases import BOTH, Case

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("steps", [65_536, 200_000])
@pytest.mark.parametrize("directions", [BOTH[:1], BOTH], ids=["one way", "both ways"])
def test_more_steps_than_cudnn_takes(steps, directions):
    case = Case(steps=steps, batch=(2,), inputs=4, hidden=32, directions=directions)
    expected = reference(functools.partial(case.run, "xla"), *case.operands())
    for name, tolerance in (("cudnn", 2e-4), ("fused", "tf32")):  # sums of 400,000 terms
        actual = with_gradients(functools.partial(case.run, name))(*case.operands())
        assert_close(actual, expected, tolerance)


@pytest.mark.parametrize("name", ["cudnn", "fused"])
def test_a_batch_of_70_000(name):
    Case(steps=2, batch=(70_000,), inputs=4, hidden=32, directions=BOTH).check(name)


@pytest.mark.parametrize("name", ["cudnn", "xla"])
def test_a_wide_projection_with_clipping(name):
    case = Case(steps=80, batch=(32,), inputs=50, hidden=4096, proj_size=2048, directions=BOTH)
    weights, x, (h, c) = case.operands()
    options = {"cell_clip": (-5, 5), "clip_nan": True, "precision": None}
    y, (h, c) = case.run(name, weights, 30 * x, (h, 30 * c), **options)
    assert np.isfinite(y).all() and np.isfinite(h).all()
    assert abs(c).max() == 5
