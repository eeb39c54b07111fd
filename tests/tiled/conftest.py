import contextlib
import shutil
import warnings
from unittest import mock

import pytest

from jax_cudnn import _dispatch
from tests import stand_in
from tests.tiled import on_host


@contextlib.contextmanager
def _running(name):
    if name == "on-host" and shutil.which("c++") is None:
        pytest.skip("there is no C++ compiler")
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("error", RuntimeWarning)
        if name != "gpu":
            stack.enter_context((on_host if name == "on-host" else stand_in).installed())
            stack.enter_context(mock.patch.object(_dispatch, "_can_use_gpu", lambda: True))
        yield


@pytest.fixture(params=["on-host", pytest.param("gpu", marks=pytest.mark.gpu)])
def kernels(request, always_ours):
    """Runs the kernels on the CPU's fibers, or on the GPU."""
    with _running(request.param):
        yield


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def passes(request, always_ours):
    """Runs the passes in `jax.lax`, which every transformation can go through, or on the GPU."""
    with _running(request.param):
        yield


@pytest.fixture
def as_on_a_gpu():
    with _running("stand-in"):
        yield
