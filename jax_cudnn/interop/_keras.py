"""Keras's recurrent layers, and the lists that their `get_weights` returns."""

from collections.abc import Sequence
from typing import Any

from jax_cudnn._rnn.weights import Weights
from jax_cudnn.interop._assembly import Cell, Stack, Tensor, check_activation, check_rnn_activation
from jax_cudnn.interop._nested import Reader, class_name, function_name, single, type_name

_GRU_ORDER = (1, 0, 2)  # Keras has z, r, n
_RESETS_BEFORE = "a GRU with reset_after=False, which is another function and can't be converted"


def from_keras(source: Any, *, activation: str = "tanh") -> Weights:
    """Converts the weights of Keras's `LSTM`, `GRU` or `SimpleRNN`.

    Args:
        source: A built layer or cell, a `Bidirectional` or `Sequential` of them, or one layer's
            `get_weights()`. Also `{"forward": ..., "reverse": ...}`, or a list for a stack. Only a
            layer shows its activations, so only there are they checked.
        activation: That of a `SimpleRNN`, `"tanh"` or `"relu"`. Pass it to `jax_cudnn.rnn` too.
    """
    return _KerasReader(activation).convert(source)


class _KerasReader(Reader):
    def is_stack(self, source: Any) -> bool:
        return super().is_stack(source) and not (source and hasattr(source[0], "shape"))

    def read(self, path: str, source: Any, direction: str | None) -> Stack:
        if isinstance(source, list | tuple):
            return _from_arrays(path, source, direction)
        kind = class_name(source, "keras", "tf_keras")
        if kind in ("LSTMCell", "GRUCell", "SimpleRNNCell"):
            self._check_cell(path, source, kind)
            return _from_arrays(f"{path}.weights", source.get_weights(), direction)
        if kind in ("LSTM", "GRU", "SimpleRNN", "RNN"):
            if source.go_backwards and direction != "reverse":
                raise ValueError(
                    f"{path} has go_backwards=True, so its outputs are in reverse order. To get "
                    "them in the input's order, pass {'reverse': layer}"
                )
            return self.walk(f"{path}.cell", source.cell, direction)
        if kind == "Bidirectional":
            if source.merge_mode != "concat":
                raise ValueError(
                    f"{path} has merge_mode={source.merge_mode!r}, but only 'concat' can be "
                    "converted. Pass its get_weights(), and merge the halves of the output yourself"
                )
            sides = {"forward": "forward_layer", "reverse": "backward_layer"}
            return self.pair({d: (f"{path}.{n}", getattr(source, n)) for d, n in sides.items()})
        if kind in ("Sequential", "StackedRNNCells"):
            name = "layers" if kind == "Sequential" else "cells"
            return self.stack(f"{path}.{name}", enumerate(getattr(source, name)), direction)
        raise TypeError(
            f"{path} must be Keras's own LSTM, GRU, SimpleRNN or Bidirectional, its get_weights(), "
            f"or a list of those, got {type_name(source)}"
        )

    def _check_cell(self, path: str, cell: Any, kind: str) -> None:
        if not cell.built:
            raise ValueError(f"{path} is not built, so it has no weights yet")
        label, found = f"{path}.activation", function_name(cell.activation)
        if kind == "SimpleRNNCell":
            check_rnn_activation(label, found, self.activation)
            return
        check_activation(label, found, "tanh")
        gate = function_name(cell.recurrent_activation)
        check_activation(f"{path}.recurrent_activation", gate, "sigmoid")
        if kind == "GRUCell" and not cell.reset_after:
            raise ValueError(f"{path} is {_RESETS_BEFORE}")


def _from_arrays(path: str, arrays: Sequence[Any], direction: str | None) -> Stack:
    tensors = [Tensor.read(f"{path}[{n}]", array) for n, array in enumerate(arrays)]
    shapes = [tensor.array.shape for tensor in tensors]
    half = len(tensors) // 2
    if len(tensors) in (2, 3):
        return single(_cell(*tensors), direction)
    if len(tensors) in (4, 6) and shapes[:half] == shapes[half:]:
        return [{"forward": _cell(*tensors[:half]), "reverse": _cell(*tensors[half:])}]
    raise ValueError(
        f"{path} must be one layer's kernel, recurrent kernel and any bias (twice for a "
        f"Bidirectional), got shapes {shapes}. For a stack, pass a list per layer"
    )


def _cell(kernel: Tensor, recurrent: Tensor, bias: Tensor | None = None) -> Cell:
    cell = {
        name: Tensor.read(tensor.label, tensor.array, 2).transposed()
        for name, tensor in (("w_ih", kernel), ("w_hh", recurrent))
    }
    rows, hidden = cell["w_hh"].array.shape
    if rows != 3 * hidden:
        return cell if bias is None else cell | {"b_ih": bias}
    if bias is not None:
        if bias.array.shape == (rows,):
            raise ValueError(f"{bias.label} is the single bias of {_RESETS_BEFORE}")
        if bias.array.shape != (2, rows):
            raise ValueError(f"{bias.label} must have shape {(2, rows)}, got {bias.array.shape}")
        cell["b_ih"], cell["b_hh"] = (Tensor(bias.label, row) for row in bias.array)
    return {name: tensor.reordered(_GRU_ORDER) for name, tensor in cell.items()}
