"""PyTorch's `state_dict`."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jax_cudnn._rnn.weights import BIASES, Weights
from jax_cudnn.interop._flat import read_for_export
from jax_cudnn.interop._named import check_mapping, from_named, prefix_hint, select
from jax_cudnn.interop._reparametrized import with_effective_weights

_FIRST_KEY = r"(parametrizations\.)?weight_ih"
_OWN_KEY = r"(parametrizations\.)?(weight|bias)_[a-z]{2}(\b|_)"
_QUANTISED_KEY = r"(_all_weight_values|_packed_weight_ih)"


def from_torch(
    state_dict: Mapping[str, Any], prefix: str = "", *, ignore: Iterable[str] = ()
) -> Weights:
    """Converts the weights of a `torch.nn.LSTM`, `GRU` or `RNN`, or of one of their cells.

    Pruned, weight-normed and weight-dropped tensors give the weights that inference uses.

    Args:
        state_dict: Tensors or arrays under PyTorch's names. Keys outside the prefix are ignored.
        prefix: What precedes those names, with its dot: `"encoder.lstm."`.
        ignore: Keys to pass over, with or without the prefix. Any other key under the prefix that
            isn't understood is an error, since the layer's steps may use it.
    """
    check_mapping("state_dict", state_dict, prefix, "module.state_dict()")
    ignored = _read_ignore(ignore, prefix)
    state_dict = {key: state_dict[key] for key in state_dict if key not in ignored}
    own = select(state_dict, prefix, _OWN_KEY)
    is_cell = own and not select(own, prefix, r".*_l\d")
    naming = _cell_key if is_cell else _key
    if not is_cell:  # a subclass's `weight_ho`, say, belongs to none of the stack's layers
        own = select(own, prefix, r".*_(l\d|ih|hh|hr)")
    if not select(own, prefix, _FIRST_KEY):
        first = prefix + naming(0, "forward", "w_ih")
        raise ValueError(f"state_dict lacks {first!r}{_hint(state_dict, prefix)}")
    tensors = with_effective_weights(own | _raw_in_wrapper(state_dict, prefix), prefix)
    weights = from_named("state_dict", tensors, prefix, naming)
    if others := [key for key in select(state_dict, prefix, "") if key not in own]:
        raise ValueError(
            f"state_dict has {others} beside the layer's weights, which PyTorch's own layers "
            "don't. If its steps use them, as they would a layer norm, it can't be converted. If "
            f"not, pass ignore={others}"
        )
    return weights


def to_torch(weights: Any, prefix: str = "") -> dict[str, np.ndarray]:
    """Returns NumPy arrays under the names that a `torch.nn.LSTM`, `GRU` or `RNN` has for them.

    PyTorch has all biases or none, so if there are any, zeros stand for the absent ones.
    """
    architecture, layers = read_for_export(weights, "PyTorch")
    has_bias = any(name in cell for layer in layers for cell in layer.values() for name in BIASES)
    state_dict = {}
    for n, layer in enumerate(layers):
        for direction, cell in layer.items():
            for name, shape in architecture.shapes(n).items():
                key = prefix + _key(n, direction, name)
                if name in cell:
                    state_dict[key] = np.array(cell[name], order="C")
                elif has_bias:
                    state_dict[key] = np.zeros(shape, cell["w_hh"].dtype)
    return state_dict


def _read_ignore(ignore: Any, prefix: str) -> set[str]:
    keys = list(ignore) if isinstance(ignore, Iterable) and not isinstance(ignore, str) else [None]
    if not all(isinstance(key, str) for key in keys):
        raise TypeError(f"ignore must be a list of keys, got {ignore!r}")
    return {start + key for key in map(str, keys) for start in ("", prefix)}


def _raw_in_wrapper(state_dict: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """fastai's weight dropout keeps the raw weights in a wrapper, and the layer as its `module`."""
    wrapper = prefix.removesuffix("module.")
    raw = select(state_dict, wrapper, _OWN_KEY + ".*raw$")
    return {prefix + key.removeprefix(wrapper): tensor for key, tensor in raw.items()}


def _hint(state_dict: Mapping[str, Any], prefix: str) -> str:
    """Why the layer may not be where the caller said."""
    if select(state_dict, prefix, _QUANTISED_KEY):
        return "; the layer is quantised, so convert the float original"
    for key, value in state_dict.items():
        if isinstance(value, Mapping) and (hint := prefix_hint(value, _FIRST_KEY)):
            return f"; pass its entry {key!r} instead{hint}"
    return prefix_hint(state_dict, _FIRST_KEY)


def _key(layer: int, direction: str, name: str) -> str:
    kind = "bias" if name in BIASES else "weight"
    return f"{kind}{name[1:]}_l{layer}{'_reverse' if direction == 'reverse' else ''}"


def _cell_key(layer: int, direction: str, name: str) -> str:
    return _key(layer, direction, name).removesuffix("_l0")
