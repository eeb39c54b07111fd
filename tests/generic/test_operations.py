"""Each primitive that a whole step may hold, in both forms, against JAX's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import linalg, special

import jax_cudnn as jc
from tests.generic.support import check
from tests.tiled.support import draw

STEPS, BATCH = 9, 3


def definite(m):
    return m @ m.T + jnp.eye(len(m))


def solves(m, x, i):
    a = m + 4 * jnp.eye(4)
    flags = (False, True)
    return sum(
        lax.linalg.triangular_solve(
            a, x, left_side=left, lower=lower, transpose_a=turns, unit_diagonal=left == turns
        )
        for left in flags
        for lower in flags
        for turns in flags
    )


def scatters(m, x, i):
    rows = jnp.stack([i, i + 1, i])
    return (
        m.at[i].set(x[0])
        + m.at[rows, 1].add(x[0, :3])
        + m.at[:, i].max(x[1], mode="clip")
        + m.at[i, 2].multiply(x[2, 2], unique_indices=True)
        + m.at[1:3].min(x[:2])
        + lax.dynamic_update_slice(m, x[:2, :3], (i, 1 - i))
    )


def gathers(m, x, i):
    rows = jnp.stack([i, 2 - i, i, 7])
    return (
        m[rows]
        + jnp.take(m, rows, axis=1, mode="fill", fill_value=0.5)
        + jnp.take_along_axis(m, x.argmax(1)[:, None], 1)
        + lax.dynamic_slice(m, (i, -i), (2, 4)).sum(0)
        + jnp.roll(x * m, i, 0)
        + x[i] * m[0]
    )


def moves(m, x, i):
    padded = lax.pad(m[:2, ::2], x[0, 0], ((1, 0, 1), (-1, 1, 2)))
    parts = jnp.split(m.reshape(2, 8), [3], 1)
    tiled = jnp.tile(m[0, :2], (4, 2)) + jnp.stack(jnp.unstack(m)[::-1], 1)
    return m.T[::-1] + padded + jnp.concatenate(parts[::-1], 1).reshape(4, 4) + tiled * jnp.tril(m)


def reductions(m, x, i):
    totals = m.sum() + m.max(0) + m.min(1)[:, None] + m.prod(0) + jnp.trace(m) + m.std()
    running = m.cumsum(0) + lax.cumprod(m, 1, reverse=True) + lax.cummax(m, 1)
    flags = (m > 0).any(0) + 2 * (m > -0.5).all(1) + m.argmin(0) + (m > 0).sum()
    return (totals + running + flags + jax.nn.softmax(m) + jnp.sort(m, 0)) / 40


def functions(m, x, i):
    z, unit = m + x, jnp.tanh(m) / 2
    of_any = jnp.sin, jnp.cos, jnp.arctan, jnp.arcsinh, jnp.exp2, jnp.expm1, special.erf, jnp.round
    of_any += jax.nn.gelu, jax.nn.softplus, jax.nn.relu, jnp.floor, jnp.sign, jnp.abs, jnp.sinh
    of_unit = jnp.arcsin, jnp.arctanh, jnp.log1p, jnp.tan, special.erfinv, jax.nn.sigmoid
    of_positive = jnp.log, jnp.sqrt, lax.rsqrt, jnp.cbrt, lambda a: a**-3 + a**x + a % 0.7 + a**i
    results = [*(f(z) for f in of_any), *(f(unit) for f in of_unit), jnp.arctan2(m, x)]
    return sum([*results, *(f(1 + unit) for f in of_positive)]) / 30


def lookups(m, x, i):
    curve = jnp.interp(m, jnp.linspace(-1, 1, 6), x.ravel()[:6])
    gamma = special.gammaln(4 + 2 * m) + special.gammaln(m / 8 - 1.5)
    return curve + jnp.polyval(x[0], m) / 4 + gamma / 9 + jax.scipy.stats.norm.cdf(m)


def branches(m, x, i):
    cases = lambda a: jnp.log(a[0, 0] - 1e3) * a, lambda a: a @ a, lambda a: jnp.sin(a.T)
    return lax.switch(1 + (i > 1), cases, m) + lax.cond(
        x[0, 0] > 0, jnp.sqrt, jnp.zeros_like, x[0, 0] + 0 * m[1, 1]
    )


STEP_FUNCTIONS = {
    "products": lambda m, x, i: (
        m @ x @ m + jnp.einsum("ij,ik->jk", m, m) + jnp.outer(m[0], m[:, 1])
    ),
    "cholesky": lambda m, x, i: linalg.cho_solve((jnp.linalg.cholesky(definite(m)), True), x),
    "solve": lambda m, x, i: jnp.linalg.solve(m + 3 * jnp.eye(4)[::-1], x),
    "inverse": lambda m, x, i: jnp.linalg.inv(m + 3 * jnp.roll(jnp.eye(4), 1, 0)),
    "slogdet": lambda m, x, i: (
        m.T * jnp.multiply(*jnp.linalg.slogdet(m + 3 * jnp.eye(4)[::-1])) / 4
    ),
    "inner loop": lambda m, x, i: lax.scan(
        lambda a, row: (jnp.sin(a.T) + row, a[0]), m, x, reverse=True
    )[1],
} | {
    f.__name__: f
    for f in (solves, scatters, gathers, moves, reductions, functions, lookups, branches)
}


def loop_of(function):
    def run(start, xs, indices):
        def step(m, given):
            new = function(m, *given)
            return jnp.tanh(new + given[0] / 4), new

        return lax.scan(step, start, (xs, indices))

    return run


def arguments(*batch):
    indices = np.random.default_rng(0).integers(-6, 7, (*batch, STEPS), np.int32)
    return draw(1, *batch, 4, 4) / 3, draw(2, *batch, STEPS, 4, 4), indices


@pytest.mark.parametrize("name", STEP_FUNCTIONS)
def test_a_batch_of_small_matrices_keeps_its_values_and_gradients(kernels, form, name):
    check(jax.vmap(loop_of(STEP_FUNCTIONS[name])), *arguments(BATCH), tolerance=2e-4)


@pytest.mark.parametrize("name", STEP_FUNCTIONS)
def test_one_sequence_keeps_all_of_float64s_digits(kernels, x64, name):
    start, xs, indices = arguments()
    given = start.astype(np.float64), xs.astype(np.float64), indices.astype(np.int64)
    check(loop_of(STEP_FUNCTIONS[name]), *given, tolerance=1e-11)


def test_a_matrix_that_is_not_positive_definite_gives_nan_in_its_own_sequence(kernels, form):
    def factored(m, x, i):
        return jnp.linalg.cholesky(definite(m) - 50 * (i == 6))

    start, xs, indices = arguments(BATCH)
    indices[:] = 0
    indices[1, 4] = 6
    check(jax.vmap(loop_of(factored)), start, xs, indices)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"])
def test_integers_wrap_divide_and_shift_as_in_xla(kernels, form, x64, dtype):
    limits = np.iinfo(dtype)
    edges = np.array([limits.min, limits.max, 0, 1, 5, 70, limits.max - 1, limits.max // 3], dtype)
    edges[4] = ~edges[2]

    def step(state, x):
        a, b = state[:, None], x[None]
        shifts = lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic
        pairs = [f(a, b) for f in (lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, *shifts)]
        singles = [-state, ~state, jnp.abs(state), jnp.sign(state), state**3, state ^ x]
        return jnp.roll(state, 1), (pairs, singles, state.argmax(), (state > 4).sum())

    check(lambda *given: lax.scan(step, *given), edges, np.tile(edges, (STEPS, 1)), grad=False)


def test_casts_saturate_and_argmax_takes_nan_and_the_first_of_equals(kernels, form):
    def step(state, x):
        z = state * x
        casts = [z.astype(dtype) for dtype in ("int8", "uint8", "int32", "uint32", "bool")]
        places = z.argmax(), z.argmin(), z[1:].argmax(), jnp.argsort(z)
        return jnp.roll(state, 1), (
            casts,
            places,
            z.max(),
            lax.bitcast_convert_type(state, "int32"),
        )

    start = np.array([np.nan, 3e9, -3e9, np.inf, 2.7, -2.7, 0, np.inf, 300], np.float32)
    check(lambda *given: lax.scan(step, *given), start, np.ones((STEPS, 9), np.float32), grad=False)


def test_float64s_quotients_and_roots_are_right_over_its_whole_range(kernels, x64):
    sizes = [0, 1, 3, np.pi, 1e-300, 3e-280, 2e-150, 7e150, 1e300, 1.7e308, np.inf, np.nan]
    edges = np.array([*sizes, *(-size for size in sizes[:5]), -np.inf])

    def step(state, x):
        return jnp.roll(state, 1), (state / x, jnp.sqrt(state), lax.rsqrt(state))

    given = edges, np.tile(edges, (len(edges), 1))
    actual = jax.jit(lambda *a: jc.lax.scan(step, *a, implementation="fused"))(*given)[1]
    states = np.stack([np.roll(edges, n) for n in range(len(edges))])
    with np.errstate(all="ignore"):
        expected = states / edges, np.sqrt(states), 1 / np.sqrt(states)
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=3e-16, atol=1e-307)


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_keys_that_depend_on_the_state_give_jaxs_own_draws(kernels, form, make_key):
    def run(scale, seed):
        def step(state, _):
            h, key, count = state
            key, first, second = jax.random.split(jax.random.fold_in(key, h.argmax()), 3)
            noise = jax.random.normal(first, h.shape) + jax.random.categorical(second, h)
            h = jnp.tanh(scale * jnp.roll(h, count) + noise)
            return (h, key, count + 1), (h, jax.random.bits(second, (2,), "uint8"))

        (_, key, count), outputs = lax.scan(step, (jnp.zeros(5), make_key(seed), 0), length=STEPS)
        return jax.random.key_data(key), count, outputs

    check(jax.vmap(run, (None, 0)), draw(0, 5), np.arange(BATCH))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_16_bit_state_is_rounded_as_the_program_rounds_it(kernels, form, dtype):
    def run(scale, start, xs):
        return lax.scan(lambda h, x: ((h := jnp.roll(h, 1) * scale + x), h), start, xs)

    given = draw(0, 9, dtype=dtype) / 2, draw(1, 9, dtype=dtype), draw(2, STEPS, 9, dtype=dtype)
    check(run, *(a.astype(dtype) for a in given), tolerance=2e-2)
