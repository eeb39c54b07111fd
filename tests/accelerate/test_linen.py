"""`accelerate` inside a linen module. It does the same with and without a GPU."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import jax_cudnn as jc
from tests.accelerate.support import UNITS, X
from tests.accelerate.test_walking import XS, R, layer
from tests.checks import assert_close

pytestmark = [
    pytest.mark.usefixtures("implementation"),
    pytest.mark.parametrize("implementation", ["default", "xla"], indirect=True),
]
KEY = jax.random.key(0)


class Outside(nn.Module):
    @jc.accelerate
    @nn.compact
    def __call__(self, x):
        return nn.Dense(UNITS)(x)


class Inside(nn.Module):
    @nn.compact
    @jc.accelerate
    def __call__(self, x):
        return nn.Dense(UNITS)(x)


class Calling(nn.Module):
    function: object

    @nn.compact
    def __call__(self, x, wrap):
        count = self.variable("counts", "calls", jnp.zeros, ())
        return wrap(lambda x: self.function(self, count, x))(x)


def _counting(module, count, x):
    count.value += 1
    return x


EFFECTS = {
    "changes a variable": _counting,
    "draws": lambda module, _, x: x * jax.random.uniform(module.make_rng("dropout")),
    "has a submodule draw": lambda module, _, x: nn.Dropout(0.5, deterministic=False)(x),
    "sows": lambda module, _, x: module.sow("seen", "x", x) * x,
}


@pytest.mark.parametrize("model", [Outside(), Inside()], ids=["outside", "inside"])
def test_a_decorated_method_is_an_error(model):
    params = {"params": {"Dense_0": nn.Dense(UNITS).init(KEY, X)["params"]}}
    for call in lambda: model.init(KEY, X), lambda: jax.jit(model.apply)(params, X):
        with pytest.raises(jc.UnsupportedError, match=r"module's method.*model.apply"):
            call()


@pytest.mark.parametrize("around", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_creating_variables_is_an_error(around):
    model = Calling(lambda module, _, x: nn.Dense(UNITS)(x))
    with pytest.raises(jc.UnsupportedError, match=r"creates or changes.*model.apply"):
        around(lambda: model.init(KEY, X, jc.accelerate))()


@pytest.mark.parametrize("effect", EFFECTS.values(), ids=EFFECTS)
def test_other_effects_are_errors(effect):
    def apply(variables):
        return Calling(effect).apply(variables, X, jc.accelerate, rngs=KEY, mutable=True)

    with pytest.raises(jc.UnsupportedError, match="draws its rngs"):
        jax.jit(apply)({"counts": {"calls": jnp.zeros(())}})


def test_pure_functions_and_other_models_run():
    rnn = nn.RNN(nn.GRUCell(UNITS), parent=None)
    params = rnn.init(KEY, XS)
    model = Calling(lambda module, count, x: rnn.apply(params, layer(R, x)) + count.value)

    def results(wrap):
        return jax.jit(lambda: model.init_with_output(KEY, XS, wrap))()

    assert_close(results(jc.accelerate), results(lambda f: f), 1e-4)


def test_a_bound_module_keeps_its_variables():
    norm = nn.BatchNorm(use_running_average=False)

    def results(wrap):
        bound = norm.bind(norm.init(KEY, X), mutable="batch_stats")
        return wrap(bound)(X), bound.variables

    assert_close(jax.jit(lambda: results(jc.accelerate))(), results(lambda f: f), 1e-4)
