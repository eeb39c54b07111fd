"""What `jax.export` needs of us."""

import jax

from jax_cudnn import _extension


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` with which `jax.export.export` accepts our custom calls.

    A program that holds them is a build product: another version of jax_cudnn may refuse it.
    """
    return list(map(jax.export.DisabledSafetyCheck.custom_call, _extension.TARGETS))


def load() -> None:
    """Loads the extension and registers its calls, in a process that only runs exported programs.

    Raises:
        UnsupportedError: The extension can't load. The message says why.
    """
    _extension.load()
