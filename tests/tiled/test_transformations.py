"""A tiled scan keeps plain JAX's meaning under each transformation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import jax_cudnn as jc
from jax_cudnn._jax import jaxprs
from tests.tiled.support import assert_same, check, compose, draw, gates, launches, on_cpu
from tests.tiled.test_matrix_states import associative, over_time, scanned

B, T, D, N = 4, 13, 5, 4
OPERANDS = -gates(0, D, N), gates(1, B, T, D), draw(2, B, T, N)


def selective(states, a, delta, b):
    h = states(jnp.exp(delta[..., None] * a), delta[..., None] * b[:, :, None])
    return (h * b[:, :, None]).sum(-1)


def in_body(a, delta, b):
    def step(h, delta, b):
        h = jnp.exp(delta[..., None] * a) * h + delta[..., None] * b[:, None]
        return h, (h * b[:, None]).sum(-1)

    return over_time(step, 0 * delta[:, 0, :, None] * a, delta, b)[1]


def total(f):
    return lambda *args: jnp.sin(f(*args)).sum()


def second_derivative(f):
    return jax.grad(lambda *args: jnp.square(jax.grad(total(f))(*args)).sum(), (0, 1))


def per_example(f):
    return jax.vmap(jax.grad(lambda a, *x: total(f)(a, *(y[None] for y in x))), (None, 0, 0))


def ensemble(f):
    return lambda a, *x: jax.vmap(jax.grad(total(f), (0, 2)), (0, None, None))(
        a * np.float32([[[1]], [[2]]]), *x
    )


def over_layers(f):
    def layers(a, delta, b):
        return lax.scan(
            lambda x, a: (jax.nn.sigmoid(f(a, x, b)), None), delta, jnp.stack([a, 2 * a])
        )[0]

    return jax.grad(total(layers), (0, 1, 2))


TRANSFORMS = {
    "jvp": lambda f: lambda *args: jax.jvp(f, args, args),
    "linearize": lambda f: lambda *args: jax.linearize(f, *args)[1](*args),
    "jacrev": lambda f: jax.jacrev(lambda *args: f(*args)[0, -1]),
    "checkpoint": lambda f: jax.grad(total(jax.checkpoint(f)), (0, 1, 2)),
    "one gradient": lambda f: jax.grad(total(jax.jit(f)), 2),
    **{f.__name__: f for f in (second_derivative, per_example, ensemble, over_layers)},
}
SPELLINGS = [in_body, *(functools.partial(selective, f) for f in (scanned, associative))]
each_spelling = pytest.mark.parametrize("f", SPELLINGS[::2], ids=["in body", "associative"])


@each_spelling
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations(passes, name, f):
    ours, plain = (jax.jit(TRANSFORMS[name](each)) for each in (jc.accelerate(f), f))
    assert name == "jvp" or launches(ours, *OPERANDS)
    assert_same(ours(*OPERANDS), on_cpu(plain, *OPERANDS), 1e-4)


def test_a_linear_scan_can_be_transposed(passes):
    def f(x):
        return lax.associative_scan(compose, (gates(0, T, D), x))[1]

    def transposed(f, x):
        return jax.linear_transpose(f, x)(x)

    ours, plain = (jax.jit(functools.partial(transposed, g)) for g in (jc.accelerate(f), f))
    assert_same(ours(draw(1, T, D)), on_cpu(plain, draw(1, T, D)))


@each_spelling
def test_checkify_finds_a_nan(passes, f):
    checked = jax.jit(checkify.checkify(jc.accelerate(f), checkify.nan_checks))
    assert checked(*OPERANDS)[0].get() is None
    assert "nan" in checked(OPERANDS[0] * np.inf, 0 * OPERANDS[1], OPERANDS[2])[0].get()


def test_a_nan_that_no_gradient_reaches_stays_where_it_is(passes):
    def f(a, x):
        def step(state, x):
            h, spoiled = state
            h, spoiled = a * h + x, spoiled * h.real * np.nan
            return (h, spoiled), (h, spoiled)

        return lax.scan(step, (jnp.zeros(D, x.dtype), jnp.ones(D)), x)[1]

    def gradient(f):
        return jax.jit(
            jax.grad(lambda *args: (lambda y: (y[0].imag.sum(), y[1]))(f(*args)), has_aux=True)
        )

    operands = gates(0, D), draw(1, T, D, dtype="complex64")
    assert launches(gradient(jc.accelerate(f)), *operands)
    assert_same(gradient(jc.accelerate(f))(*operands)[0], on_cpu(gradient(f), *operands)[0])


def test_a_result_that_nothing_reads_is_not_written(as_on_a_gpu, always_ours):
    def f(a, x):
        return jnp.square(jc.lax.associative_scan(compose, (a, x))[1]).sum()

    program = jax.make_jaxpr(jax.grad(f, (0, 1)))(gates(0, 64, 32), draw(1, 64, 32))
    equations = jaxprs.all_equations(jaxprs.pruned(program.jaxpr))
    kernels = [each.params["kernel"] for each in equations if each.primitive.name == "jax_cudnn"]
    forward, backward = kernels
    assert forward.is_read == backward.flow.outputs == (False, True)


@pytest.mark.parametrize("f", SPELLINGS, ids=["in body", "scanned", "associative"])
@pytest.mark.parametrize("mode", ["automatic", "manual"])
def test_a_sharded_batch(as_on_a_gpu, always_ours, f, mode):
    mesh = jax.make_mesh(
        (2,), ("batch",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")
    )
    specs = jax.P(), jax.P("batch"), jax.P("batch")
    operands = [
        jax.device_put(x, jax.NamedSharding(mesh, s)) for x, s in zip(OPERANDS, specs, strict=True)
    ]
    mapped = jax.shard_map(f, mesh=mesh, in_specs=specs, out_specs=specs[1])
    ours = jc.accelerate(mapped if mode == "manual" else f)
    assert launches(ours, *operands)
    found, expected = (jax.jit(jax.grad(total(g), (0, 1, 2))) for g in (ours, f))
    assert_same(found(*operands), expected(*OPERANDS), 1e-4)


def test_with_x64_enabled(passes, x64):
    check(SPELLINGS[2], *OPERANDS)


def test_a_symbolic_batch_is_left_to_xla(as_on_a_gpu, always_ours):
    (batch,) = jax.export.symbolic_shape("batch")
    types = [jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype) for x in OPERANDS[1:]]
    exported = jax.export.export(jax.jit(jc.accelerate(SPELLINGS[2])), platforms=["cpu"])
    assert_same(exported(OPERANDS[0], *types).call(*OPERANDS), SPELLINGS[2](*OPERANDS))
