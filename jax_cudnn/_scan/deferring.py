"""The products whose weights get their gradients after the loop, from all steps at once."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jax_cudnn._jax import jaxprs
from jax_cudnn._scan.ir.body import Node, Value
from jax_cudnn._scan.ir.whole import Deferrable
from jax_cudnn._transforms.derivatives import zeros
from jax_cudnn._transforms.kernel import Arrays, Function


class Deferred(NamedTuple):
    products: Sequence[Deferrable]
    constants: list[Value]  # the loop's, among which their weights are
    steps: int
    wrap: Callable[[Function], Function]

    def zeros(self) -> list[jax.Array]:
        """What is added to each product. Nothing reads them, so they are never made."""
        types = (product.node.outvars[0].aval for product in self.products)
        return [jax.lax.broadcast(zeros(aval), (self.steps,)) for aval in types]

    def with_gradients(
        self, of_operands: Sequence[Any], stacked: Arrays, of_products: Sequence[Any]
    ) -> list[Any]:
        """Adds the weights' gradients, from each product's operands and gradients. None is zero."""
        found = list(of_operands)
        for product, operand, given in zip(self.products, stacked, of_products, strict=True):
            if given is not None:
                n, like = self.constants.index(product.weights), zeros(product.weights.aval)
                (term,) = jax.linear_transpose(self._linear(product, operand), like)(given)
                found[n] = term if found[n] is None else found[n] + term
        return found

    def _linear(self, product: Deferrable, stacked: jax.Array) -> Callable[..., jax.Array]:
        order = 1 if product.side else -1
        mapped = jax.vmap(functools.partial(evaluate, product.node), (0, None)[::order])

        def function(weights: jax.Array) -> jax.Array:
            return self.wrap(mapped)(*(stacked, weights)[::order])[0]

        if product.node.name != "gather":
            return function
        # A lookup may fill what is out of range, and the filling has no tangent.
        return lambda tangent: jax.jvp(function, (zeros(product.weights.aval),), (tangent,))[1]


def evaluate(node: Node, *operands: Any) -> Arrays:
    with jaxprs.as_written(node.calls):
        return jaxprs.evaluate(node.equation, *operands)
