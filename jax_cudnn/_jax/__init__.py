"""All that knows JAX's internals, which change between its releases."""

import jax

# An import from an old JAX would fail less clearly.
if jax.__version_info__ < (0, 10, 2):
    raise ImportError(
        f"jax_cudnn needs JAX 0.10.2 or later, and {jax.__version__} is installed; upgrade with: "
        "pip install --upgrade jax"
    )
