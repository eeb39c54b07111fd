"""The package's own exception."""


class UnsupportedError(NotImplementedError):
    """The implementation that was named can't run this call. The message says why."""

    __module__ = "jax_cudnn"
