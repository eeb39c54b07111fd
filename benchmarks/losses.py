"""CTC and local response normalisation, each with its gradient."""

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_cudnn as jc
from benchmarks import data, report
from benchmarks.timing import Entry, jax_step, measure

BATCH, FRAMES, CLASSES, LABELS = 32, 400, 1024, 100
LRN_SHAPE = (128, 27, 27, 96)


def run(options: argparse.Namespace) -> dict[str, Any]:
    table = measure(_entries(options.peers))
    report.print_table("with gradient, ms", table)
    report.print_speedup(table, "cudnn", ["optax"])
    return table


def _entries(peers: bool) -> Iterator[Entry]:
    labels = np.random.default_rng(0).integers(1, CLASSES, (BATCH, LABELS), np.int32)
    rest = jax.device_put((np.zeros((BATCH, FRAMES), "f"), labels, np.zeros((BATCH, LABELS), "f")))
    logits, ones = data.normal((BATCH, FRAMES, CLASSES), "float32"), jnp.ones(BATCH)
    losses: dict[str, Callable[..., jax.Array]] = {"optax": optax.ctc_loss} if peers else {}
    for name in ("cudnn", "xla"):
        losses[name] = functools.partial(jc.ctc_loss, implementation=name)
        for dtype in ("float32", "bfloat16"):
            x = data.normal(LRN_SHAPE, dtype)
            lrn = functools.partial(jc.local_response_norm, implementation=name)
            yield Entry(f"lrn {dtype}", name, jax_step(_unweighted(lrn), (), x, x))
    for name, loss in losses.items():
        yield Entry("ctc", name, jax_step(_unweighted(loss), (), logits, ones, lambda: rest))


def _unweighted(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    return lambda _, *operands: function(*operands)
