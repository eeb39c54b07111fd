import jax
import numpy as np

import jax_cudnn as jc
from jax_cudnn._generic.kernel import Scan
from tests.accelerate.support import kernels_of
from tests.tiled.support import assert_same, on_cpu, with_gradients


def launches(f, *args):
    """The name of each generic kernel that a function launches."""
    calls = (e for e in kernels_of(f, *args) if isinstance(e.params["kernel"], Scan))
    return [e.params["kernel"].source([v.aval for v in e.invars]).name for e in calls]


def implementations(f, *args):
    entries = (entry for entry in jc.explain(f, *args) if "fewer than" not in entry.reason)
    return [entry.implementation for entry in entries if entry.operation == "scan"]


def check(f, *args, grad=True, tolerance=2e-5, takes="fused"):
    """Checks that `f`'s loops run as expected, and keep their values and gradients."""

    def evaluate(f):
        return with_gradients(f) if grad else jax.jit(f)

    with jax.default_matmul_precision("highest"):
        assert set(implementations(f, *args)) == {takes}, jc.explain(f, *args)
        ours = evaluate(jc.accelerate(f))
        names = launches(ours, *args)
        assert bool(names) == (takes == "fused")
        assert not names or not grad or names[-1].endswith("backward")
        actual, expected = ours(*args), on_cpu(evaluate(lambda *args: f(*args)), *args)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        is_finite = np.isfinite(b.astype(np.float64))
        np.testing.assert_array_equal(np.isfinite(a.astype(np.float64)), is_finite)
        if b.dtype.kind in "biu":
            np.testing.assert_array_equal(a, b, strict=True)
        else:
            assert_same(
                np.where(is_finite, a, 0 * b.dtype.type(1)),
                np.where(is_finite, b, 0 * b.dtype.type(1)),
                tolerance,
            )
    return names
