"""Linear recurrences in each of their usual spellings, and two models made of them.

`PROGRAMS[name](**sizes)` gives a function and its arguments. Sizes default to the benchmark's,
arrays are batch first, and the spellings of a shape get the same values.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Function = Callable[..., Array]
Program = tuple[Function, tuple[Any, ...]]

CHUNK = 64
DISTINCT_ROWS = 4099  # a prime, so that sequences and heads differ


def diagonal_scan(g: Array, x: Array) -> Array:
    def step(h: Array, g: Array, x: Array) -> tuple[Array, Array]:
        h = jnp.exp(g) * h + x
        return h, h

    return _scan(step, jnp.zeros_like(x[:, 0], jnp.float32), g, x)


def diagonal_associative(g: Array, x: Array) -> Array:
    return _associative_states(jnp.exp(_widen(g)), _widen(x)).astype(x.dtype)


def complex_scan(eigenvalues: Array, x: Array) -> Array:
    def step(h: Array, x: Array) -> tuple[Array, Array]:
        h = eigenvalues * h + x
        return h, h

    return _scan(step, jnp.zeros_like(x[:, 0]), x)


def complex_associative(eigenvalues: Array, x: Array) -> Array:
    return _associative_states(jnp.broadcast_to(eigenvalues, x.shape), x)


def selective_scan(u: Array, delta: Array, a: Array, b: Array, c: Array, d: Array) -> Array:
    def step(h: Array, u: Array, delta: Array, b: Array, c: Array) -> tuple[Array, Array]:
        h = jnp.exp(jnp.einsum("bd,dn->bdn", delta, a)) * h + jnp.einsum("bd,bn->bdn", delta * u, b)
        return h, jnp.einsum("bdn,bn->bd", h, c) + d * u

    return _scan(step, jnp.zeros((len(u), *a.shape), jnp.float32), u, delta, b, c)


def selective_outside(u: Array, *rest: Array) -> Array:
    return _selective(_scanned_states, *map(_widen, (u, *rest))).astype(u.dtype)


def selective_associative(u: Array, *rest: Array) -> Array:
    return _selective(_associative_states, *map(_widen, (u, *rest))).astype(u.dtype)


def _selective(
    states: Function, u: Array, delta: Array, a: Array, b: Array, c: Array, d: Array
) -> Array:
    decays = jnp.exp(jnp.einsum("btd,dn->btdn", delta, a))
    h = states(decays, jnp.einsum("btd,btn->btdn", delta * u, b))
    return jnp.einsum("btdn,btn->btd", h, c) + d * u


def gated_scan(q: Array, k: Array, v: Array, g: Array) -> Array:
    def step(s: Array, q: Array, k: Array, v: Array, g: Array) -> tuple[Array, Array]:
        s = jnp.exp(g)[..., None] * s + jnp.einsum("bhk,bhv->bhkv", k, v)
        return s, jnp.einsum("bhk,bhkv->bhv", q, s)

    return _scan(step, _no_memory(k, v), q, k, v, g)


def gated_outside(q: Array, *rest: Array) -> Array:
    return _gated(_scanned_states, *map(_widen, (q, *rest))).astype(q.dtype)


def gated_associative(q: Array, *rest: Array) -> Array:
    return _gated(_associative_states, *map(_widen, (q, *rest))).astype(q.dtype)


def _gated(states: Function, q: Array, k: Array, v: Array, g: Array) -> Array:
    s = states(jnp.exp(g)[..., None], jnp.einsum("bthk,bthv->bthkv", k, v))
    return jnp.einsum("bthk,bthkv->bthv", q, s)


def gated_chunked(q: Array, k: Array, v: Array, g: Array) -> Array:
    """Attention within chunks, and a scan over them. It overflows if gates forget quickly."""
    shape, dtype, chunk = v.shape, v.dtype, math.gcd(v.shape[1], CHUNK)

    def product(subscripts: str, *operands: Array) -> Array:
        narrow = (each.astype(dtype) for each in operands)
        return jnp.einsum(subscripts, *narrow, preferred_element_type=jnp.float32)

    q, k, v, g = (x.reshape(len(x), -1, chunk, *x.shape[2:]).swapaxes(2, 3) for x in (q, k, v, g))
    g = jnp.cumsum(_widen(g), axis=3)
    q, whole = q * jnp.exp(g), g[:, :, :, -1]
    updates = product("bchtk,bchtv->bchkv", k * jnp.exp(whole[:, :, :, None] - g), v)

    def step(s: Array, decay: Array, update: Array) -> tuple[Array, Array]:
        return decay[..., None] * s + update, s

    starts = _scan(step, jnp.zeros_like(updates[:, 0]), jnp.exp(whole), updates)
    scores = jnp.tril(product("bchtk,bchsk->bchts", q, k * jnp.exp(-g)))
    y = product("bchts,bchsv->bchtv", scores, v) + product("bchtk,bchkv->bchtv", q, starts)
    return y.astype(dtype).swapaxes(2, 3).reshape(shape)


def delta_scan(q: Array, k: Array, v: Array, g: Array, beta: Array) -> Array:
    def step(s: Array, q: Array, k: Array, v: Array, g: Array, beta: Array) -> tuple[Array, Array]:
        s = jnp.exp(g)[..., None, None] * s
        error = beta[..., None] * (v - jnp.einsum("bhk,bhkv->bhv", k, s))
        s = s + jnp.einsum("bhk,bhv->bhkv", k, error)
        return s, jnp.einsum("bhk,bhkv->bhv", q, s)

    return _scan(step, _no_memory(k, v), q, k, v, g, beta)


def _widen(x: Array) -> Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def _no_memory(k: Array, v: Array) -> Array:
    return jnp.zeros((len(k), *k.shape[2:], v.shape[-1]), jnp.float32)


def _scan(step: Callable[..., tuple[Array, Array]], start: Array, *inputs: Array) -> Array:
    """Scans axis 1. The step works in 32 bits, and the outputs take the first input's type."""

    def body(state: Array, slices: list[Array]) -> tuple[Array, Array]:
        state, y = step(state, *map(_widen, slices))
        return state, y.astype(inputs[0].dtype)

    return jax.lax.scan(body, start, [x.swapaxes(0, 1) for x in inputs])[1].swapaxes(0, 1)


