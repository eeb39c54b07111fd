import pytest

from jax_cudnn._generic import kernel
from tests.tiled.conftest import as_on_a_gpu, kernels, passes

__all__ = ["as_on_a_gpu", "kernels", "passes"]


@pytest.fixture(params=["small", "deep"])
def form(request, monkeypatch):
    """Takes this form wherever it can run the step."""
    forms_of = kernel.forms_of

    def only_that(*arguments):
        forms = forms_of(*arguments)
        return [form for form in forms if form.name == request.param] or forms

    monkeypatch.setattr(kernel, "forms_of", only_that)
    return request.param
