"""Each of JAX's transformations, checked by value against the same program on "xla"."""

import functools

import jax
import jax.numpy as jnp
import pytest

from tests.checks import assert_close
from tests.rnn.cases import Case
from tests.transforms.operations import OPERATIONS, each_operation

on_kernels = pytest.mark.parametrize(
    "implementation", ["stand-in", pytest.param("cudnn", marks=pytest.mark.gpu)], indirect=True
)


def total(function):
    return lambda *operands: sum(
        jnp.sin(each).sum() for each in jax.tree.leaves(function(*operands))
    )


def grad(function):
    return jax.grad(total(function), (0, 1))


def ensemble(weights):
    return jax.tree.map(lambda array: jnp.stack([array, -0.5 * array]), weights)


def eager(f, w, x):
    with jax.disable_jit():
        return f(w, x), grad(f)(w, x)


def donated(f, w, x):
    return jax.jit(grad(f), donate_argnums=(0, 1))(*jax.tree.map(jnp.array, (w, x)))


def vjp_called_twice(f, w, x):
    y, pullback = jax.vjp(f, w, x)
    return pullback(y), pullback(jnp.cos(y))


def frozen_weights(f, w, x):
    return jax.grad(total(f), 1)(w, x)


def scan(f, w, x):
    return grad(lambda w, x: jax.lax.map(lambda x: f(w, x), jnp.stack([x, -x])))(w, x)


def cond(f, w, x):
    def either(w, x):
        return jax.lax.cond(x.sum() > 0, f, lambda w, x: 2 * f(w, -x), w, x)

    return jax.vmap(grad(either), (None, 0))(w, jnp.stack([x, -x]))


def checkpoint(f, w, x):
    return grad(jax.checkpoint(f))(w, x)


def jacrev(f, w, x):
    return jax.jacrev(lambda w, x: f(w, x)[:2, -1, :2], (0, 1))(w, x)


def grad_of_vmap(f, w, x):
    return grad(jax.vmap(jax.vmap(f, (None, 0)), (None, 1)))(w, x.reshape(2, 4, *x.shape[1:]))


def vmap_over_nothing(f, w, x):
    return grad(jax.vmap(f, (None, 0)))(w, x[:0])


def vmap_over_weights(f, w, x):
    return grad(jax.vmap(f, (0, None)))(ensemble(w), x)


def per_example_gradients(f, w, x):
    return jax.vmap(grad(f), (None, 0))(w, x)


def gradient_penalty(f, w, x):
    def penalty(w, x):
        return sum((each**2).sum() for each in jax.tree.leaves(grad(f)(w, x)))

    return jax.grad(penalty, (0, 1))(w, x[:1])


def hessian_vector_product(f, w, x):
    return jax.jvp(grad(f), (w, x), (w, x))


def hessian_vector_product_through_scan(f, w, x):
    return jax.jvp(lambda w, x: scan(f, w, x), (w, x), (w, x))


def jvp(f, w, x):
    return jax.jvp(f, (w, x), (w, x))


def grad_of_jacfwd(f, w, x):
    return grad(lambda w, x: jax.jacfwd(lambda scale: f(w, scale * x))(1.0))(w, x)


each_transform = pytest.mark.parametrize(
    "transform",
    [
        eager,
        donated,
        vjp_called_twice,
        frozen_weights,
        scan,
        cond,
        checkpoint,
        jacrev,
        grad_of_vmap,
        vmap_over_nothing,
        vmap_over_weights,
        per_example_gradients,
        gradient_penalty,
        hessian_vector_product,
        hessian_vector_product_through_scan,
        jvp,
        grad_of_jacfwd,
    ],
)


@on_kernels
@each_operation
@each_transform
def test_transformation(implementation, operation, transform):
    check_transformation(implementation, operation, transform)


@pytest.mark.parametrize("implementation", ["default"], indirect=True)
@pytest.mark.parametrize("name", ["gru-lengths", "conv"])
@each_transform
def test_transformation_of_a_pending_choice(implementation, always_ours, name, transform):
    check_transformation(implementation, OPERATIONS[name], transform)


def check_transformation(implementation, operation, transform):
    compile_whole = transform not in (eager, donated, vjp_called_twice)
    actual = transformed(implementation, operation, transform, compile_whole)
    assert_close(actual, on_xla(operation, transform), operation.tolerance)


def transformed(implementation, operation, transform, compile_whole):
    def program(w, x):
        return transform(lambda *operands: operation.apply(implementation, *operands), w, x)

    return (jax.jit(program) if compile_whole else program)(operation.weights, operation.x)


@functools.cache
def on_xla(operation, transform):
    run = functools.partial(transformed, "xla", operation, transform, compile_whole=False)
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(run() if transform is eager else jax.jit(run)())


@on_kernels
def test_vmap_over_keys_and_lengths(implementation):
    case = Case(layers=2)
    weights, x, _ = case.operands()
    keys, lengths = jax.random.split(jax.random.key(0), 2), jnp.array([[6, 0, 2], [1, 5, 3]])

    def run(name):
        def one(weights, x, key, lengths):
            return case.run(name, weights, x, dropout=0.5, key=key, lengths=lengths)

        return jax.jit(grad(lambda *a: jax.vmap(one, (None, None, 0, 0))(*a, keys, lengths)))

    assert_close(run(implementation)(weights, x), run("xla")(weights, x), 1e-4)


@pytest.mark.gpu
@each_operation
def test_a_call_placed_on_the_cpu_runs_there(always_ours, operation):
    operands = jax.device_put((operation.weights, operation.x), jax.devices("cpu")[0])
    actual, expected = (jax.jit(jax.grad(operation.loss(n)))(*operands) for n in (None, "xla"))
    assert_close(actual, expected)
