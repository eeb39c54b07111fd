"""Loops that people write besides RNNs, on values that punish a lost digit or a narrow range."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.signal
from jax import lax
from jax.nn import sigmoid
from jax.scipy.linalg import cho_solve

from stress.dice import Dice


@dataclasses.dataclass(frozen=True)
class Program:
    """`run(parameters, data)` gives results that a gradient comes from, and others."""

    description: str
    run: Callable[[Any, Any], tuple[Any, Any]]
    parameters: Any
    data: Any
    has_product: bool = True
    is_by_value: bool = False  # whether each of the other results is judged against its own size


def _batch(dice: Dice) -> tuple[int, ...]:
    return dice.pick((), (), (1,), (3,), (16,), (37,))


def _rotation(dice: Dice, size: int) -> np.ndarray:
    return np.linalg.qr(dice.rng.standard_normal((size, size)))[0]


def linear_system(dice: Dice) -> Program:
    size, batch = dice.pick(2, 5, 24, 64, 130, 300, 600), _batch(dice)
    radius, precision = dice.pick(0.99, 0.9999, 1.0, 1.002), dice.pick(None, None, "highest")
    steps = dice.pick(100, 400, 1500) if size < 100 else 100

    def run(a: Any, xs: Any) -> Any:
        def step(h: Any, x: Any) -> Any:
            return (jnp.dot(h, a, precision=precision) + x,) * 2

        return lax.scan(step, xs[0], 0.01 * xs)[1], ()

    xs = dice.rng.standard_normal((steps, *batch, size))
    about = f"{xs.shape}, radius {radius}, precision {precision}"
    return Program(about, run, radius * _rotation(dice, size), xs)


def diffusion(dice: Dice) -> Program:
    size, batch, mean = dice.pick(9, 64, 200, 640), _batch(dice), dice.pick(293.0, 101325.0)
    laplacian = np.eye(size, k=1) + np.eye(size, k=-1)
    laplacian -= np.diag(laplacian.sum(1))
    steps = dice.pick(200, 1000) if size < 100 else 200

    def run(field: Any, a: Any) -> Any:
        return lax.scan(lambda u, _: (u @ a, None), field, None, steps)[0] - mean, ()

    field = mean * (1 + 0.01 * dice.rng.standard_normal((*batch, size)))
    return Program(f"{field.shape} about {mean}", run, field, np.eye(size) + 0.1 * laplacian)


def tracker(dice: Dice) -> Program:
    axes, batch, origin = dice.pick(1, 2, 3), _batch(dice), dice.pick(1e3, 1e5, 5e6)
    motion, seen = np.eye(2 * axes) + np.eye(2 * axes, k=axes), np.eye(axes, 2 * axes)
    gain = np.vstack([0.3 * np.eye(axes), 0.05 * np.eye(axes)])
    is_closed_loop = dice.pick(False, True)  # The input's product then leaves the loop.

    def run(gain: Any, ys: Any) -> Any:
        a, h = motion.astype(ys.dtype), seen.astype(ys.dtype)
        closed = a - jnp.dot(gain, h @ a, precision="highest")

        def step(x: Any, y: Any) -> Any:
            if is_closed_loop:
                x = x @ closed.T + y @ gain.T
            else:
                x = x @ a.T
                x = x + (y - x @ h.T) @ gain.T
            return x, x[..., axes:]

        return lax.scan(step, jnp.concatenate([ys[0], 0 * ys[0]], -1), ys)[1], ()

    ys = origin + np.cumsum(8 + dice.rng.standard_normal((300, *batch, axes)), axis=0)
    return Program(f"{ys.shape} from {origin}, closed {is_closed_loop}", run, gain, ys)


def hidden_markov_model(dice: Dice) -> Program:
    states, batch = dice.pick(3, 8, 21, 100, 300), _batch(dice)
    transitions = 0.98 * np.eye(states) + 0.02 * np.eye(states, k=1)
    transitions += 10 ** dice.rng.uniform(-15, -8, (states, states))

    def run(log_emissions: Any, transitions: Any) -> Any:
        def step(alpha: Any, log_emission: Any) -> Any:
            alpha = (alpha @ transitions) * jnp.exp(log_emission)
            total = alpha.sum(-1, keepdims=True)
            return alpha / total, (jnp.log(total), alpha / total)

        first = jnp.zeros_like(log_emissions[0]).at[..., 0].set(1)
        return lax.scan(step, first, log_emissions)[1]

    # The filtered probabilities span 30 orders of magnitude, and the likely state jumps.
    log_emissions = dice.rng.uniform(-35, 0, (60, *batch, states))
    return Program(f"{log_emissions.shape}", run, log_emissions, transitions, is_by_value=True)


def sinkhorn(dice: Dice) -> Program:
    points, batch = dice.pick(13, 64, 128, 250, 700, 1500), dice.pick((), (1,), (4,), (16,))
    x, blur = np.linspace(0, 1, points).reshape(-1, *[1] * len(batch)), dice.pick(0.02, 0.05)
    centres = dice.rng.uniform([0.2, 0.6], [0.3, 0.8], (*batch, 2))
    a, b = (np.exp(-((x - centres[..., n]) ** 2) / 0.005) + 1e-6 for n in (0, 1))

    def run(histograms: Any, cost: Any) -> Any:
        (a, b), kernel = histograms, jnp.exp(-cost / blur)

        def step(_: Any, scalings: Any) -> Any:
            u = a / (kernel @ scalings[1])
            return u, b / (kernel.T @ u)

        u, v = lax.fori_loop(0, 20, step, (jnp.ones_like(a), jnp.ones_like(b)))
        return u * ((kernel * cost) @ v), (u, v)

    cost, histograms = (x.reshape(-1, 1) - x.ravel()) ** 2, (a / a.sum(0), b / b.sum(0))
    return Program(f"{a.shape}, blur {blur}", run, histograms, cost, is_by_value=True)


def jacobi(dice: Dice) -> Program:
    size, batch, orders = dice.pick(6, 40, 128, 400), _batch(dice), dice.pick(0, 6, 12)
    units = 10 ** dice.rng.uniform(-orders / 2, orders / 2, size)  # Each unknown has its own.
    a = (np.eye(size) + 0.8 * _rotation(dice, size)) * units / units[:, None]

    def run(b: Any, a: Any) -> Any:
        def step(_: Any, x: Any) -> Any:
            return x + (b * units.astype(b.dtype) - x @ a) / jnp.diag(a)

        return lax.fori_loop(0, 60, step, jnp.zeros_like(b)) / units.astype(b.dtype), ()

    b = dice.rng.standard_normal((*batch, size))
    return Program(f"{b.shape} over {orders} orders", run, b, a)


def biquad(dice: Dice) -> Program:
    hertz, kind, channels = dice.pick(5, 30, 200), dice.pick("high", "low"), dice.pick(2, 7, 32)

    def run(xs: Any, coefficients: Any) -> Any:
        b, a = coefficients

        def step(z: Any, x: Any) -> Any:
            y = b[0] * x + z[0]
            return (b[1] * x - a[1] * y + z[1], b[2] * x - a[2] * y), y

        return lax.scan(step, (jnp.zeros_like(xs[0]),) * 2, xs)[1], ()

    xs = 0.3 + 0.1 * dice.rng.standard_normal((4000, channels))
    coefficients = scipy.signal.butter(2, hertz, kind, fs=48000)
    return Program(f"{kind} pass at {hertz} Hz", run, xs, coefficients, has_product=False)


def moving_average(dice: Dice) -> Program:
    rate, mean, units = dice.pick(1e-2, 1e-3, 1e-4), dice.pick(300.0, 1e6), dice.pick(3, 16, 50)
    is_centred = dice.pick(False, True)

    def run(xs: Any, offset: Any) -> Any:
        def step(h: Any, x: Any) -> Any:
            return (0.9 * h + (x + offset) if is_centred else h + rate * (x - h),) * 2

        first = jnp.full_like(xs[0], 0 if is_centred else mean)
        return lax.scan(step, first, xs)[1] - first, ()

    xs = mean + dice.pick(1, 30) * dice.rng.standard_normal((4000, units))
    about = f"rate {rate} about {mean}, centred {is_centred}"
    return Program(about, run, xs, np.full(units, -mean), has_product=False)


def compensated_sum(dice: Dice) -> Program:
    units, is_two_sum = dice.pick(4, 9, 40), dice.pick(False, True)

    def run(scale: Any, xs: Any) -> Any:
        def step(state: Any, x: Any) -> Any:
            old, lost = state
            if is_two_sum:
                rough = old + x
                lost = lost + ((old - rough) + x)
                return (rough + lost, lost - ((rough + lost) - rough)), None
            new = old + (x - lost)
            return (new, (new - old) - (x - lost)), None

        return scale * lax.scan(step, (jnp.ones_like(xs[0]), jnp.zeros_like(xs[0])), xs)[0][0], ()

    xs = np.broadcast_to(dice.rng.uniform(0.05, 0.5, units), (5000, units))
    return Program(f"by two sums {is_two_sum}", run, np.ones(units), xs, has_product=False)


def _gru(weights: Any, xs: Any) -> Any:
    def step(h: Any, x: Any) -> Any:
        (a, b, c), (d, e, f) = jnp.split(x @ weights[0], 3, -1), jnp.split(h @ weights[1], 3, -1)
        return (h + sigmoid(a + d) * (jnp.tanh(c + sigmoid(b + e) * f) - h),) * 2

    return lax.scan(step, jnp.zeros((*xs.shape[1:-1], len(weights[1])), xs.dtype), xs)[1]


def _gru_weights(dice: Dice, inputs: int, hidden: int) -> list[np.ndarray]:
    return [dice.rng.standard_normal((n, 3 * hidden)) / n**0.5 for n in (inputs, hidden)]


def reservoir(dice: Dice) -> Program:
    """With one sequence XLA keeps all digits, and chaos magnifies any that we would lose."""
    size, batch, gain = dice.pick(30, 128, 300, 1000), dice.pick((), (1,)), dice.pick(1.5, 2.0)

    def run(drive: Any, given: Any) -> Any:
        def step(h: Any, x: Any) -> Any:
            return (jnp.tanh(h @ given[0] + x @ drive),) * 2

        return lax.scan(step, jnp.zeros((*batch, size), drive.dtype), given[1])[1], ()

    r, xs = gain * _rotation(dice, size), dice.rng.standard_normal((30, *batch, 20))
    drive = 0.03 * dice.rng.standard_normal((20, size))
    return Program(f"{size} units, batch {batch}, gain {gain}", run, drive, (r, xs))


def huge_weight(dice: Dice) -> Program:
    hidden, size = dice.pick(32, 100, 256, 640), dice.pick(1e6, 1e12, 1e25)
    weights, xs = _gru_weights(dice, 16, hidden), dice.rng.standard_normal((12, 16, 16))
    # It shuts a reset gate, from a unit that stays well above 0.
    source, gate = dice.rng.integers(hidden, size=2)
    xs[..., 0], weights[0][0, [source, 2 * hidden + source]] = 1, 8
    weights[1][source, hidden + gate] = -size

    def run(xs: Any, weights: Any) -> Any:
        return _gru(weights, xs), ()

    return Program(f"{size} among {hidden} units", run, xs, weights)


def metric_with_gaps(dice: Dice) -> Program:
    hidden, batch, gap = dice.pick(10, 32, 128), _batch(dice), dice.pick(np.nan, np.inf)
    way = dice.pick("beside the loss", "as a target", "in the loop")
    xs, held_out = dice.rng.standard_normal((2, 24, *batch, 16))
    held_out[12:, ..., 3:5] = gap

    def run(weights: Any, given: Any) -> Any:
        ys = _gru(weights, given[0])
        if way == "beside the loss":
            return ys, _gru(weights, given[1])
        if way == "as a target":
            return ys - jnp.nan_to_num(lax.stop_gradient(_gru(weights, given[1]))), ()

        def step(state: Any, now: Any) -> Any:
            level = 0.5 * state[0] + now[0]
            return (level, 0.9 * state[1] + jnp.abs(level * now[1][..., 3:4])), level

        (_, error), levels = lax.scan(step, (ys[0], ys[0] ** 2), (ys, given[1]))
        return levels, error

    about = f"{gap} {way}, {hidden} units, batch {batch}"
    return Program(about, run, _gru_weights(dice, 16, hidden), (xs, held_out))


def infinite_slope(dice: Dice) -> Program:
    """A root of 0 that only `stop_gradient` or a comparison reads."""
    size, batch = dice.pick(4, 10, 48), _batch(dice)
    way = dice.pick("a normaliser", "a threshold", "an input")

    def run(w: Any, xs: Any) -> Any:
        def step(state: Any, x: Any) -> Any:
            h, rms = state
            g = (h @ w - x) * (x > 0)
            rms = jnp.sqrt(0.9 * rms**2 + 0.1 * g**2)
            if way == "a normaliser":
                return (h - 0.1 * g / lax.stop_gradient(rms + 0.1), rms), rms
            bound = rms if way == "a threshold" else jnp.sqrt(jnp.square(x * (x > 0) * w[0]))
            return (jnp.where(bound > 0, h - 0.1 * g, 0.9 * h), rms), rms

        (h, _), sizes = lax.scan(step, (jnp.ones_like(xs[0]), jnp.zeros_like(xs[0])), xs)
        return h, sizes

    xs = dice.rng.standard_normal((10, *batch, size))
    return Program(f"{way}, {xs.shape}", run, 0.5 * _rotation(dice, size), xs)


def kalman_filter(dice: Dice) -> Program:
    """A vague prior meets precise measurements, so each update cancels most of the covariance."""
    axes, batch = dice.pick(1, 2, 3), dice.pick(1, 3, 37)
    prior, spread = dice.pick((1e2, 0.1), (1e3, 0.1), (1.0, 3e-3))
    motion, seen = np.eye(2 * axes) + 0.1 * np.eye(2 * axes, k=axes), np.eye(axes, 2 * axes)

    def likelihood(log_noise: Any, ys: Any) -> Any:
        a, h, eye = (each.astype(ys.dtype) for each in (motion, seen, np.eye(2 * axes)))
        q, r = jnp.diag(jnp.exp(log_noise[axes:])), jnp.diag(jnp.exp(log_noise[:axes]))

        def step(state: Any, y: Any) -> Any:
            mean, covariance = a @ state[0], a @ state[1] @ a.T + q
            root, surprise = jnp.linalg.cholesky(h @ covariance @ h.T + r), y - h @ mean
            gain = cho_solve((root, True), h @ covariance).T
            kept, distance = eye - gain @ h, surprise @ cho_solve((root, True), surprise)
            state = mean + gain @ surprise, kept @ covariance @ kept.T + gain @ r @ gain.T
            return state, distance / 2 + jnp.log(jnp.diag(root)).sum()

        return lax.scan(step, (0 * eye[0], prior * eye), ys)[1]

    def run(log_noise: Any, ys: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return jax.vmap(likelihood, (None, 0))(log_noise, ys), ()

    ys = np.cumsum(0.02 + spread * dice.rng.standard_normal((batch, 200, axes)), axis=1)
    log_noise = 2 * np.log(spread) + dice.rng.uniform(-1, 1, 3 * axes)
    return Program(f"{ys.shape}, prior {prior}", run, log_noise, ys, has_product=False)


def direct_form_filter(dice: Dice) -> Program:
    """Its feedback's terms are far larger than their sum."""
    (order, cutoff), batch = dice.pick((6, 0.15), (12, 0.35), (20, 0.45), (30, 0.5)), _batch(dice)

    def run(coefficients: Any, xs: Any) -> Any:
        b, a = coefficients

        def step(z: Any, x: Any) -> Any:
            y = b[0] * x + z[..., :1]
            shifted = jnp.concatenate([z[..., 1:], jnp.zeros_like(y)], -1)
            return shifted + b[1:] * x - a[1:] * y, y

        return lax.scan(step, jnp.zeros((*batch, order), xs.dtype), xs)[1], ()

    xs, coefficients = (
        dice.rng.standard_normal((1000, *batch, 1)),
        scipy.signal.butter(order, cutoff),
    )
    return Program(f"order {order}, batch {batch}", run, coefficients, xs, has_product=False)


