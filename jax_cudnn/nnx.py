"""Layers for Flax nnx. Its `accelerate` is `jax_cudnn.accelerate`."""

import dataclasses
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.lax import PrecisionLike
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from jax_cudnn import _layers
from jax_cudnn._accelerate.api import accelerate
from jax_cudnn._arguments import as_flag
from jax_cudnn._rnn.arguments import read_cell_clip
from jax_cudnn._rnn.initializers import init_state
from jax_cudnn._tuning import Tuning

__all__ = ["GRU", "LSTM", "RNN", "ConvTranspose", "accelerate"]


class _Params(_layers.Boxes):
    """Makes `nnx.Param`s, with the metadata of `nnx.with_partitioning` and its like."""

    def unbox(self, drawn: Any) -> Any:
        return drawn.raw_value if isinstance(drawn, nnx.VariableMetadata) else drawn

    def box(self, array: jax.Array, drawn: Any) -> Any:
        if not isinstance(drawn, nnx.VariableMetadata):
            return nnx.Param(array)
        shardings = {
            name: _layers.transposed_names(drawn.metadata[name], array)
            for name in ("out_sharding", "sharding_names")  # Flax has called it both
            if drawn.metadata.get(name) is not None
        }
        metadata = {**drawn.metadata, **shardings}
        return nnx.Param(dataclasses.replace(drawn, raw_value=array, metadata=metadata))


class _Recurrent(nnx.Module):
    _cell: ClassVar[str]

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        num_layers: int = 1,
        bidirectional: bool = False,
        use_bias: bool = True,
        dropout: float = 0.0,
        deterministic: bool = False,
        rng_collection: str = "dropout",
        time_major: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
        kernel_init: Initializer | None = None,
        recurrent_kernel_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        implementation: str | None = None,
        tuning: Tuning | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.in_features, self.hidden_features = in_features, hidden_features
        self.num_layers, self.bidirectional, self.use_bias = num_layers, bidirectional, use_bias
        self.dropout, self.deterministic = dropout, deterministic
        self.rng_collection = rng_collection
        self.time_major, self.dtype, self.precision = time_major, dtype, precision
        self.implementation, self.tuning = implementation, tuning
        weights = _layers.draw_weights(
            self,
            rngs.params(),
            (in_features, hidden_features),
            param_dtype,
            _Params(),
            kernel_init=kernel_init,
            recurrent_kernel_init=recurrent_kernel_init,
            bias_init=bias_init,
        )
        self.weights = nnx.data(weights)
        self.rngs: nnx.RngStream | None = nnx.data(None)
        self._keep_stream(rngs)

    @classmethod
    def from_weights(cls, weights: Any, *, rngs: nnx.Rngs | None = None, **options: Any) -> Self:
        """A layer that holds these weights, with its sizes read from them.

        Args:
            weights: As from `jax_cudnn.init_weights` or `jax_cudnn.interop`.
            rngs: Needed only for dropout, and then only if the calls don't bring their own.
            **options: The constructor's arguments that don't describe the weights.
        """
        weights, (inputs, hidden), described = _layers.describe_weights(weights, cls._cell)
        layer = cls(inputs, hidden, **described, **options, rngs=nnx.Rngs(params=0))
        layer.weights = nnx.data(jax.tree.map(nnx.Param, weights))
        layer._keep_stream(rngs)
        return layer

    def __call__(
        self,
        x: ArrayLike,
        state: Any = None,
        *,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | jax.Array | None = None,
    ) -> tuple[jax.Array, Any]:
        """Returns `(y, state)`. `deterministic` and `rngs` override the layer's own."""
        if deterministic is None:
            deterministic = self.deterministic
        training = bool(self.dropout) and not as_flag("deterministic", deterministic)
        key = self._dropout_key(self.rngs if rngs is None else rngs) if training else None
        steps = {"lengths": lengths, "mask": mask, "resets": resets}
        return _layers.recur(
            self, self.weights, x, state, training, key=key, dtype=self.dtype, **steps
        )

    def init_state(self, batch_shape: Any = (), dtype: DTypeLike | None = None) -> Any:
        """A state of zeros, as from `jax_cudnn.init_state`."""
        return init_state(self.weights, batch_shape, dtype)

    def set_view(self, deterministic: bool | None = None) -> None:
        """The hook of `nnx.view`.

        Args:
            deterministic: True turns dropout off.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    def _keep_stream(self, rngs: nnx.Rngs | None) -> None:
        # Without dropout, the layer has no state but its parameters.
        names = (self.rng_collection, "default")
        if self.dropout and rngs is not None and any(name in rngs for name in names):
            self.rngs = nnx.data(rngs[self.rng_collection].fork())

    def _dropout_key(self, rngs: Any) -> jax.Array:
        if rngs is None:
            raise ValueError(
                f"dropout={self.dropout} needs rngs with a {self.rng_collection!r} stream, in the "
                "constructor or the call; to evaluate, call eval() or pass deterministic=True"
            )
        if isinstance(rngs, nnx.Rngs):
            rngs = rngs[self.rng_collection]
        return rngs() if isinstance(rngs, nnx.RngStream) else rngs


class GRU(_Recurrent):
    """A stack of GRU layers: `y, h = layer(x, h)`, as in `jax_cudnn.gru`.

    `layer.weights` holds the parameters, in the format of `jax_cudnn.init_weights`. `dtype` is that
    of the products and the output, and `param_dtype` that of the parameters. Dropout follows
    `train()` and `eval()`.
    """

    _cell = "gru"
    reset_after = True  # for a layer that was pickled without it

    def __init__(
        self, in_features: int, hidden_features: int, *, reset_after: bool = True, **options: Any
    ) -> None:
        self.reset_after = reset_after
        super().__init__(in_features, hidden_features, **options)


class LSTM(_Recurrent):
    """A stack of LSTM layers: `y, (h, c) = layer(x, (h, c))`, as in `jax_cudnn.lstm`.

    It also takes every option of `GRU`.
    """

    _cell = "lstm"

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        proj_size: int | None = None,
        forget_bias: float | None = None,
        cell_clip: tuple[float, float] | None = None,
        clip_nan: bool = False,
        **options: Any,
    ) -> None:
        self.proj_size, self.forget_bias = proj_size, forget_bias
        self.cell_clip, self.clip_nan = read_cell_clip(cell_clip, clip_nan), clip_nan
        super().__init__(in_features, hidden_features, **options)


class RNN(_Recurrent):
    """A stack of plain recurrent layers: `y, h = layer(x, h)`, as in `jax_cudnn.rnn`.

    It also takes every option of `GRU`.
    """

    _cell = "rnn"

    def __init__(
        self, in_features: int, hidden_features: int, *, activation: str = "tanh", **options: Any
    ) -> None:
        self.activation = activation
        super().__init__(in_features, hidden_features, **options)


class ConvTranspose(nnx.ConvTranspose):
    """`flax.nnx.ConvTranspose` on cuDNN: its arguments, parameters and results.

    `implementation` and `tuning` are those of `jax_cudnn.conv_transpose`.
    """

    def __init__(
        self,
        *args: Any,
        implementation: str | None = None,
        tuning: Tuning | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.implementation, self.tuning = implementation, tuning

    def __call__(self, inputs: jax.Array) -> jax.Array:
        kernel = _layers.masked(self.kernel[...], self.mask)
        bias = None if self.bias is None else self.bias[...]
        arrays: Any = self.promote_dtype((inputs, kernel, bias), dtype=self.dtype)
        return _layers.flax_conv_transpose(self, *arrays)
