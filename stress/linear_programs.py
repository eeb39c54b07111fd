"""Random linear recurrences: matrix states, complex states and associative operators.

Axes go by letters: b is the batch, t is time, h the heads, v the units and k a unit's row.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stress.dice import Dice
from tests.tiled.support import compose
from tests.tiled.test_associative import in_log_space, of_blocks, online_softmax, with_resets

Arrays = dict[str, Any]
LAYOUTS = "bt", "tb", "bth", "tbh", "bht", "t", "th", "ht"
ROWS = 2, 3, 4, 5, 8, 12, 16, 16, 24, 32, 33, 64, 64, 100, 128, 200, 255, 256
UNITS = 2, 3, 7, 16, 31, 33, 64, 70, 130, 257
LENGTHS = (2, 5), (5, 40), (5, 40), (40, 150), (40, 150), (150, 700), (4096, 5000)
# A value is uniform between its bounds, and a complex one has that modulus and any phase.
BOUNDS = {"decay": (0.5, 0.99), "rate": (0.05, 1.0), "step": (0.05, 1.0), "block": (-0.49, 0.49)}


class Draft:
    """The choices that all programs make, and the axes of a program's operands."""

    def __init__(self, dice: Dice, most_states: int, row: int = 1) -> None:
        self.dice, self.choices = dice, dict[str, Any]()
        self.axes: dict[str, str] = {}
        self.complex: set[str] = set()
        self.lead = self.choose("layout", *LAYOUTS)
        self.groups, self.time = self.lead.replace("t", ""), self.lead.index("t")
        self.heads = "h" * ("h" in self.lead)
        self.reverse = self.choose("reverse", False, False, True)
        steps = int(dice.rng.integers(*dice.pick(*LENGTHS)))
        self.sizes = {"b": dice.pick(1, 2, 3, 5), "h": dice.pick(2, 3, 4), "t": steps}
        self.sizes |= {"k": row, "v": dice.pick(*UNITS), "i": 2, "j": 2}
        # The length gives way last, so that long programs stay long.
        for axis in "bvhvbvhvvvvv" + "t" * 12:
            if math.prod(self.shape(self.lead + "kv")) > most_states:
                self.sizes[axis] = self.sizes[axis] // 2 + 1

    def choose(self, name: str, *options: Any) -> Any:
        self.choices[name] = self.dice.pick(*options)
        return self.choices[name]

    def shape(self, axes: str) -> tuple[int, ...]:
        return tuple(self.sizes[axis] for axis in axes)

    def spread(self, x: Arrays, name: str, to: str) -> Any:
        """An operand, or one step of it, in a shape that broadcasts against the axes `to`."""
        own = [axis for axis in self.axes[name] if axis != "t" or "t" in to]
        ordered = x[name].transpose([own.index(axis) for axis in to if axis in own])
        return jnp.expand_dims(ordered, [n for n, axis in enumerate(to) if axis not in own])

    def scan(self, step: Callable[..., Any], first: Any, x: Arrays) -> Any:
        """Gives `step` the state and all operands, at one step if they have the axis of time."""
        places = {name: axes.index("t") for name, axes in self.axes.items() if "t" in axes}
        inputs = {name: jnp.moveaxis(x[name], place, 0) for name, place in places.items()}
        last, ys = lax.scan(lambda s, now: step(s, x | now), first, inputs, reverse=self.reverse)
        return last, jax.tree.map(lambda y: jnp.moveaxis(y, 0, self.time), ys)

    def associative_scan(self, operator: Callable[..., Any], elements: Any) -> Any:
        return lax.associative_scan(operator, elements, self.reverse, self.time)

    def all_states(self, spelling: str, a: Any, b: Any, first: Any) -> Any:
        """The last state and all states of `s = a * s + b`."""
        if spelling == "associative":
            decays, states = self.associative_scan(compose, (jnp.broadcast_to(a, b.shape), b))
            if first is not None:
                states += decays * jnp.expand_dims(first, self.time)
            return lax.index_in_dim(states, 0 if self.reverse else -1, self.time, False), states
        a, b = (jnp.moveaxis(each, self.time, 0) for each in jnp.broadcast_arrays(a, b))
        first = jnp.zeros(b.shape[1:], b.dtype) if first is None else first
        last, states = lax.scan(
            lambda s, x: (x[0] * s + x[1],) * 2, first, (a, b), reverse=self.reverse
        )
        return last, jnp.moveaxis(states, 0, self.time)

    def choose_wrapping(self, has_first: bool) -> None:
        """Chooses what stands between the loop and the work around it, for `wrapped_states`."""
        self.sizes["t"] = max(self.sizes["t"], 3)  # A shorter loop takes in no first state.
        self.choose("first state", "as it is", *["added", "set", "joined", "padded"] * has_first)
        self.choose("flips", False, False, True)
        self.choose("in a jit", False, False, True)

    def wrapped_states(self, spelling: str, a: Any, b: Any, first: Any) -> Any:
        """`all_states` between flips, in a `jit`, or with the first state among the inputs."""
        how = "as it is" if first is None else self.choices["first state"]
        loop: Any = functools.partial(self.all_states, spelling)
        loop = jax.jit(loop) if self.choices["in a jit"] else loop

        def turned(x: Any) -> Any:
            return jnp.flip(x, self.time) if self.choices["flips"] else x

        def at(index: Any) -> tuple[Any, ...]:
            return *[slice(None)] * self.time, index

        a, b = turned(jnp.broadcast_to(a, b.shape)), turned(b)
        start, order = (at(-1), -1) if self.reverse else (at(0), 1)
        if how == "added":
            b = b.at[start].add(a[start] * first)
        elif how == "set":
            b = b.at[start].set(a[start] * first + b[start])
        elif how != "as it is":
            b = jnp.concatenate([first[at(None)], b][::order], self.time)
            if how == "joined":
                a = jnp.concatenate([jnp.ones_like(a[at(slice(1))]), a][::order], self.time)
            else:
                a = jnp.pad(a, [(int(n == self.time), 0)[::order] for n in range(a.ndim)])
        last, states = loop(a, b, first if how == "as it is" else None)
        if how in ("joined", "padded"):
            states = states[at(slice(-1) if self.reverse else slice(1, None))]
        return last, turned(states)

    def draw(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """A complex array has its two parts along a last axis, as the judge takes real ones."""
        if name == "done":
            return self.dice.rng.random(shape) < 0.1
        values = self.dice.rng.uniform(*BOUNDS.get(name, (-1, 1)), shape)
        if name == "key":  # A longer key would make the delta rule grow.
            values /= math.sqrt(self.sizes["k"])
        if name not in self.complex:
            return values
        phases = self.dice.rng.uniform(-np.pi, np.pi, shape)
        return np.stack([values * np.cos(phases), values * np.sin(phases)], -1)


@dataclasses.dataclass(frozen=True)
class Program:
    draft: Draft
    run: Callable[[Arrays], Any]


def matrix_state(dice: Dice, most_states: int) -> Program:
    d = Draft(dice, most_states, row=dice.pick(*ROWS))
    spelling = d.choose("spelling", "body", "body", "around a scan", "associative")
    tail, readout = d.choose("state", "kv", "vk"), d.choose("readout", "einsum", "@", "sum")
    decay = d.choose("decay", "row", "head", "unit", "fixed", "number", "selective", "selective")
    has_delta = spelling == "body" and d.choose("delta rule", False, True)
    has_norm = decay not in ("unit", "selective") and d.choose("normaliser", False, False, True)
    by_einsum = d.choose("written by einsum", False, True)
    used = d.choose("results", "outputs", "both", *["last"] * (spelling == "body"))
    d.axes |= {"query": d.lead + "k", "key": d.lead + "k", "value": d.lead + "v"}
    if decay == "selective":
        d.axes |= {"step": d.lead + "v", "rate": d.heads + tail}
    elif decay != "number":
        own = {"row": "k", "head": "", "unit": "v"}
        d.axes["decay"] = d.lead + own[decay] if decay in own else d.heads + dice.pick("", "k")
    if has_delta:
        d.axes["strength"] = d.lead
    if d.choose("resets", False, False, True):
        d.axes["done"] = d.lead.replace("h", "")
    if d.choose("initial state", False, True):
        d.axes["first"] = d.groups + tail
    has_twin = spelling != "body" and d.choose("both directions", False, False, False, True)
    if spelling != "body":
        d.choose_wrapping("first" in d.axes)

    def decays(x: Arrays, to: str) -> Any:
        if decay == "selective":
            a: Any = jnp.exp(-d.spread(x, "step", to) * d.spread(x, "rate", to))
        else:
            a = d.spread(x, "decay", to) if "decay" in x else 0.875
        return jnp.where(d.spread(x, "done", to), 0, a) if "done" in x else a

    def written(key: Any, value: Any) -> Any:
        if by_einsum:
            return jnp.einsum(f"...k,...v->...{tail}", key, value)
        left, right = (key, value) if tail == "kv" else (value, key)
        return left[..., None] * right[..., None, :]

    def read(s: Any, row: Any) -> Any:
        if readout == "einsum":
            return jnp.einsum(f"...{tail},...k->...v", s, row)
        if tail == "kv":
            return (
                (row[..., None, :] @ s)[..., 0, :]
                if readout == "@"
                else (row[..., None] * s).sum(-2)
            )
        return (s @ row[..., None])[..., 0] if readout == "@" else (s * row[..., None, :]).sum(-1)

    def outputs(x: Arrays, s: Any, norm: Any = None) -> Any:
        y = read(s, x["query"])
        if norm is None:
            return y
        return y / jnp.sqrt(1 + (norm * x["query"]).sum(-1, keepdims=True) ** 2)

    def step(states: list[Any], x: Arrays) -> Any:
        s, value = decays(x, d.groups + tail) * states[0], x["value"]
        if has_delta:
            value = abs(x["strength"])[..., None] * (value - read(s, x["key"]))
        norms = [decays(x, d.groups + "k") * norm + x["key"] for norm in states[1:]]
        states = [s + written(x["key"], value), *norms]
        return states, outputs(x, *states)

    def run(x: Arrays) -> Any:
        if spelling == "body":
            zeros = [jnp.zeros(d.shape(d.groups + own), x["key"].dtype) for own in (tail, "k")]
            last, y = d.scan(step, [x.get("first", zeros[0]), zeros[1]][: 1 + has_norm], x)
        else:
            a, b = decays(x, d.lead + tail), written(x["key"], x["value"])
            last, s = d.wrapped_states(spelling, a, b, x.get("first"))
            if has_twin:
                a, b = (jnp.flip(each, d.time) for each in jnp.broadcast_arrays(a, b))
                twin = jnp.flip(d.all_states(spelling, a, b, None)[1], d.time)
                # A sum in float16 is left as it is.
                s = s.astype(jnp.promote_types(s.dtype, "float32")) + twin
            norm = None
            if has_norm:
                norm = d.all_states(spelling, decays(x, d.lead + "k"), x["key"], None)[1]
            y = outputs(x, s, norm).astype(b.dtype)
        return {"outputs": y, "both": (y, last), "last": last}[used]

    return Program(d, run)


def complex_state(dice: Dice, most_states: int) -> Program:
    d = Draft(dice, most_states // 4)
    spelling = d.choose("spelling", "body", "around a scan", "associative", "associative")
    readout = d.choose("readout", "states", "real", "power")
    used = d.choose("results", "outputs", "outputs", "both", "last")
    d.axes["decay"] = d.choose("decay", d.lead + "v", d.lead, d.heads + "v", "v")
    d.axes |= {"value": d.lead + "v", "query": d.heads + "v"}
    if d.choose("resets", False, False, True):
        d.axes["done"] = d.lead.replace("h", "")
    if d.choose("initial state", False, True):
        d.axes["first"] = d.groups + "v"
    d.complex = {"query", "first", *d.choose("complex", ["decay"], ["value"], ["decay", "value"])}

    def terms(x: Arrays, to: str) -> tuple[Any, Any]:
        a, b = d.spread(x, "decay", to), x["value"].astype(x["query"].dtype)
        a = jnp.where(d.spread(x, "done", to), 0, a) if "done" in x else a
        return a.astype(b.dtype), b

    def outputs(x: Arrays, s: Any, axes: str) -> Any:
        if readout == "states":
            return s
        return (s * (d.spread(x, "query", axes) if readout == "real" else s.conj())).real

    def step(s: Any, x: Arrays) -> Any:
        a, b = terms(x, d.groups + "v")
        s = a * s + b
        return s, outputs(x, s, d.groups + "v")

    def run(x: Arrays) -> Any:
        if spelling == "body":
            zeros = jnp.zeros(d.shape(d.groups + "v"), x["query"].dtype)
            last, y = d.scan(step, x.get("first", zeros), x)
        else:
            last, s = d.all_states(spelling, *terms(x, d.lead + "v"), x.get("first"))
            y = outputs(x, s, d.lead + "v")
        return {"outputs": y, "both": (y, last), "last": last}[used]

    return Program(d, run)


# Each has its operator, its operands with their axes after the units, and their elements.
OPERATORS: dict[str, tuple[Any, dict[str, str], Callable[..., Any]]] = {
    "pairs": (compose, {"decay": "", "value": ""}, lambda *x: x),
    "resets": (with_resets, {"decay": "", "value": "", "done": ""}, lambda *x: x),
    "blocks": (of_blocks, {"block": "ij", "value": "i"}, lambda *x: x),
    "sum": (jnp.add, {"value": ""}, lambda x: x),
    "log-sum-exp": (jnp.logaddexp, {"value": ""}, lambda x: 4 * x),
    "softmax": (online_softmax, {"value": "", "rate": ""}, lambda a, b: {"peak": a, "total": b}),
    "log space": (in_log_space, {"rate": "", "value": ""}, lambda a, b: (-a, b)),
}


def operator(dice: Dice, most_states: int) -> Program:
    d = Draft(dice, most_states // 4)
    name = d.choose("operator", *OPERATORS)
    combine, operands, elements_of = OPERATORS[name]
    axes = d.lead + "v"
    if name != "blocks":
        axes = d.choose("axes", axes, axes, d.lead.replace("t", "vt"))
        d.time = axes.index("t")
    d.axes |= {each: axes + own for each, own in operands.items()}
    if "decay" in operands:
        d.axes["decay"] = d.choose("decay", axes, d.lead)
    if "done" in operands:  # It can have no axis that the decay lacks.
        d.axes["done"] = d.choose("done", d.axes["decay"], d.lead)
    uses_all = d.choose("uses all results", False, True)

    def run(x: Arrays) -> Any:
        arrays = (d.spread(x, each, axes + own) for each, own in operands.items())
        results = jax.tree.leaves(d.associative_scan(combine, elements_of(*arrays)))[:2]
        return results if uses_all else results[-1]

    return Program(d, run)


FAMILIES = matrix_state, complex_state, matrix_state, operator
