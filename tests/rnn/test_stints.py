"""Clusters that share out the steps of more teams than the GPU holds."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn as jc
from jax_cudnn._recurrence import device
from tests.checks import assert_close, assert_identical, reference, with_gradients
from tests.rnn.cases import BOTH, Case
from tests.rnn.test_fused import units_of
from tests.rnn.test_grid import padded
from tests.scan.bodies import Loop, fused
from tests.scan.test_kernels import with_every_stage

pytestmark = pytest.mark.gpu


def overfull(tiling, networks=1):
    """A batch that needs a few more clusters than the GPU holds, with the last team not full."""
    units_of(tiling.rpartition("x")[0] + "x4")
    blocks, _, sequences = map(int, tiling.removeprefix("cluster_").split("x"))
    return (device.gpu_limits()[0].resident_clusters[blocks - 1] // networks + 2) * sequences - 1


def assert_ran_in_stints(batch):
    plans = [each.problem for each in jc.plans() if f"batch={batch} " in each.problem]
    assert {"backward" in each for each in plans if each.endswith("in stints")} == {False, True}


@pytest.mark.parametrize(
    ("mode", "dtype", "tiling", "hidden", "options"),
    [
        ("lstm", "float32", "cluster_4x32x4", 100, {"time_major": True}),
        ("gru", "bfloat16", "cluster_5x32x16", 132, {}),
        ("lstm", "float16", "cluster_1x32x4", 20, {}),
        ("gru", "float32", "cluster_2x32x6", 40, {"precision": "highest"}),
        ("gru", "float32", "cluster_3x32x4", 72, {"reset_after": False}),
    ],
)
def test_values_and_gradients(mode, dtype, tiling, hidden, options):
    batch = overfull(tiling, networks=2)
    case = Case(mode, 101, (batch,), 8, hidden, directions=BOTH, dtype=dtype)
    case = padded(case.but(tuning=jc.Tuning(algorithm=tiling), **options))
    step = with_gradients(functools.partial(case.run, "fused"))
    assert_identical(case.check("fused"), step(*case.operands()))
    assert_ran_in_stints(batch)


def check_with_faint_sequences(case):
    weights, x, _ = case.operands()
    x[::3] *= np.float32(1e-12)
    actual = with_gradients(functools.partial(case.run, "fused"))(weights, x)
    expected = reference(functools.partial(case.run, "xla"), weights, x)
    assert_close(actual, expected, "tf32")
    assert_close(actual[0][0][::3], expected[0][0][::3], "tf32")


def test_a_stint_that_starts_over_with_other_scales():
    batch = overfull("cluster_1x32x4")
    case = Case("gru", 120, (batch,), 8, 32, biases=(), has_state=False)
    case = case.but(tuning=jc.Tuning(algorithm="cluster_1x32x4"))
    check_with_faint_sequences(case)
    assert_ran_in_stints(batch)


def test_a_cell_with_reductions_and_constants():
    """Each sequence gets what it would in a batch that fits."""
    batch = overfull("cluster_2x32x4")
    plane, scan = (
        [batch, 40],
        functools.partial(fused, tuning=jc.Tuning(algorithm="cluster_2x32x4")),
    )
    loop = Loop(with_every_stage, plane, (plane, [batch, 1]), {"r": [40, 40], "drop": plane})
    p, h, (x, scale) = loop.operands(steps=100)

    def first_sequences(count):
        def run(drop, h, x):
            results = loop.run(scan, p | {"drop": drop}, h, (x, scale[:, :count]))
            return jnp.sin(results[1]).sum(), results

        found = jax.jit(jax.grad(run, (0, 1, 2), has_aux=True))(
            p["drop"][:count], h[:count], x[:, :count]
        )
        return jax.tree.map(lambda a: a[..., :64, :], found)

    assert_close(first_sequences(batch), first_sequences(64), 1e-4)
    assert_ran_in_stints(batch)
