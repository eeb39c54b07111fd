"""Launches every fused tiling and a sample of the other handlers, for compute-sanitizer."""

import argparse
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterable
from typing import Any
from unittest import mock

# Each array gets an allocation of its own, so that a stray access can't land in XLA's pool.
os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")

# The tests' settings, before JAX starts.
import tests.conftest  # noqa: F401

# isort: split
import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn as jc
from benchmarks.tilings import bare_recurrence
from jax_cudnn._recurrence import device, matrices
from jax_cudnn._recurrence.chain import Chain
from jax_cudnn._rnn import cells
from jax_cudnn._tiled import tiling as tiled_tiling
from stress.linear import on_tiled_kernels
from stress.steps import on_generic_kernels
from tests.checks import with_gradients
from tests.conv import depthwise_cases
from tests.generic.support import launches as generic_launches
from tests.rnn.cases import BOTH, Case
from tests.rnn.test_fused import DTYPES, TILINGS, WITH_ONE_MATMUL
from tests.scan import bodies, test_in_place
from tests.test_ctc import batch, loss_and_gradient
from tests.tiled import support, test_causal, test_matrix_states
from tests.transforms.operations import OPERATIONS

STEPS, DEPTHWISE_PROBLEMS = 6, 24
CELLS = (cells.lstm(), *WITH_ONE_MATMUL, cells.lstm((-1.0, 1.0)))
LSTMS = {
    "grid": ("grid_1x16x8", "float32", 11, 132),
    "split-grid": ("grid_2x64x16", "bfloat16", 11, 132),
    "grid-of-three-groups": ("grid_4x16x24", "float16", 11, 132),
    "full-grid": (
        "grid_4x16x32",
        "bfloat16",
        35,
        2048,
    ),  # in pairs of groups, and in several launches
    "projected-grid": ("grid_4x32x24", "float32", 11, 132, 12),
    "projected-block": ("cluster_1x64x8", "bfloat16", 11, 64, 64),
    "projected-cluster": ("cluster_4x32x8", "float32", 11, 128, 44),
}


def check_finite(name: str, results: Any) -> None:
    assert all(np.isfinite(np.float32(each)).all() for each in jax.tree.leaves(results)), name
    print(name, flush=True)


