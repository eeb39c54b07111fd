"""Convolution as a linear map, and under `vmap` of any of its operands."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.sparse.linalg import bicgstab, gmres

import jax_cudnn as jc
from tests import stand_in
from tests.checks import assert_close, normal, with_gradients

X, W = normal(0, (2, 7, 6, 4)), normal(1, (3, 2, 4, 4), scale=0.2)
on_kernels = pytest.mark.parametrize(
    "implementation", ["stand-in", pytest.param("cudnn", marks=pytest.mark.gpu)], indirect=True
)
on_kernels_and_default = pytest.mark.parametrize(
    "implementation",
    ["stand-in", "default", pytest.param("cudnn", marks=pytest.mark.gpu)],
    indirect=True,
)

pytestmark = pytest.mark.usefixtures("always_ours")


def _as_fused(implementation):
    return "fused" if implementation == "cudnn" else implementation


KINDS = {
    "strided": lambda x, w, **o: jc.conv(x, w, stride=2, **o),
    "grouped": lambda x, w, **o: jc.conv(x, w[:, :, :2], groups=2, dilation=2, **o),
    "transposed": lambda x, w, **o: jc.conv_transpose(x, w, stride=2, **o),
    "channels first": lambda x, w, **o: jc.lax.conv_general_dilated(
        x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1), (1, 2), [(1, 0), (2, 2)], **o
    ),
    "depthwise": lambda x, w, implementation, **o: jc.conv(
        x, w[:, :, :1], groups=4, stride=2, implementation=_as_fused(implementation), **o
    ),
}
each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def compare(program, function, implementation, *operands):
    """`program(function)` on an implementation, against the same on "xla" on the CPU."""

    def run(name):
        return jax.jit(
            program(functools.partial(function, implementation=name, precision="highest"))
        )(*operands)

    actual = run(implementation)
    with jax.default_device(jax.devices("cpu")[0]):
        assert_close(actual, run("xla"), 1e-4)


@on_kernels_and_default
@each_kind
def test_transposition_in_each_operand(implementation, kind):
    def program(f):
        def transposes(x, w):
            y = jnp.cos(f(x, w))
            by_x = jax.linear_transpose(lambda x: f(x, w), x)
            twice = jax.linear_transpose(by_x, y)((x,))
            return by_x(y), jax.linear_transpose(lambda w: f(x, w), w)(y), twice

        return transposes

    compare(program, kind, implementation, X, W)


@on_kernels_and_default
def test_transposition_with_a_bias_and_a_residual(implementation):
    def program(f):
        def linear(x, bias):
            return f(x, W, bias, residual=x)

        return lambda x, bias: jax.linear_transpose(linear, x, bias)(x)

    compare(program, jc.conv, implementation, X, normal(2, (4,)))


@on_kernels
@pytest.mark.parametrize("activation", [None, "relu"])
def test_what_is_not_linear_has_no_transpose(implementation, activation):
    def function(x, w):
        return jc.conv(
            x, W if activation else w, activation=activation, implementation=implementation
        )

    with pytest.raises(NotImplementedError, match="not linear"):
        jax.linear_transpose(function, X, W)(X)


@on_kernels_and_default
@pytest.mark.parametrize("solver", [gmres, bicgstab])
def test_inside_a_linear_solver(implementation, solver):
    def program(f):
        return with_gradients(
            lambda b, w: solver(lambda x: 4 * x + f(x, w), b, tol=1e-7, maxiter=20)[0]
        )

    compare(program, jc.conv, implementation, X[:1, :3, :3], W)


@on_kernels_and_default
def test_inside_a_custom_jvp_rule(implementation):
    def program(f):
        function = jax.custom_jvp(lambda x: jnp.sin(f(x, W)))
        function.defjvps(lambda dx, _, x: jnp.cos(f(x, W)) * f(dx, W))
        return with_gradients(function)

    compare(program, jc.conv, implementation, X)


@pytest.mark.parametrize("implementation", ["stand-in"], indirect=True)
def test_forward_mode_is_forward_passes(implementation):
    conv = functools.partial(jc.conv, implementation=implementation)
    jax.jit(lambda x, w: jax.jvp(conv, (x, w), (x, w))[1]).lower(X[:1], W)
    assert {handler for handler, _ in stand_in.calls} == {"conv_forward"}


@on_kernels
@each_kind
@pytest.mark.parametrize(
    "axes",
    [(None, 2, 0), (1, 0, 0), (0, None, 0), (0, None, None), (None, None, 0), (None, 0, None)],
    ids=str,
)
def test_vmap_around_the_gradient(implementation, kind, axes):
    def program(f):
        def gradients(x, w, dy):
            y, pullback = jax.vjp(f, x, w)
            return y, pullback(jnp.resize(dy, y.shape))

        return jax.vmap(gradients, axes)

    operands = [
        a if axis is None else np.stack([a, a[::-1], a * a], axis)
        for a, axis in zip((X, W, normal(2, (101,))), axes, strict=True)
    ]
    compare(program, kind, implementation, *operands)


@on_kernels
@pytest.mark.parametrize("axes", list(itertools.product((0, None), repeat=2))[:3], ids=str)
def test_vmap_over_the_kernel_or_the_bias_of_a_fused_layer(implementation, axes):
    def program(f):
        layer = functools.partial(f, residual=X, activation="relu")
        return with_gradients(jax.vmap(layer, (None, *axes)))

    operands = [
        a if axis is None else np.stack([a, -a])
        for a, axis in zip((W, normal(2, (4,))), axes, strict=True)
    ]
    compare(program, jc.conv, implementation, X, *operands)


@on_kernels
def test_mapped_kernels_and_per_example_gradients_make_no_loop(implementation):
    gradient = jax.grad(
        lambda w, x: (jc.conv(x, w, implementation=implementation) ** 2).sum(), (0, 1)
    )
    per_example = jax.vmap(gradient, (None, 0))
    program = jax.jit(jax.vmap(per_example, (0, None))).lower(np.stack([W] * 3), X).as_text()
    assert "while" not in program


def test_the_drop_ins_keep_a_weak_type(implementation):
    x, w = jnp.full((2, 3, 5), 1.5), jnp.full((4, 3, 2), 2.0)
    for operands in ((x, w), (x, jnp.float32(w)), (jnp.float32(x), jnp.float32(w))):
        expected = jax.lax.conv_general_dilated(*operands, (1,), "SAME")
        actual = jc.lax.conv_general_dilated(*operands, (1,), "SAME", implementation=implementation)
        assert jax.typeof(actual) == jax.typeof(expected)
        assert_close(actual, expected)
