"""Layers for Equinox."""

from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.lax import PrecisionLike
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from jax_cudnn import _layers, lax
from jax_cudnn._arguments import as_flag
from jax_cudnn._rnn.arguments import read_cell_clip
from jax_cudnn._rnn.initializers import init_state
from jax_cudnn._rnn.weights import Weights
from jax_cudnn._tuning import Tuning

__all__ = ["GRU", "LSTM", "RNN", "ConvTranspose"]


class _Recurrent(eqx.Module):
    _cell: ClassVar[str]

    weights: Weights
    inference: bool  # a leaf, so that `eqx.nn.inference_mode` can set it
    input_size: int = eqx.field(static=True)
    hidden_size: int = eqx.field(static=True)
    num_layers: int = eqx.field(static=True)
    bidirectional: bool = eqx.field(static=True)
    use_bias: bool = eqx.field(static=True)
    dropout: float = eqx.field(static=True)
    time_major: bool = eqx.field(static=True)
    compute_dtype: DTypeLike | None = eqx.field(static=True)
    precision: PrecisionLike = eqx.field(static=True)
    implementation: str | None = eqx.field(static=True)
    tuning: Tuning | None = eqx.field(static=True)

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *,
        num_layers: int = 1,
        bidirectional: bool = False,
        use_bias: bool = True,
        dropout: float = 0.0,
        inference: bool = False,
        time_major: bool = False,
        dtype: DTypeLike | None = None,
        compute_dtype: DTypeLike | None = None,
        precision: PrecisionLike = None,
        input_init: Initializer | None = None,
        recurrent_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        implementation: str | None = None,
        tuning: Tuning | None = None,
        key: jax.Array,
    ) -> None:
        self.input_size, self.hidden_size = input_size, hidden_size
        self.num_layers, self.bidirectional, self.use_bias = num_layers, bidirectional, use_bias
        self.dropout, self.inference = dropout, inference
        self.time_major, self.compute_dtype, self.precision = time_major, compute_dtype, precision
        self.implementation, self.tuning = implementation, tuning
        self.weights = _layers.draw_weights(
            self,
            key,
            (input_size, hidden_size),
            float if dtype is None else dtype,  # float64 under x64, as in Equinox's layers
            _layers.Boxes(),
            input_init=input_init,
            recurrent_init=recurrent_init,
            bias_init=bias_init,
        )

    @classmethod
    def from_weights(cls, weights: Any, **options: Any) -> Self:
        """A layer that holds these weights, with its sizes read from them.

        Args:
            weights: As from `jax_cudnn.init_weights` or `jax_cudnn.interop`.
            **options: The constructor's arguments that don't describe the weights.
        """
        weights, (inputs, hidden), described = _layers.describe_weights(weights, cls._cell)
        outline = eqx.filter_eval_shape(
            lambda: cls(inputs, hidden, **described, **options, key=jax.random.key(0))
        )
        return eqx.tree_at(lambda layer: layer.weights, outline, weights)

    def __call__(
        self,
        x: ArrayLike,
        state: Any = None,
        *,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        key: jax.Array | None = None,
        inference: bool | None = None,
    ) -> tuple[jax.Array, Any]:
        """Returns `(y, state)`. `key` is for dropout, and `inference` overrides the layer's own."""
        inference = self.inference if inference is None else inference
        training = bool(self.dropout) and not as_flag("inference", inference)
        if training and key is None:
            raise ValueError(
                f"dropout={self.dropout} needs a key; to evaluate, use eqx.nn.inference_mode or "
                "pass inference=True"
            )
        steps = {"lengths": lengths, "mask": mask, "resets": resets}
        return _layers.recur(
            self, self.weights, x, state, training, key=key, dtype=self.compute_dtype, **steps
        )

    def init_state(self, batch_shape: Any = (), dtype: DTypeLike | None = None) -> Any:
        """A state of zeros, as from `jax_cudnn.init_state`."""
        return init_state(self.weights, batch_shape, dtype)


class GRU(_Recurrent):
    """A stack of GRU layers: `y, h = layer(x, h)`, as in `jax_cudnn.gru`.

    `x` is one example, `[time, features]`, or has batch axes in front. `layer.weights` holds the
    parameters, in the format of `jax_cudnn.init_weights`. `dtype` is that of the parameters, and
    `compute_dtype` that of the products and the output.
    """

    _cell: ClassVar[str] = "gru"

    reset_after: bool = eqx.field(static=True)

    def __init__(
        self, input_size: int, hidden_size: int, *, reset_after: bool = True, **options: Any
    ) -> None:
        self.reset_after = reset_after
        super().__init__(input_size, hidden_size, **options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"reset_after": True} | state)  # a pickle from 0.1.0 lacks it


