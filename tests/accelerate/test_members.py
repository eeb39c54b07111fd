"""Ensembles, where the `vmap` over the weights stands inside `accelerate`."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax, vmap
from jax.sharding import AxisType

import jax_cudnn as jc
from tests.accelerate.support import check, equations_of, kernels_of
from tests.checks import assert_close, normal
from tests.scan.bodies import both

SHAPES = {"w": (4, 16), "r": (8, 16), "b": (16,), "h": (3, 8), "xs": (9, 3, 4)}


def member(w, r, b, h, xs):
    def step(h, x):
        z, n = jnp.split(x @ w + h @ r + b, 2, -1)
        return both(h + jax.nn.sigmoid(z) * (jnp.tanh(n - n.mean(-1, keepdims=True)) - h))

    return lax.scan(step, h, xs)


def population(*levels):
    """Each level, from the innermost, gives its size and the axis of each operand that it maps."""
    f, shapes = member, {name: list(shape) for name, shape in SHAPES.items()}
    for size, axes in levels:
        f = jax.vmap(f, tuple(map(axes.get, SHAPES)))
        for name, axis in axes.items():
            shapes[name].insert(axis, size)
    return f, *(normal(n, shape, scale=0.3) for n, shape in enumerate(shapes.values()))


ALL = dict.fromkeys(SHAPES, 0)


@pytest.mark.parametrize(
    "levels",
    [
        [(5, ALL)],
        [(5, {"r": 2})],
        [(5, {"w": 1, "r": 0, "b": 1})],
        [(2, {"r": 0, "b": 0}), (5, {"w": 0, "xs": 2})],
        [(2, {"w": 0, "h": 1}), (5, ALL)],
        [(2, ALL), (5, {"r": 1, "xs": 1})],
    ],
)
def test_values_and_gradients(levels, tolerance):
    check(*population(*levels), tolerance=tolerance)


def test_members_cost_no_code(as_on_a_gpu):
    programs = [population((size, ALL)) for size in (2, 500)]
    few, many = (len(list(equations_of(jc.accelerate(f), *args))) for f, *args in programs)
    assert few == many
    f, *args = programs[1]
    assert [kernel.invars[0].aval.shape[0] for kernel in kernels_of(jc.accelerate(f), *args)] == [
        500
    ]


def test_a_function_may_name_vmap_as_a_global(as_on_a_gpu):
    _, *args = population((2, ALL))
    assert kernels_of(jc.accelerate(lambda *args: vmap(member)(*args)), *args)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_members_and_sequences_on_a_mesh(kind, as_on_a_gpu):
    mesh = jax.make_mesh((2, 2), ("m", "b"), (kind,) * 2, devices=jax.devices("cpu")[:4])
    specs = jax.P("m"), jax.P("m"), jax.P("m"), jax.P("m", "b"), jax.P("m", None, "b")
    f, *args = population((2, ALL))
    args[3:] = args[3][:, :2], args[4][:, :, :2]
    with jax.set_mesh(mesh):
        placed = list(map(jax.device_put, args, specs))
        assert kernels_of(jc.accelerate(f), *placed)
        found = jax.jit(jax.value_and_grad(jc.accelerate(lambda *a: f(*a)[1].sum()), 1))(*placed)
    assert_close(found, jax.value_and_grad(lambda *a: f(*a)[1].sum(), 1)(*args), 2e-4)