def constrained_crf(dice: Dice) -> Program:
    """Forbidden transitions score -inf, and the forward scores grow with every step."""
    tags, batch, steps = dice.pick(3, 5, 9), _batch(dice), dice.pick(300, 1000)
    # Each tag can follow itself, so no score is the log of an empty sum.
    is_allowed = (dice.rng.random((tags, tags)) < 0.5) | np.eye(tags, dtype=bool)

    def run(scores: Any, _: Any) -> Any:
        transitions, emissions = jnp.where(is_allowed, scores[0], -jnp.inf), scores[1]

        def step(state: Any, emission: Any) -> Any:
            alpha = jax.nn.logsumexp(state[0][..., None] + transitions, -2) + emission
            return (alpha, (state[1][..., None] + transitions).max(-2) + emission), None

        alpha, best = lax.scan(step, (emissions[0],) * 2, emissions[1:])[0]
        return jax.nn.logsumexp(alpha, -1, keepdims=True), best

    scores = dice.rng.standard_normal((tags, tags)), dice.rng.standard_normal((steps, *batch, tags))
    return Program(f"{scores[1].shape}", run, scores, (), has_product=False)


def eccentric_orbit(dice: Dice) -> Program:
    """Each close pass magnifies the errors so far."""
    eccentricity, orbits = dice.pick(0.5, 0.8, 0.9), dice.pick(8, 37)

    def run(start: Any, _: Any) -> Any:
        def slope(s: Any) -> Any:
            pull = jnp.sum(s[:, :2] ** 2, -1, keepdims=True) ** -1.5
            return 0.005 * jnp.concatenate([s[:, 2:], -pull * s[:, :2]], -1)

        def step(s: Any, _: Any) -> Any:
            c = slope(s + (b := slope(s + (a := slope(s)) / 2)) / 2)
            return (s + (a + 2 * b + 2 * c + slope(s + c)) / 6,) * 2

        return lax.scan(step, start, None, 1500)[1], ()

    far = 1 + eccentricity
    start = np.array([far, 0, 0, ((1 - eccentricity) / far) ** 0.5])
    start = start + 0.003 * dice.rng.standard_normal((orbits, 4))
    return Program(f"{orbits} of eccentricity {eccentricity}", run, start, (), has_product=False)


FAMILIES = (
    *(linear_system, diffusion, tracker, hidden_markov_model, sinkhorn, jacobi, biquad),
    *(moving_average, compensated_sum, reservoir, huge_weight, metric_with_gaps, infinite_slope),
    *(kalman_filter, direct_form_filter, constrained_crf, eccentric_orbit),
)
