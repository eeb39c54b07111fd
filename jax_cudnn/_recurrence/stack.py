"""Layers and the matmuls that feed them as one differentiable call, whose passes are chains."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jax_cudnn._recurrence import matrices
from jax_cudnn._recurrence.arrays import Array, Sizes
from jax_cudnn._recurrence.bridge import Bridge, Feed
from jax_cudnn._recurrence.chain import Chain
from jax_cudnn._recurrence.gradient import Kept, Recurrence
from jax_cudnn._recurrence.parts import Link, with_first
from jax_cudnn._recurrence.passes import Operands
from jax_cudnn._recurrence.problem import Problem
from jax_cudnn._transforms import DifferentiableKernel
from jax_cudnn._transforms.kernel import Arrays, Gradients


class StackedLayer(NamedTuple):
    """A layer of a stack. All but the first are fed by the first output of the one below."""

    problem: Problem
    feed: Feed | None  # Only the first may have none.
    operands: Operands  # with one input, which is None if it has a feed
    kept: float | None = None  # the share of the feed's rows that its mask keeps


def run(layers: Sequence[StackedLayer]) -> list[tuple[Arrays, Arrays]]:
    """Each layer's outputs and final state. An output that feeds another layer is None."""
    parts, operands = list[Link](), [(layer.feed, layer.operands) for layer in layers]
    sizes = Sizes.of(jax.tree.leaves(operands))
    for problem, feed, own, kept in layers:
        shares = False
        if feed:
            gates, inputs = feed.matrix.shape[-2:]
            parts.append(Bridge(problem, gates, inputs, feed.constant is not None, kept))
            shares = matrices.gains_by_sharing(problem, inputs, sizes)
        dtype = problem.input_dtype if feed else own.inputs[0].dtype
        parts.append(Recurrence(problem, (Array(dtype, problem.cell.input_gates),), shares))
    results = Stack(layers[0].problem, tuple(parts)).on_trees(operands)
    return [(outputs, state) for _, (outputs, _, state) in _by_layer(results)]


def _by_layer(of_parts: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Pairs the items of each layer's two parts. An empty `Feed` stands in for a missing bridge."""
    padded = [Feed(None, None)] * (len(of_parts) % 2) + list(of_parts)
    return list(zip(padded[::2], padded[1::2], strict=True))


class _Layer(NamedTuple):
    """A layer's two parts, and which gradients are wanted of each."""

    bridge: Bridge
    recurrence: Recurrence
    feed_moves: Feed
    moves: Operands

    @property
    def has_gradients(self) -> bool:
        return any(jax.tree.leaves(self.moves))

    def backward_parts(self) -> list[Link]:
        own: list[Link] = [self.recurrence.backward_pass(self.moves)] if self.has_gradients else []
        return [*own, self.bridge.transposed] if self.feed_moves.rows else own

    def backward_operands(self, residuals: tuple[Feed, Kept], cotangents: Any) -> list[Any]:
        (feed, kept), (doutputs, _, dstate) = residuals, cotangents
        own = self.recurrence.backward_operands(self.moves, kept, doutputs, dstate)
        return [own, feed._replace(rows=None)][: len(self.backward_parts())]

    def gradients(self, residuals: tuple[Feed, Kept], found: Iterator[Any]) -> list[Any]:
        """Takes its parts' results from `found`. The last part's gradients come first."""
        if not self.has_gradients:
            return [jax.tree.map(lambda _: None, each) for each in (self.moves, self.feed_moves)]
        (feed, kept), results, recurrence = residuals, next(found), self.recurrence
        drows = next(found) if self.feed_moves.rows else None
        dgates = results.steps.inputs[0]
        product = self.bridge.product(feed, dgates) if self.feed_moves.matrix else None
        products = [product, *recurrence.products(self.moves, kept, results)]
        dmatrix, *dmatrices = matrices.gradients(recurrence.problem, products)
        own = recurrence.gradients(self.moves, kept.fixed, results, dmatrices)
        return [own, Feed(drows, dmatrix)]


@dataclasses.dataclass(frozen=True)
class Stack(Chain, DifferentiableKernel):
    """Its parts are each layer's `Bridge`, which the first may lack, and its `Recurrence`."""

    def _layers(self, wanted: Sequence[bool]) -> list[_Layer]:
        moves = self.named(wanted)
        for n in range(1, len(moves)):
            moves[n] = with_first(moves[n], any(jax.tree.leaves(moves[n - 1])))
        pairs = zip(_by_layer(self.parts), _by_layer(moves), strict=True)
        return [_Layer(*parts, *flags) for parts, flags in pairs]

    def _backward_chain(self, layers: Sequence[_Layer]) -> Chain:
        parts = (part for layer in reversed(layers) for part in layer.backward_parts())
        return Chain(self.problem, tuple(parts))

    def forward(self, wanted: tuple[bool, ...], *operands: jax.Array) -> tuple[Arrays, Any]:
        given, layers = self.named(operands), self._layers(wanted)
        parts = (p.training_pass() if isinstance(p, Recurrence) else p for p in self.parts)
        chain = Chain(self.problem, tuple(parts), sequel=self._backward_chain(layers))
        rows: Any = operands[0]
        found, residuals = chain.on_trees(given), []
        for layer, (feed, own), (_, results) in zip(
            layers, *map(_by_layer, (given, found)), strict=True
        ):
            feed = feed._replace(rows=rows if layer.feed_moves.matrix else None, constant=None)
            kept = layer.recurrence.kept(layer.moves, own, results, self.sizes(operands))
            residuals.append((feed, kept))
            rows = next(iter(results.outputs), None)
        found = [
            results and results._replace(residuals=None) for results in found
        ]  # None for a bridge
        return tuple(jax.tree.leaves(self._given_out(found))), residuals

    def backward(self, wanted: tuple[bool, ...], residuals: Any, cotangents: Arrays) -> Gradients:
        layers, given = self._layers(wanted), _by_layer(self.named_results(cotangents))
        downwards = list(zip(layers, residuals, given, strict=True))[::-1]
        operands = [layer.backward_operands(kept, own) for layer, kept, (_, own) in downwards]
        found = iter(self._backward_chain(layers).on_trees(operands))
        gradients = [each for layer, kept, _ in downwards for each in layer.gradients(kept, found)]
        first, *later = gradients[: len(self.parts)][::-1]
        layout: Any = jax.tree.structure(self.kinds()[0])
        return tuple(layout.flatten_up_to([first, *(with_first(tree, None) for tree in later)]))
