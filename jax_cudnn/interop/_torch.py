"""PyTorch's `state_dict`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_cudnn._rnn.weights import BIASES, Weights
from jax_cudnn.interop._flat import read_for_export
from jax_cudnn.interop._named import check_mapping, from_named


def from_torch(state_dict: Mapping[str, Any], prefix: str = "") -> Weights:
    """Converts the weights of a `torch.nn.LSTM`, `GRU` or `RNN`, or of one of their cells.

    Args:
        state_dict: Tensors or arrays under PyTorch's names. Other keys are ignored.
        prefix: What precedes those names, with its dot: `"encoder.lstm."`.
    """
    check_mapping("state_dict", state_dict, prefix, "module.state_dict()")
    is_cell = any(prefix + _cell_key(0, "forward", name) in state_dict for name in ("w_ih", "w_hh"))
    return from_named("state_dict", state_dict, prefix, _cell_key if is_cell else _key)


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


def _key(layer: int, direction: str, name: str) -> str:
    kind = "bias" if name in BIASES else "weight"
    return f"{kind}{name[1:]}_l{layer}{'_reverse' if direction == 'reverse' else ''}"


def _cell_key(layer: int, direction: str, name: str) -> str:
    return _key(layer, direction, name).removesuffix("_l0")
