"""Data parallelism on four CPU devices, through the same rules as on GPUs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cudnn as jc
from tests import stand_in
from tests.checks import assert_close, normal
from tests.rnn.cases import Case
from tests.transforms.operations import BATCH, OPERATIONS, each_operation

pytestmark = pytest.mark.parametrize("implementation", ["xla", "stand-in"], indirect=True)


def make_mesh(axis_type, shape=(4,)):
    names = ("data", "model")[: len(shape)]
    return jax.make_mesh(shape, names, (axis_type,) * len(shape), devices=jax.devices("cpu"))


def placed(mesh, operation, spec=("data",)):
    shardings = NamedSharding(mesh, P()), NamedSharding(mesh, P(*spec))
    return tuple(map(jax.device_put, (operation.weights, operation.x), shardings))


def gradients(loss):
    return jax.jit(jax.value_and_grad(loss, (0, 1)))


def per_example(loss):
    return jax.jit(jax.vmap(jax.grad(loss), (None, 0)))


def curvature(loss):
    return jax.jit(lambda *a: jax.jvp(jax.grad(loss, (0, 1)), a, a))


@functools.cache
def unsharded(operation, transform=gradients):
    return jax.device_get(transform(operation.loss("xla"))(operation.weights, operation.x))


def check_data_parallel(loss, operation, operands):
    compiled = gradients(loss).lower(*operands).compile()
    assert "all-gather" not in compiled.as_text()
    assert_close(compiled(*operands), unsharded(operation), operation.tolerance)


@each_operation
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch(implementation, operation, axis_type):
    operands = placed(make_mesh(axis_type), operation)
    check_data_parallel(operation.loss(implementation), operation, operands)
    if implementation != "xla":
        # JAX also traces each call whole, to learn its types. All else must be one device's part.
        assert set(stand_in.batches) - {BATCH} == {BATCH // 4}
        assert stand_in.batches[BATCH // 4] == set().union(*stand_in.batches.values())


@each_operation
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_vmap_over_a_sharded_axis(implementation, operation, axis_type):
    def loss(weights, x):
        return jax.vmap(operation.loss(implementation), (None, 0))(weights, x).sum()

    with jax.set_mesh(mesh := make_mesh(axis_type)):
        compiled = gradients(loss).lower(*placed(mesh, operation)).compile()
        actual = compiled(*placed(mesh, operation))
    assert "all-gather" not in compiled.as_text()
    assert_close(actual, unsharded(operation), operation.tolerance)


@each_operation
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_per_example_gradients_of_a_sharded_batch(implementation, operation, axis_type):
    operands, expected = placed(make_mesh(axis_type), operation), unsharded(operation, per_example)
    if axis_type is AxisType.Auto:  # JAX needs no `set_mesh` for this one
        actual = per_example(operation.loss(implementation))(*operands)
        assert_close(actual, expected, operation.tolerance)
    with jax.set_mesh(make_mesh(axis_type)):
        actual = per_example(operation.loss(implementation))(*operands)
    assert_close(actual, expected, operation.tolerance)


@each_operation
@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map(implementation, operation, check_vma):
    mesh = make_mesh(AxisType.Auto)
    loss = jax.shard_map(
        lambda *operands: jax.lax.psum(operation.loss(implementation)(*operands), "data"),
        mesh=mesh,
        in_specs=(P(), P("data")),
        out_specs=P(),
        check_vma=check_vma,
    )
    check_data_parallel(loss, operation, placed(mesh, operation))


@each_operation
def test_second_order_under_explicit_sharding(implementation, operation):
    operands = placed(make_mesh(AxisType.Explicit), operation)
    actual = curvature(operation.loss(implementation))(*operands)
    assert_close(actual, unsharded(operation, curvature), operation.tolerance)


@pytest.mark.parametrize("name", ["lstm", "conv", "conv_transpose"])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_features_are_gathered(implementation, name, axis_type):
    operation = OPERATIONS[name]
    operands = placed(make_mesh(axis_type, (2, 2)), operation, ("data", None, "model"))
    assert_close(
        gradients(operation.loss(implementation))(*operands),
        unsharded(operation),
        operation.tolerance,
    )


@each_operation
def test_an_uneven_batch(implementation, operation):
    sharding = NamedSharding(make_mesh(AxisType.Auto), P("data"))

    def loss(weights, x):
        x = jax.lax.with_sharding_constraint(x[:6] + 1, sharding)
        return operation.loss(implementation)(weights, x)

    expected = gradients(lambda w, x: operation.loss("xla")(w, x[:6] + 1))
    operands = placed(sharding.mesh, operation)
    assert_close(
        gradients(loss)(*operands), expected(operation.weights, operation.x), operation.tolerance
    )


@pytest.mark.parametrize(("written", "read"), [(P("data"), P()), (P(), P("data"))])
def test_resharded_residuals_never_give_a_plausible_wrong_gradient(implementation, written, read):
    operation, mesh = OPERATIONS["lstm"], make_mesh(AxisType.Auto)

    def reshard(array):
        axes = [None] * array.shape.index(BATCH) + list(read) if BATCH in array.shape else []
        return jax.device_put(array, NamedSharding(mesh, P(*axes)))

    forward = jax.jit(lambda *operands: jax.vjp(operation.loss(implementation), *operands)[1])
    pullback = jax.tree.map(reshard, forward(*placed(mesh, operation, written)))
    actual = jax.jit(lambda pullback: pullback(jnp.float32(1)))(pullback)
    if implementation == "xla":
        assert_close(actual, unsharded(operation)[1], operation.tolerance)
    else:
        assert all(np.isnan(each).all() for each in jax.tree.leaves(actual))


def test_state_lengths_and_dropout_under_explicit_sharding(implementation):
    case = Case(batch=(2, 4), layers=2, options={"time_major": True, "dropout": 0.5})
    weights, x, state = case.operands()
    lengths = np.arange(8).reshape(2, 4) % 7
    sharded = jax.device_put(x, NamedSharding(make_mesh(AxisType.Explicit), P(None, None, "data")))
    y, final = case.run(implementation, weights, sharded, state, lengths=lengths)
    assert y.sharding.is_equivalent_to(sharded.sharding, y.ndim)
    assert_close((y, final), case.run("xla", weights, x, state, lengths=lengths))


def test_the_drop_in_keeps_the_sharding_of_its_namesake(implementation):
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        x, w = jax.device_put(normal(0, (8, 4, 6)), P("data")), normal(1, (4, 4, 3))
        for options in ({}, {"out_sharding": P(None, "data")}):
            expected = jax.lax.conv_general_dilated(x, w, (1,), "SAME", **options)
            actual = jc.lax.conv_general_dilated(
                x, w, (1,), "SAME", implementation=implementation, **options
            )
            assert jax.typeof(actual) == jax.typeof(expected)
            assert_close(actual, expected)