def _scanned_states(decays: Array, drives: Array) -> Array:
    def step(h: Array, decay: Array, drive: Array) -> tuple[Array, Array]:
        h = decay * h + drive
        return h, h

    return _scan(step, jnp.zeros_like(drives[:, 0]), decays, drives)


def _associative_states(decays: Array, drives: Array) -> Array:
    return jax.lax.associative_scan(_compose, (decays, drives), axis=1)[1]


def _compose(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
    return second[0] * first[0], second[0] * first[1] + second[1]


class MambaBlock(nn.Module):
    channels: int
    states: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        width, channels, states = x.shape[-1], self.channels, self.states
        rank, rates = math.ceil(width / 16), jnp.arange(1.0, states + 1)
        u, gate = jnp.split(nn.Dense(2 * channels, use_bias=False)(nn.RMSNorm()(x)), 2, -1)
        u = nn.silu(nn.Conv(channels, (4,), padding="CAUSAL", feature_group_count=channels)(u))
        selection = nn.Dense(rank + 2 * states, use_bias=False)(u)
        delta, b, c = jnp.split(selection, [rank, rank + states], -1)
        delta = nn.softplus(nn.Dense(channels, bias_init=_log_step_sizes)(delta))
        a = -jnp.exp(self.param("log_a", lambda _: jnp.tile(jnp.log(rates), (channels, 1))))
        d = self.param("d", nn.initializers.ones, (channels,))
        y = selective_associative(u, delta, a, b, c, d)
        return x + nn.Dense(width, use_bias=False)(y * nn.silu(gate))


class S5Layer(nn.Module):
    states: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        width, states = x.shape[-1], self.states
        damping = self.param("log_damping", nn.initializers.constant(math.log(0.5)), (states,))
        frequency = self.param("frequency", lambda _: jnp.pi * jnp.arange(states))
        step_sizes = jnp.exp(self.param("log_step_sizes", _log_step_sizes, (states,)))
        b = self.param("b", nn.initializers.normal(width**-0.5), (2, width, states))
        c = self.param("c", nn.initializers.normal(states**-0.5), (2, states, width))
        d = self.param("d", nn.initializers.ones, (width,))
        poles = -jnp.exp(damping) + 1j * frequency
        eigenvalues = jnp.exp(poles * step_sizes)
        b, c = (eigenvalues - 1) / poles * (b[0] + 1j * b[1]), c[0] + 1j * c[1]

        def sequence(u: Array) -> Array:
            decays = jnp.broadcast_to(eigenvalues, (len(u), states))
            _, h = jax.lax.associative_scan(_compose, (decays, u @ b))
            return 2 * (h @ c).real + d * u

        y = nn.gelu(jax.vmap(sequence)(nn.LayerNorm()(x)))
        return x + y * nn.sigmoid(nn.Dense(width)(y))


class S5Classifier(nn.Module):
    width: int
    states: int
    layers: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.Dense(self.width)(x)
        for _ in range(self.layers):
            x = S5Layer(self.states)(x)
        return nn.Dense(10)(x.mean(axis=1))


def _log_step_sizes(key: Array, shape: Any, dtype: Any = jnp.float32) -> Array:
    return jax.random.uniform(key, shape, dtype, math.log(1e-3), math.log(1e-1))


def _drawer(dtype: str) -> Function:
    """Draws normal values, and maps them. Long arrays repeat rows, so they are quick to make."""
    rng = np.random.default_rng(0)

    def draw(shape: tuple[int, ...], transform: Callable[..., Any] = np.asarray) -> Array:
        size = min(math.prod(shape[:-1]), DISTINCT_ROWS), shape[-1]
        rows: np.ndarray = rng.standard_normal(size)
        if jnp.issubdtype(dtype, jnp.complexfloating):
            rows = rows + 1j * rng.standard_normal(size)
        return jnp.resize(transform(rows).astype(jnp.dtype(dtype)), shape)

    return draw


def _log_gate(z: np.ndarray) -> np.ndarray:
    """Gated linear attention's, which remembers for about 20 steps."""
    return -np.logaddexp(0, z) / 16


def _unit(z: np.ndarray) -> np.ndarray:
    return z / np.linalg.norm(z, axis=-1, keepdims=True)


def _diagonal_program(
    function: Function,
    *,
    batch: int = 8,
    steps: int = 4096,
    width: int = 2560,
    dtype: str = "bfloat16",
) -> Program:
    draw, shape = _drawer(dtype), (batch, steps, width)
    return function, (draw(shape, _log_gate), draw(shape))


def _complex_program(
    function: Function, *, batch: int = 32, steps: int = 4096, width: int = 256
) -> Program:
    draw = _drawer("complex64")
    eigenvalues = draw((width,), lambda z: np.linspace(0.9, 0.999, width) * z / abs(z))
    return function, (eigenvalues, draw((batch, steps, width)))


def _selective_program(
    function: Function,
    *,
    batch: int = 8,
    steps: int = 2048,
    channels: int = 1536,
    states: int = 16,
    dtype: str = "bfloat16",
) -> Program:
    draw, shape = _drawer(dtype), (batch, steps, channels)
    u, delta = draw(shape), draw(shape, lambda z: np.logaddexp(0, z - 4))
    b, c = (draw((batch, steps, states)) for _ in range(2))
    draw = _drawer("float32")
    a = draw((channels, states), lambda z: -np.arange(1, states + 1) * np.exp(z / 4))
    return function, (u, delta, a, b, c, draw((channels,)))


def _attention_program(
    function: Function,
    *,
    batch: int = 8,
    steps: int = 2048,
    heads: int = 8,
    keys: int = 64,
    values: int = 64,
    dtype: str = "bfloat16",
) -> Program:
    draw, shape = _drawer(dtype), (batch, steps, heads)
    q, k, v = draw((*shape, keys), _unit), draw((*shape, keys), _unit), draw((*shape, values))
    if function is delta_scan:
        beta = draw(shape, lambda z: 1 / (1 + np.exp(-z)))
        return function, (q, k, v, draw(shape, _log_gate), beta)
    return function, (q, k, v, draw(k.shape, _log_gate))


def _mamba_program(
    *, batch: int = 4, steps: int = 1024, width: int = 1024, channels: int = 2048, states: int = 16
) -> Program:
    return _model_program(MambaBlock(channels, states), (batch, steps, width))


def _s5_program(
    *, batch: int = 32, steps: int = 2048, width: int = 128, states: int = 128, layers: int = 4
) -> Program:
    return _model_program(S5Classifier(width, states, layers), (batch, steps, 1))


def _model_program(model: nn.Module, shape: tuple[int, ...]) -> Program:
    x = _drawer("float32")(shape)
    weights = jax.jit(model.init)(jax.random.key(0), x[:1, :1])

    def apply(weights: Any, x: Array) -> Any:
        return model.apply(weights, x)

    return apply, (weights, x)


_one_sequence = functools.partial(_diagonal_program, diagonal_associative, batch=1, width=256)

PROGRAMS: dict[str, Callable[..., Program]] = {
    "diagonal-scan": functools.partial(_diagonal_program, diagonal_scan),
    "diagonal-associative": functools.partial(_diagonal_program, diagonal_associative),
    "complex-scan": functools.partial(_complex_program, complex_scan),
    "complex-associative": functools.partial(_complex_program, complex_associative),
    "selective-scan": functools.partial(_selective_program, selective_scan),
    "selective-outside": functools.partial(_selective_program, selective_outside),
    "selective-associative": functools.partial(_selective_program, selective_associative),
    "gated-scan": functools.partial(_attention_program, gated_scan),
    "gated-outside": functools.partial(_attention_program, gated_outside),
    "gated-associative": functools.partial(_attention_program, gated_associative),
    "gated-chunked": functools.partial(_attention_program, gated_chunked),
    "delta-scan": functools.partial(_attention_program, delta_scan),
    "mamba": _mamba_program,
    "s5": _s5_program,
    "long": functools.partial(_one_sequence, steps=1_000_000),
    "longer": functools.partial(_one_sequence, steps=10_000_000),
}
