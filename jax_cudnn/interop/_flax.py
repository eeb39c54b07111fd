"""Flax's cells and their wrappers, in linen and nnx, as modules or as parameters."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jax_cudnn._rnn.weights import Weights
from jax_cudnn.interop._arrays import concatenate
from jax_cudnn.interop._assembly import Cell, Stack, Tensor, check_activation
from jax_cudnn.interop._nested import Reader, class_name, function_name, single, type_name

# Each kind of cell, as its dense layers on the input and on the state, in our order of gates.
_LAYOUTS = (
    (("ii", "if", "ig", "io"), ("hi", "hf", "hg", "ho")),  # linen's LSTMs
    (("ii", "if_", "ig", "io"), ("hi", "hf", "hg", "ho")),  # nnx.LSTMCell
    (("ir", "iz", "in"), ("hr", "hz", "hn")),  # linen's GRUCell
    (("i",), ("h",)),  # linen's SimpleCell
    (("dense_i",), ("dense_h",)),  # the other cells of nnx
)
_DENSE_NAMES = {name for inputs, states in _LAYOUTS for name in inputs + states}
_CELLS = ("LSTMCell", "OptimizedLSTMCell", "GRUCell", "SimpleCell")
_SIDES = {"forward": "forward_rnn", "reverse": "backward_rnn"}


def from_flax(source: Any, *, activation: str = "tanh") -> Weights:
    """Converts the weights of Flax's `LSTMCell`, `OptimizedLSTMCell`, `GRUCell` or `SimpleCell`.

    Args:
        source: A cell, `RNN` or `Bidirectional`: an nnx module or its state, or a bound linen
            module or its parameters. Also `{"forward": ..., "reverse": ...}`, or a list for a
            stack. Only a module shows its activations, so only there are they checked.
        activation: That of a `SimpleCell`, `"tanh"` or `"relu"`. Pass it to `jax_cudnn.rnn` too.
    """
    return _FlaxReader(activation).convert(source)


class _FlaxReader(Reader):
    time_major: bool | None = None  # as the first layer that says so has it

    def is_stack(self, source: Any) -> bool:
        return super().is_stack(source) or class_name(source, "flax") == "List"

    def read(self, path: str, source: Any, direction: str | None) -> Stack:
        if isinstance(source, Mapping):
            return self._parameters(path, source, direction)
        kind = class_name(source, "flax")
        if kind in _CELLS:
            self._check_cell(path, source, kind)
            return single(_cell(path, _own_parameters(path, source)), direction)
        if kind in ("RNN", "Bidirectional"):
            self._check_time_axis(path, bool(source.time_major))
        if kind == "RNN":
            if source.reverse and direction == "forward":
                raise ValueError(f"{path} has reverse=True, so it is no forward direction")
            if source.reverse and direction is None:
                if not source.keep_order:
                    raise ValueError(
                        f"{path} has reverse=True without keep_order=True, so its outputs are in "
                        "reverse order. To get them in the input's order, pass {'reverse': rnn}"
                    )
                direction = "reverse"
            return self.walk(*_cell_of(path, source), direction)
        if kind == "Bidirectional":
            if (merge := function_name(source.merge_fn)) != "_concatenate":
                raise ValueError(
                    f"{path}.merge_fn is {merge}, but only the default, which concatenates, can be "
                    "converted. Pass its parameters, and merge the halves of the output yourself"
                )
            return self.pair({d: _side(path, source, name) for d, name in _SIDES.items()})
        if kind == "Sequential":
            return self.stack(f"{path}.layers", enumerate(source.layers), direction)
        raise TypeError(
            f"{path} must be Flax's own {', '.join(_CELLS)}, RNN or Bidirectional, or the "
            f"parameters of one, got {type_name(source)}"
        )

    def _parameters(self, path: str, source: Mapping[Any, Any], direction: str | None) -> Stack:
        tree = {key: source[key] for key in source if key != "rngs"}  # in the state of nnx modules
        if _DENSE_NAMES.intersection(tree):
            return single(_cell(path, tree), direction)
        if set(_SIDES.values()).intersection(tree):
            return self.pair({d: _child(path, tree, name) for d, name in _SIDES.items()})
        if tree and set(map(str, tree)) == set(map(str, range(len(tree)))):  # an nnx.List
            return self.stack(path, sorted(tree.items(), key=lambda item: int(item[0])), direction)
        if len(tree) == 1 and isinstance(next(iter(tree.values())), Mapping | list):
            return self.walk(*_child(path, tree, *tree), direction)  # "params", "cell" and so on
        raise ValueError(
            f"{path} has {list(tree)}, which is not one cell's parameters. Pick the cells out: a "
            "list is a stack, and {'forward': ..., 'reverse': ...} is a bidirectional layer"
        )

    def _check_time_axis(self, path: str, time_major: bool) -> None:
        if self.time_major not in (None, time_major):
            raise ValueError(
                f"{path} has {time_major=}, unlike an earlier layer, so they run along different "
                "axes: convert and run them one by one"
            )
        self.time_major = time_major

    def _check_cell(self, path: str, cell: Any, kind: str) -> None:
        label, found = f"{path}.activation_fn", function_name(cell.activation_fn)
        if kind != "SimpleCell":
            check_activation(label, found, "tanh")
            check_activation(f"{path}.gate_fn", function_name(cell.gate_fn), "sigmoid")
        elif cell.residual:
            raise ValueError(f"{path} has residual=True, which can't be converted")
        else:
            self.variant.check_rnn_activation(label, found)


def _side(path: str, bidirectional: Any, name: str) -> tuple[str, Any]:
    """A `Bidirectional` sets the direction of each `RNN`, so only the cell counts."""
    path, side = f"{path}.{name}", getattr(bidirectional, name)
    return _cell_of(path, side) if class_name(side, "flax") == "RNN" else (path, side)


def _cell_of(path: str, rnn: Any) -> tuple[str, Any]:
    """An `RNN` starts from its cell's `carry_init`, and our calls from zeros."""
    if initializer := getattr(rnn.cell, "carry_init", None):
        with jax.ensure_compile_time_eval():
            carry = np.asarray(initializer(jax.random.key(0), (2, 2), np.float32))
        if carry.any():
            raise ValueError(
                f"{path}.cell.carry_init doesn't give zeros. Pass the cell itself, and give its "
                "initial carry to the call as state"
            )
    return f"{path}.cell", rnn.cell


