"""The package's own exceptions."""


class UnsupportedError(NotImplementedError):
    """The implementation that was named can't run this call. The message says why."""

    __module__ = "jax_cudnn"


class CompilationError(UnsupportedError):
    """A kernel can't be built for the GPU. The message holds NVRTC's own."""
