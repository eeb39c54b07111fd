"""Equinox's cells."""

from typing import Any

from jax_cudnn._rnn.weights import Weights
from jax_cudnn.interop._assembly import Stack, Tensor
from jax_cudnn.interop._nested import Reader, class_name, single, type_name


def from_equinox(source: Any) -> Weights:
    """Converts the weights of an `equinox.nn.LSTMCell` or `GRUCell`.

    Args:
        source: A cell, `{"forward": cell, "reverse": cell}`, or a list of either for a stack.
    """
    return _EquinoxReader().convert(source)


class _EquinoxReader(Reader):
    def read(self, path: str, source: Any, direction: str | None) -> Stack:
        kind = class_name(source, "equinox")
        if kind not in ("LSTMCell", "GRUCell"):
            raise TypeError(
                f"{path} must be an equinox.nn.LSTMCell or GRUCell, got {type_name(source)}"
            )

        def tensor(name: str, ndim: int) -> Tensor:
            return Tensor.read(f"{path}.{name}", getattr(source, name), ndim)

        cell = {"w_ih": tensor("weight_ih", 2), "w_hh": tensor("weight_hh", 2)}
        if source.use_bias:
            cell["b_ih"] = tensor("bias", 1)
            if kind == "GRUCell":
                cell["b_hh"] = tensor("bias_n", 1).as_candidate_bias()
        return single(cell, direction)