class LSTM(_Recurrent):
    """A stack of LSTM layers: `y, (h, c) = layer(x, (h, c))`, as in `jax_cudnn.lstm`.

    It also takes every option of `GRU`.
    """

    _cell: ClassVar[str] = "lstm"

    proj_size: int | None = eqx.field(static=True)
    forget_bias: float | None = eqx.field(static=True)
    cell_clip: tuple[float, float] | None = eqx.field(static=True)
    clip_nan: bool = eqx.field(static=True)

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *,
        proj_size: int | None = None,
        forget_bias: float | None = None,
        cell_clip: tuple[float, float] | None = None,
        clip_nan: bool = False,
        **options: Any,
    ) -> None:
        self.proj_size, self.forget_bias = proj_size, forget_bias
        self.cell_clip, self.clip_nan = read_cell_clip(cell_clip, clip_nan), clip_nan
        super().__init__(input_size, hidden_size, **options)


class RNN(_Recurrent):
    """A stack of plain recurrent layers: `y, h = layer(x, h)`, as in `jax_cudnn.rnn`.

    It also takes every option of `GRU`.
    """

    _cell: ClassVar[str] = "rnn"

    activation: str = eqx.field(static=True)

    def __init__(
        self, input_size: int, hidden_size: int, *, activation: str = "tanh", **options: Any
    ) -> None:
        self.activation = activation
        super().__init__(input_size, hidden_size, **options)


class ConvTranspose(eqx.nn.ConvTranspose):
    """`equinox.nn.ConvTranspose` on cuDNN: its arguments, parameters and results.

    `compute_dtype` is the dtype of the products and the output; None promotes `x` with the weight.
    `precision`, `implementation` and `tuning` are those of `jax_cudnn.conv_transpose`.
    """

    compute_dtype: DTypeLike | None = eqx.field(static=True)
    precision: PrecisionLike = eqx.field(static=True)
    implementation: str | None = eqx.field(static=True)
    tuning: Tuning | None = eqx.field(static=True)

    def __init__(
        self,
        *args: Any,
        compute_dtype: DTypeLike | None = None,
        precision: PrecisionLike = None,
        implementation: str | None = None,
        tuning: Tuning | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.compute_dtype, self.precision = compute_dtype, precision
        self.implementation, self.tuning = implementation, tuning

    def __call__(self, x: jax.Array, *, key: jax.Array | None = None) -> jax.Array:
        """Takes one example, `[channels, *spatial]`. `key` is ignored, as in Equinox's own."""
        rank = self.num_spatial_dims
        if x.ndim != rank + 1:
            raise ValueError(f"x must have channels and {rank} spatial axes, got shape {x.shape}")
        dtype = self.compute_dtype or jnp.result_type(x, self.weight)
        margins = [self._margins(axis) for axis in range(rank)]
        if self.padding_mode == "CIRCULAR":
            # Each whole stride of margin is one more input element, from the other end.
            pairs = list(zip(margins, self.stride, strict=True))
            x = jnp.pad(x, [(0, 0), *((lo // s, hi // s) for (lo, hi), s in pairs)], mode="wrap")
            margins = [(lo % s, hi % s) for (lo, hi), s in pairs]
        y = lax.conv_general_dilated(
            jnp.asarray(x, dtype)[None],
            jnp.asarray(self.weight, dtype),
            (1,) * rank,
            margins,
            self.stride,
            self.dilation,
            feature_group_count=self.groups,
            precision=self.precision,
            implementation=self.implementation,
            tuning=self.tuning,
        )[0]
        return y if self.bias is None else y + self.bias.astype(dtype)

    def _margins(self, axis: int) -> tuple[int, int]:
        """How far the input extends before and after an axis, once spread out by the stride."""
        reach = self.dilation[axis] * (self.kernel_size[axis] - 1)
        extra = self.output_padding[axis]
        if not isinstance(self.padding, str):
            before, after = self.padding[axis]
            return reach - before, reach - after + extra
        if self.padding == "VALID":
            return reach, reach + extra
        # The output is to be `stride` times as long as the input, less `output_padding`.
        excess = reach + 1 + extra - self.stride[axis]
        before = (max(excess, 0) + (self.padding == "SAME_LOWER")) // 2
        return reach - before, reach - (excess - before)