def fused(n: int, tiling: str) -> None:
    """The two passes alone, which spares the sanitizer the products around them."""
    hidden, sequences = TILINGS[tiling], int(tiling.rpartition("x")[2]) - 1  # not quite full
    for k, units in enumerate((hidden, hidden - 4, hidden // 8 * 5)):
        cell, dtype = CELLS[(3 * n + k) % len(CELLS)], DTYPES[(n + k) % 3]
        run, from_input = bare_recurrence(cell, dtype, tiling, STEPS, sequences, units, k > 0)
        # A state so large that a float32 forward pass runs again, with a scale for each step.
        step = with_gradients(functools.partial(run, initial=100.0))
        check_finite(f"{tiling} {cell.name} {dtype}", step(from_input))


def lstm(tiling: str, dtype: str, batch: int, hidden: int, proj_size: int | None = None) -> None:
    cell, sizes = cells.lstm(is_projected=bool(proj_size)), (STEPS, batch, hidden)
    run, from_input = bare_recurrence(cell, dtype, tiling, *sizes, True, proj_size)
    check_finite(f"{tiling} {dtype}, hidden {hidden}", with_gradients(run)(from_input))


def exact(tiling: str, batch: int, hidden: int, proj_size: int | None = None) -> None:
    """An LSTM with a projection, or a GRU, whose three gates have a layout of their own."""
    cell = cells.lstm(is_projected=True) if proj_size else cells.WITH_ONE_STATE["gru"]
    cell = dataclasses.replace(cell, is_exact=True)
    sizes = STEPS, batch, hidden
    run, from_input = bare_recurrence(cell, "float32", tiling, *sizes, True, proj_size)
    check_finite(f"{tiling} exact, hidden {hidden}", with_gradients(run)(from_input))


def streamed(tiling: str, hidden: int) -> None:
    run, from_input = bare_recurrence(cells.lstm(), "float32", tiling, STEPS, 5, hidden)
    run.args[0][0][..., 0, 0] = 1e5
    check_finite(f"{tiling} with a huge weight", with_gradients(run)(from_input))


# With a feed, no matmul is left to cuBLAS.
ALWAYS_FED = mock.patch.object(device, "feed_microseconds", lambda *_: -1)


def stack(mode: str, dtype: str, hidden: int, **options: Any) -> None:
    """Every matmul is a bridge, as racecheck itself fails on cuBLAS's in 16 bits."""
    case = Case(mode, 90, (3,), 24, hidden, layers=2, dtype=dtype).but(**options)
    weights, x, state = case.operands()
    with mock.patch.object(
        Chain, "runs", lambda own, _: [Chain(own.problem, own.parts, is_run=True)]
    ):
        results = with_gradients(lambda x: case.run("fused", weights, x, state))(x)
    check_finite(f"a stack of {mode}s", results)


def feed(mode: str, dtype: str, inputs: int, tiling: str) -> None:
    case = Case(mode, 11, (7,), inputs, 40, directions=BOTH, dtype=dtype)
    run = functools.partial(case.run, "fused", tuning=jc.Tuning(algorithm=tiling))
    with ALWAYS_FED:
        results = jax.jit(run)(*case.operands())
    check_finite(f"a feed of {inputs} on {tiling}", results)


def gradients(*tiling: int, dtype: str = "float32") -> None:
    case = Case("lstm", 5, (37,), 20, 68, directions=BOTH, dtype=dtype)
    weights, x, state = case.operands()
    with (
        mock.patch.object(matrices.OnePass, "tiling", lambda *_: matrices.Tiling(*tiling)),
        ALWAYS_FED,
    ):
        results = with_gradients(lambda weights: case.run("fused", weights, x, state))(weights)
    check_finite(f"the matrices' gradients on {tiling}", results)


def on_a_small_gpu(tiling: str, steps: int, batch: int, hidden: int, **limits: Any) -> None:
    """Little shared memory makes panels overflow it, and few clusters make them take stints."""
    device.GPUS["small"] = device.GPUS["H100"] | {"target": device.gpu_limits()[0].target} | limits
    device.pretend("small")
    run, from_input = bare_recurrence(cells.lstm(), "bfloat16", tiling, steps, batch, hidden)
    check_finite(f"{tiling} with {limits}", with_gradients(run)(from_input))


def ctc() -> None:
    for count in (3, 16, 100):
        arrays = batch([2 * count, 5], [[1, 2] * (count // 2) + [2] * (count % 2), []], scale=100)
        check_finite(f"ctc, {count} labels", loss_and_gradient("cudnn", *arrays))


def rnn() -> None:
    case = Case(steps=7).but(tuning=jc.Tuning(algorithm="standard"))
    step = with_gradients(functools.partial(case.run, "cudnn"))
    check_finite("lstm, recorded and replayed", [step(*case.operands()) for _ in range(2)])
    step = with_gradients(functools.partial(case.run, "cudnn", lengths=np.array([7, 0, 3])))
    check_finite("lstm with constant lengths", step(*case.operands()))


def scan(cell: str, tiling: str, steps: int, hidden: int) -> None:
    loop = bodies.of_benchmark(cell, batch=2, hidden=hidden)
    run = functools.partial(bodies.fused, tuning=jc.Tuning(algorithm=tiling))
    step = with_gradients(functools.partial(loop.run, run))
    check_finite(f"{cell} on {tiling}", step(*loop.operands(steps=steps)))


def in_place(*names: str) -> None:
    for name in names:
        program, *operands = test_in_place.PROGRAMS[name]
        check_finite(name, with_gradients(functools.partial(program, bodies.fused))(*operands))


def tiled(name: str, program: Callable[..., Any], *operands: Any, **changes: int) -> None:
    """`changes` are made to the chosen tiling, which has one run a segment at these sizes."""
    choose, run = tiled_tiling.choose, jc.accelerate(program)
    changed = mock.patch.object(tiled_tiling, "choose", lambda *x: choose(*x)._replace(**changes))
    with on_tiled_kernels(as_if_large=False), changed:
        assert support.launches(run, *operands), name
        results = support.with_gradients(run)(*operands)
    check_finite(name, jax.tree.map(np.abs, jax.device_get(results)))


def tiled_selective() -> None:
    """Several blocks share each row of inputs, and their lanes hold more than the row."""
    operands = test_matrix_states.selective(states=13, channels=37, dtype="bfloat16", steps=23)
    changes = {"lanes": 4, "threads": 64, "run": 4, "segment_runs": 4, "chunk_steps": 32}
    tiled("tiled selective scan", test_matrix_states.selective_in_body, *operands, **changes)


def tiled_delta_rule() -> None:
    """A whole warp sums each row, twice a step."""

    def step(s: jax.Array, x: Any) -> Any:
        query, key, value = (each.astype(s.dtype) for each in x)
        s = 0.9 * s + (value - s @ key / 70)[:, None] * key
        return s, (s @ query).astype(x[0].dtype)

    def program(first: jax.Array, *inputs: jax.Array) -> Any:
        return jax.lax.scan(step, first, inputs, reverse=True)

    inputs = (support.draw(n, 11, size, dtype="float16") for n, size in enumerate((70, 70, 5)))
    changes = {"lanes": 32, "threads": 128, "run": 2, "segment_runs": 2, "chunk_steps": 12}
    tiled("tiled delta rule", program, support.draw(3, 5, 70), *inputs, **changes)


def tiled_chunks(dtype: str, reverse: bool) -> None:
    def program(*elements: jax.Array) -> Any:
        return jax.lax.associative_scan(support.compose, elements, reverse, axis=1)[1]

    a, b = (support.draw(n, 2, 21, 37, dtype=dtype) for n in range(2))
    changes = {"threads": 32, "run": 4, "segment_runs": 2, "chunk_steps": 8}
    tiled(f"tiled chunks of {dtype}", program, a / a.dtype.type(4), b, **changes)


def generic(form: str, sequences: int, program: Callable[..., Any], *operands: Any) -> None:
    step = support.with_gradients(jc.accelerate(program))
    with on_generic_kernels(form, sequences):
        names = generic_launches(step, *operands)
        assert set(names) == {f"{form}_scan_forward", f"{form}_scan_backward"}, names
        results = step(*operands)
    check_finite(f"{program.__name__} as a {form} scan", results)


def generic_indexing(form: str) -> None:
    """Indices run past both ends, and a key and a counter are in the state."""

    def indexing(table: jax.Array, first: jax.Array, xs: jax.Array, places: jax.Array) -> Any:
        def step(state: Any, now: Any) -> Any:
            (h, key, count), (x, at) = state, now
            key, own = jax.random.split(key)
            h = h.at[at].add(h[count] + table[at, count]) + table.at[at].get(mode="clip") * x
            h = jax.lax.dynamic_update_slice(h, jax.lax.dynamic_slice(h, [count], [3]), [at])
            h = h.at[:2].set(jnp.linalg.solve(h[:4].reshape(2, 2) / 64 + jnp.eye(2)[::-1], h[5:]))
            return (jnp.tanh(h + jax.random.uniform(own, h.shape)), key, count + 1), h.astype(
                x.dtype
            )

        def one(h: jax.Array, seed: jax.Array, *inputs: jax.Array) -> jax.Array:
            return jax.lax.scan(step, (h, jax.random.key(seed), seed), inputs)[1]

        return jax.vmap(one)(first, jnp.arange(len(first)), xs, places)

    places = np.random.default_rng(0).integers(-12, 12, (11, 19), np.int32)
    places[:, :2] = np.iinfo(np.int32).min, np.iinfo(np.int32).max
    xs = support.draw(2, 11, 19, 7, dtype="bfloat16")
    generic(form, 8, indexing, support.draw(0, 5, 7), support.draw(1, 11, 7), xs, places)


def generic_products(sequences: int, batch: int, *widths: int) -> None:
    """The first matrix is used again, transposed."""

    def products(weights: list[jax.Array], first: jax.Array, xs: jax.Array) -> Any:
        def step(h: jax.Array, x: jax.Array) -> Any:
            h = functools.reduce(lambda a, w: jnp.tanh(a @ w), weights, h + x)
            return (jax.nn.softmax(h @ weights[0].T),) * 2

        return jax.lax.scan(step, first, xs, reverse=True)

    shapes = enumerate(itertools.pairwise((*widths, widths[1])))
    weights = [support.draw(n, *shape) / np.float32(shape[0] ** 0.5) for n, shape in shapes]
    first, xs = support.draw(8, batch, widths[0]), support.draw(9, 3, batch, widths[0])
    generic("deep", sequences, products, weights, first, xs)


def causal() -> None:
    run = functools.partial(test_causal.convolve, "fused", resets=support.flags(3, 2, 37))
    check_finite("causal", with_gradients(run)(*test_causal.operands(37, 6, 4, "bfloat16")))


def depthwise(seeds: Iterable[int]) -> None:
    for seed in seeds:
        run, operands, _ = depthwise_cases.random_problem(seed)
        step = with_gradients(functools.partial(run, "fused"))
        check_finite(f"depthwise, seed {seed}", step(*operands))
        # A NaN takes the weights' gradient down a path of its own.
        jax.block_until_ready(step(np.full_like(operands[0], np.nan), operands[1]))


def operation(name: str) -> None:
    chosen = OPERATIONS[name]
    check_finite(name, with_gradients(chosen.loss("cudnn"))(chosen.weights, chosen.x))


# Each kind of kernel on a few blocks, none of them full, which racecheck soon gets through.
SMALL_PARTS: dict[str, Callable[[], None]] = {
    "small-block": functools.partial(lstm, "cluster_1x32x8", "float32", 5, 28),
    "small-cluster": functools.partial(lstm, "cluster_2x32x16", "bfloat16", 11, 60),
    "small-grid": functools.partial(lstm, "grid_1x16x8", "float32", 5, 28),
    "small-split-grid": functools.partial(lstm, "grid_2x16x16", "float16", 11, 28),
    # Its weights overflow the registers into shared memory, in both passes.
    "small-shared-grid": functools.partial(lstm, "grid_2x64x8", "bfloat16", 5, 316),
    "small-projected-cluster": functools.partial(lstm, "cluster_2x32x4", "float32", 3, 60, 20),
    "small-projected-grid": functools.partial(lstm, "grid_1x16x8", "bfloat16", 5, 28, 12),
    "small-exact-block": functools.partial(exact, "cluster_1x64x1", 2, 60),
    "small-exact-cluster": functools.partial(exact, "cluster_2x32x12", 11, 60, 20),
    "small-exact-short-group": functools.partial(exact, "cluster_2x32x6", 11, 60),
    "small-exact-grid": functools.partial(exact, "grid_1x16x2", 3, 28, 12),
    "small-exact-shared-grid": functools.partial(exact, "grid_2x32x16", 11, 156),
    "small-streamed-cluster": functools.partial(streamed, "cluster_2x32x4", 60),
    "small-streamed-grid": functools.partial(streamed, "grid_2x16x8", 28),
    "small-panels": functools.partial(lstm, "panel_1x16x128", "bfloat16", 70, 28),
    "small-split-panels": functools.partial(lstm, "panel_2x16x128", "float32", 131, 28, 12),
    "small-streamed-panels": functools.partial(streamed, "panel_2x16x128", 28),
    "small-gpu-panels": functools.partial(
        on_a_small_gpu, "panel_1x16x128", 3, 70, 512, shared_bytes=56 << 10
    ),
    "small-gpu-stints": functools.partial(
        on_a_small_gpu, "cluster_2x32x4", 100, 11, 60, resident_clusters=[4, 2]
    ),
    "small-stack": functools.partial(stack, "lstm", "float32", 36, dropout=0.3),
    "small-16-bit-stack": functools.partial(stack, "gru", "bfloat16", 56, dropout=0.3),
    "small-gradients": functools.partial(gradients, 128, 192),
    "small-split-gradients": functools.partial(gradients, 32, 160),
    "small-16-bit-gradients": functools.partial(gradients, 64, 128, dtype="bfloat16"),
    "small-feed": functools.partial(feed, "lstm", "float32", 20, "cluster_2x32x16"),
    "small-exact-feed": functools.partial(feed, "gru", "float32", 3, "cluster_1x64x4"),
    "small-16-bit-feed": functools.partial(feed, "gru", "bfloat16", 37, "cluster_2x32x8"),
    "small-norm-block": functools.partial(scan, "layer-norm", "cluster_1x32x4", 3, 28),
    "small-norm-cluster": functools.partial(scan, "layer-norm", "cluster_2x32x4", 3, 40),
    "small-norm-grid": functools.partial(scan, "layer-norm", "grid_1x16x8", 3, 28),
    "small-serial": functools.partial(scan, "min-gru", "pointwise", 37, 20),
    "small-chunks": functools.partial(scan, "min-gru", "chunks_32", 140, 20),  # past one round
    "small-batch-first": functools.partial(in_place, "heads", "gru reversed", "separate gates"),
    "small-broadcast": functools.partial(in_place, "one signal", "one gate", "only a norm"),
    "small-tiled-causal": causal,
    "small-tiled-selective": tiled_selective,
    "small-tiled-delta-rule": tiled_delta_rule,
    "small-tiled-chunks": functools.partial(tiled_chunks, "bfloat16", reverse=True),
    "small-tiled-complex": functools.partial(tiled_chunks, "complex64", reverse=False),
    "small-generic-registers": functools.partial(generic_indexing, "small"),
    "small-generic-stages": functools.partial(generic_indexing, "deep"),
    "small-generic-odd-widths": functools.partial(generic_products, 4, 7, 33, 18, 47, 13),
    # One of its matrices is larger than L1.
    "small-generic-streamed": functools.partial(generic_products, 2, 3, 9, 14, 260, 255, 11),
    "small-depthwise": functools.partial(depthwise, (1, 3)),
    "small-depthwise-in-one-pass": functools.partial(depthwise, (6, 8)),  # both gradients at once
}


def main() -> None:
    parts = {name: functools.partial(fused, n, name) for n, name in enumerate(TILINGS)}
    parts |= {name: functools.partial(lstm, *arguments) for name, arguments in LSTMS.items()}
    random_depthwise = functools.partial(depthwise, range(DEPTHWISE_PROBLEMS))
    parts |= {"ctc": ctc, "rnn": rnn, "random-depthwise": random_depthwise} | SMALL_PARTS
    parts |= {name: functools.partial(operation, name) for name in OPERATIONS}
    parser = argparse.ArgumentParser(prog="python -m stress.kernels", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    # Some parts change the limits for good, so they come last.
    for name in sorted(parser.parse_args().only, key=lambda name: name.startswith("small-gpu")):
        parts[name]()


if __name__ == "__main__":
    main()
