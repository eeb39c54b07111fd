"""Refuses an old JAX before any import from it fails less clearly."""

import jax

if jax.__version_info__ < (0, 10, 2):
    raise ImportError(
        f"jax_cudnn needs JAX 0.10.2 or later, and {jax.__version__} is installed; upgrade with: "
        "pip install --upgrade jax"
    )
