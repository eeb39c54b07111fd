"""The tiled kernels compile for each kind of GPU, under the names by which they are loaded."""

import functools

import pytest

import jax_cudnn as jc
from jax_cudnn import _extension
from tests.accelerate.support import kernels_of
from tests.test_kernel_names import entry_points
from tests.tiled import test_causal
from tests.tiled.support import with_gradients
from tests.tiled.test_matrix_states import HEADS, complex_modes, selective, selective_in_body

pytestmark = pytest.mark.skipif(
    _extension.why_unavailable() is not None, reason="the extension is not installed"
)
CAUSAL = functools.partial(test_causal.convolve, "fused")


@pytest.mark.parametrize(
    ("target", "f", "operands", "name"),
    [
        ("sm_80", selective_in_body, selective(24, 34, "float16"), "tiled_scan"),
        ("sm_90", complex_modes, HEADS, "tiled_scan"),
        ("sm_120", selective_in_body, selective(16, 64, "bfloat16"), "tiled_scan"),
        ("sm_86", CAUSAL, test_causal.operands(dtype="float16"), "depthwise_causal"),
    ],
)
def test_both_passes_compile(as_on_a_gpu, always_ours, target, f, operands, name):
    names = []
    for equation in kernels_of(with_gradients(jc.accelerate(f)), *operands):
        source = equation.params["kernel"].source([v.aval for v in equation.invars])
        names += entry_points(_extension.load().jit.compile(source.text, target))
    assert names == [f"{name}_forward", f"{name}_backward"]
