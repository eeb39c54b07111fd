"""Stock Equinox models, which are written for one example."""

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest

import jax_cudnn as jc
from tests.accelerate.support import INPUTS, UNITS, X, check, kernels_of
from tests.checks import assert_close, with_gradients


class Model(eqx.Module):
    cell: eqx.Module
    activation: object = jax.nn.gelu
    name: str = "model"

    def __call__(self, xs):
        h = jnp.zeros(UNITS)

        def step(state, x):
            state = self.cell(x, state)
            return state, jax.tree.leaves(state)[0]

        initial = (h, h) if isinstance(self.cell, eqx.nn.LSTMCell) else h
        return self.activation(jax.lax.scan(step, initial, xs)[1])


def model_of(name, key=None):
    return Model(
        getattr(eqx.nn, name)(INPUTS, UNITS, key=jax.random.key(0) if key is None else key)
    )


@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell"])
@pytest.mark.parametrize("is_inside_vmap", [False, True])
def test_under_vmap(name, is_inside_vmap, tolerance):
    params, rest = eqx.partition(model_of(name), eqx.is_array)

    def f(params, x, inner=lambda model: model):
        return jax.vmap(inner(eqx.combine(params, rest)))(x)

    def inside(f):
        return lambda *args: f(*args, inner=jc.accelerate)

    check(f, params, X, tolerance=tolerance, accelerate=inside if is_inside_vmap else jc.accelerate)


def test_filtered_transformations(tolerance):
    def loss(model, x):
        return (eqx.filter_checkpoint(eqx.filter_jit(eqx.filter_vmap(model)))(x) ** 2).sum()

    model, ours = model_of("GRUCell"), jc.accelerate(loss)
    assert len(kernels_of(lambda x: ours(model, x), X)) == 1
    found = [eqx.filter_jit(eqx.filter_value_and_grad(each))(model, X) for each in (ours, loss)]
    assert_close(*found, tolerance)


def test_an_ensemble_is_one_launch(tolerance):
    keys = jax.random.split(jax.random.key(1), 2)
    models = eqx.filter_vmap(lambda key: model_of("LSTMCell", key))(keys)

    def run(call):
        return lambda x: eqx.filter_vmap(lambda model: call(model, x))(models)

    ours = run(jc.accelerate(Model.__call__))
    assert len(kernels_of(ours, X[0])) == 1
    assert_close(*(with_gradients(f)(X[0]) for f in (ours, run(Model.__call__))), tolerance)


def test_a_new_model_of_the_same_shapes_is_not_compiled_anew(as_on_a_gpu, caplog):
    def gradients(model, transform):
        return eqx.filter_grad(lambda model: transform(model)(X[0]).sum())(model)

    first, second = (model_of("GRUCell", jax.random.key(n)) for n in range(2))
    gradients(first, jc.accelerate)
    with jax.log_compiles():
        found = gradients(second, jc.accelerate)
    assert not [each for each in caplog.messages if "Compiling" in each]
    assert_close(found, gradients(second, lambda model: model), 1e-4)


@pytest.mark.parametrize("part", [lambda model: model, lambda model: model.__call__])
def test_an_accelerated_field_is_still_part_of_its_model(part, as_on_a_gpu):
    def make(wrap, part=part):
        return eqx.nn.inference_mode([wrap(part(model_of("GRUCell"))), wrap(eqx.nn.Dropout(0.5))])

    @eqx.filter_jit
    @eqx.filter_grad
    def gradients(layers):
        return layers[1](layers[0](X[0])).sum()

    ours, plain = make(jc.accelerate), make(lambda layer: layer, lambda model: model)
    assert jax.tree.structure(ours) == jax.tree.structure(make(jc.accelerate))
    assert kernels_of(lambda: gradients(ours))
    assert_close(*(jax.tree.leaves(gradients(layers)) for layers in (ours, plain)), 1e-4)


def test_decorated_methods(as_on_a_gpu):
    class Decorated(Model):
        @jc.accelerate
        @eqx.filter_jit
        def __call__(self, xs):
            return super().__call__(xs)

    plain = model_of("GRUCell")
    assert len(kernels_of(Decorated(plain.cell).__call__, X[0])) == 1
    assert_close(Decorated(plain.cell)(X[0]), plain(X[0]), 1e-4)


@pytest.mark.parametrize("around", [lambda f: f, eqx.filter_jit], ids=["eager", "jit"])
def test_stateful_layers(around, as_on_a_gpu):
    def loss(layers, state, x):
        def example(xs, state):
            return layers[1](layers[0](xs).T, state)

        ys, state = jax.vmap(example, (0, None), (0, None), axis_name="batch")(x, state)
        return (ys**3).mean(), state

    def history(loss):
        norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(UNITS, "batch", mode="batch")
        step = around(eqx.filter_value_and_grad(loss, has_aux=True))
        for _ in range(2):
            (value, state), gradients = step((model_of("GRUCell"), norm), state, X)
        return jax.tree.leaves((value, state, gradients[0]))

    assert_close(history(jc.accelerate(loss)), history(loss), 1e-3)
