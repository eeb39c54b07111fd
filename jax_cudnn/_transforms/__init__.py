"""The one place that gives raw GPU calls their JAX rules."""

from jax_cudnn._transforms.kernel import DifferentiableKernel, Kernel
from jax_cudnn._transforms.rules import apply
from jax_cudnn._transforms.sharding import per_shard

__all__ = ["DifferentiableKernel", "Kernel", "apply", "per_shard"]
