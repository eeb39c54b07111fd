"""The generic kernels compile for each kind of GPU, under the names by which they are loaded."""

import jax
import pytest

import jax_cudnn as jc
from jax_cudnn import _extension
from tests.accelerate.support import kernels_of
from tests.generic import test_operations
from tests.generic.test_loops import benchmark
from tests.test_kernel_names import entry_points
from tests.tiled.support import with_gradients

pytestmark = pytest.mark.skipif(
    _extension.why_unavailable() is not None, reason="the extension is not installed"
)


@pytest.mark.parametrize(
    ("target", "name"),
    [("sm_80", "latent-grus"), ("sm_86", "orbit"), ("sm_90", "functions"), ("sm_120", "solve")],
)
def test_both_passes_compile(as_on_a_gpu, always_ours, form, target, name):
    with jax.enable_x64(name == "orbit"):
        if function := test_operations.STEP_FUNCTIONS.get(name):
            f, *operands = test_operations.loop_of(function), *test_operations.arguments()
        else:
            f, *operands = benchmark(name)
        equations = kernels_of(with_gradients(jc.accelerate(f)), *operands)
    sources = [e.params["kernel"].source([v.aval for v in e.invars]) for e in equations[-2:]]
    for source, role in zip(sources, ("forward", "backward"), strict=True):
        assert source.name.endswith(f"_scan_{role}")
        assert entry_points(_extension.load().jit.compile(source.text, target)) == [source.name]
