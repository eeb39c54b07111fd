"""Compiles a custom cell and a depthwise convolution with NVRTC, as a call on an H100 would.

It shows that an installed copy has every header that its kernels need, and it needs no GPU.
"""

import os
import sysconfig
import types
from pathlib import Path
from unittest import mock

os.environ["JAX_CUDNN_CACHE_DIR"] = ""  # so that nothing is read from an earlier run

import jax
import jax.numpy as jnp

import jax_cudnn as jc
from jax_cudnn import _extension
from jax_cudnn._conv.fused import call
from jax_cudnn._recurrence import device


def cell(matrix: jax.Array, xs: jax.Array) -> jax.Array:
    def step(h: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        h = jax.nn.softplus(x + h @ matrix)
        return h, h

    return jc.lax.scan(step, xs[0], xs, implementation="fused")[1].sum()


def depthwise(w: jax.Array, x: jax.Array) -> jax.Array:
    return jc.conv(x, w, groups=x.shape[-1], implementation="fused").sum()


assert Path(jc.__file__).is_relative_to(sysconfig.get_path("platlib")), jc.__file__
extension = _extension.load()
h100 = extension.fused.Limits(**device.GPUS["H100"])
with (
    mock.patch.object(device, "gpu_limits", lambda: [h100]),
    mock.patch.object(
        call, "local_gpus", lambda: [types.SimpleNamespace(compute_capability="9.0")]
    ),
):
    for loss, *shapes in ((cell, (32, 32), (9, 4, 32)), (depthwise, (3, 3, 1, 8), (2, 9, 9, 8))):
        before = extension.jit.compilations()
        traced = jax.jit(jax.value_and_grad(loss)).trace(*map(jnp.ones, shapes))
        traced.lower(lowering_platforms=("cuda",))
        count = extension.jit.compilations() - before
        assert count >= 2, f"{loss.__name__} compiled {count} kernels"
        print(f"{loss.__name__}: compiled {count} kernels")
