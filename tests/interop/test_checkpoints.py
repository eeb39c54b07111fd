import subprocess
import sys

import pytest

import jax_cudnn as jc
from tests.interop.support import X, assert_same, some_weights

# With eleven layers, "layer_10" sorts before "layer_2".
WEIGHTS = some_weights("gru", num_layers=11)


def test_orbax_restores_without_a_target(tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "weights", WEIGHTS)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "weights")
    assert_same(jc.gru(restored, X), jc.gru(WEIGHTS, X))


def test_flax_serialization_restores_without_a_target():
    serialization = pytest.importorskip("flax.serialization")
    restored = serialization.msgpack_restore(serialization.to_bytes(WEIGHTS))
    assert_same(jc.gru(restored, X), jc.gru(WEIGHTS, X))


def test_the_package_imports_no_framework():
    code = "import sys, jax_cudnn; jax_cudnn.interop.from_torch; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "flax", "equinox", "keras", "onnx", "mxnet"}.intersection(modules)