def _own_parameters(path: str, cell: Any) -> Mapping[str, Any]:
    if not hasattr(cell, "scope"):  # nnx
        layers = {name: dense for name, dense in vars(cell).items() if name in _DENSE_NAMES}
        for name, dense in layers.items():
            if class_name(dense, "flax") != "Linear":
                raise TypeError(f"{path}.{name} must be Flax's own Linear, got {type_name(dense)}")
        return {
            name: {"kernel": dense.kernel, "bias": dense.bias} for name, dense in layers.items()
        }
    if cell.scope is None:
        raise TypeError(f"{path} is a linen module without parameters: pass module.bind(variables)")
    return cell.variables.get("params", {})


def _child(path: str, tree: Any, name: Any) -> tuple[str, Any]:
    if not isinstance(tree, Mapping) or tree.get(name) is None:
        raise ValueError(f"{path} lacks {name!r}")
    return f"{path}[{name!r}]", tree[name]


def _cell(path: str, tree: Mapping[str, Any]) -> Cell:
    inputs, states = max(_LAYOUTS, key=lambda layout: len(set(sum(layout, ())) & set(tree)))
    if unknown := [name for name in tree if name not in inputs + states]:
        raise ValueError(f"{path} has {unknown[0]!r}, which no LSTM, GRU or plain RNN has")

    def gather(names: Sequence[str], leaf: str, ndim: int) -> Tensor:
        gates = [Tensor.read(*_child(*_child(path, tree, name), leaf), ndim) for name in names]
        for gate in gates:
            if gate.array.shape != gates[0].array.shape:
                raise ValueError(
                    f"{gate.label} has shape {gate.array.shape}, but {gates[0].label} has "
                    f"{gates[0].array.shape}"
                )
        return Tensor(gates[0].label, concatenate([gate.array.T for gate in gates]))

    cell = {"w_ih": gather(inputs, "kernel", 2), "w_hh": gather(states, "kernel", 2)}
    for name in tree:
        if unknown := [leaf for leaf in tree[name] if leaf not in ("kernel", "bias")]:
            raise ValueError(f"{path}[{name!r}] has {unknown[0]!r}, unlike in Flax's own cells")
    rows, hidden = cell["w_hh"].array.shape
    if rows == 4 * hidden:
        biased = {"b_hh": states}
    else:
        biased = {"b_ih": inputs} | ({"b_hh": ("hn",)} if "hn" in states else {})
    for name in set(tree).difference(*biased.values()):
        if tree[name].get("bias") is not None:
            raise ValueError(f"{path}[{name!r}] has a bias, unlike in Flax's own cells")
    cell |= {name: gather(names, "bias", 1) for name, names in biased.items()}
    if "hn" in states:
        cell["b_hh"] = cell["b_hh"].as_candidate_bias()
    return cell
