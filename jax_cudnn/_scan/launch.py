"""What a call of a loop settles, beside the loop itself."""

from collections.abc import Callable
from typing import NamedTuple

from jax_cudnn._transforms.kernel import Function


class Launch(NamedTuple):
    is_named: bool
    copies: int  # that `vmap`s will make
    unroll: int  # of a rescheduled loop; 0 for the kernels
    wrap: Callable[[Function], Function]  # rewrites the convolutions that a function holds
