"""Comparison against the float64 reference, shared by all tests."""

import contextlib
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np

DTYPES = ("float32", "bfloat16", "float16", "float64")

# The largest error, relative to the largest value of the array. "tf32" is float32 by default.
TOLERANCES = {"float64": 1e-10, "float32": 2e-5, "tf32": 4e-3, "float16": 6e-3, "bfloat16": 4e-2}
# One gate's largest value may be small by chance. A lost gradient is still off by far more.
GATE_ALLOWANCE = 4


def normal(seed, shape, dtype="float32", scale=1.0):
    return (scale * np.random.default_rng(seed).standard_normal(shape)).astype(jnp.dtype(dtype))


class Inexact(AssertionError):
    """`error` is the largest of any array's, relative to that array's largest value."""

    def __init__(self, error, message):
        super().__init__(f"a relative error of {error:.3g}{message}")
        self.error = error


def assert_close(actual, expected, tolerance="float32", gate_allowance=GATE_ALLOWANCE):
    """Compares array by array, and an RNN's parameters also gate by gate."""
    tolerance = TOLERANCES.get(tolerance, tolerance)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    misses = [
        *_misses(actual, expected, tolerance),
        *_misses(_gates(actual), _gates(expected), gate_allowance * tolerance),
    ]
    if misses:
        raise Inexact(*max(misses))


def _misses(actual, expected, tolerance):
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    for (path, got), wanted in pairs:
        got, wanted, where = np.float64(got), np.float64(wanted), jax.tree_util.keystr(path)
        assert got.shape == wanted.shape, where
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        with np.errstate(all="ignore"):
            errors = np.where(got == wanted, 0, np.abs(got - wanted))
            worst = np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max(initial=0)
            if worst > tolerance * scale:
                yield worst / scale, f" in {where}:\n{got}\ninstead of\n{wanted}"


def _gates(tree):
    """Each set of an RNN's parameters in a tree, with its arrays cut into gates."""

    def is_parameters(node):
        return isinstance(node, dict) and "w_hh" in node

    def cut(node):
        if not is_parameters(node) or np.size(node["w_hh"]) == 0:
            return None
        count = node["w_hh"].shape[-2] // node.get("w_hr", node["w_hh"]).shape[-1]
        axes = {"w_ih": -2, "w_hh": -2, "b_ih": -1, "b_hh": -1}
        return {
            name: np.split(np.asarray(node[name]), count, axis)
            for name, axis in axes.items()
            if name in node
        }

    return jax.tree.map(cut, tree, is_leaf=is_parameters)


def assert_identical(actual, expected):
    assert_close(actual, expected, tolerance=0)


def with_gradients(function, scale=1.0):
    """Maps operands to `function`'s results and all its gradients, for fixed random cotangents."""

    def evaluate(*operands):
        results, pullback = jax.vjp(function, *operands)
        leaves, tree = jax.tree.flatten(results)
        cotangents = [_cotangent(n, each, scale) for n, each in enumerate(leaves)]
        return results, pullback(tree.unflatten(cotangents))

    return jax.jit(evaluate)


def _cotangent(seed, like, scale):
    """Values that every dtype holds exactly. Large ones repeat, to keep the program small."""
    values = np.random.default_rng(seed).integers(-16, 17, min(like.size, 4099)) / 16
    return jnp.resize(jnp.asarray(scale * values, like.dtype), like.shape)


@contextlib.contextmanager
def on_cpu_in_float64():
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        yield


def reference(function, *operands):
    """`with_gradients(function)` on the CPU, with floating operands widened to float64."""
    with on_cpu_in_float64():
        return jax.device_get(with_gradients(function)(*jax.tree.map(np.float64, operands)))


def check_against_reference(function, operands, implementation, tolerance):
    """Checks the values and gradients of `function(implementation, *operands)`, and dtypes."""
    with jax.enable_x64(tolerance == "float64"):
        actual = with_gradients(lambda *a: function(implementation, *a))(*operands)
        inference = jax.jit(lambda *a: function(implementation, *a))(*operands)
    expected = reference(lambda *a: function("xla", *a), *operands)
    assert_close(
        {"training": actual, "inference": inference},
        {"training": expected, "inference": expected[0]},
        tolerance,
    )
    for gradient, operand in zip(*map(jax.tree.leaves, (actual[1], operands)), strict=True):
        assert gradient.dtype == operand.dtype
    return actual


def run_python(*arguments, **environment):
    """Runs a fresh interpreter, and returns what it printed."""
    done = subprocess.run(
        [sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
