"""Decides which arrays the kernels read and write, so that the caller's own need no copy."""

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from jax_cudnn._recurrence.arrays import DTYPES, MOST_ARRAYS
from jax_cudnn._scan.ir import axes
from jax_cudnn._scan.ir.axes import Batched
from jax_cudnn._scan.ir.body import Node, Value
from jax_cudnn._scan.ir.step import Input, Recurrence, Result, Sum

_FLOAT32, _NARROW = DTYPES[0], DTYPES[1:]


def index_maps(recurrence: Recurrence) -> Recurrence:
    finder = _Finder(recurrence)
    inputs = tuple(map(finder.input, _runs(recurrence)))
    outputs = tuple(map(finder.output_dtype, range(recurrence.cell.output_count)))
    return dataclasses.replace(recurrence, inputs=inputs, outputs=outputs, narrow=finder.narrow)


def _runs(recurrence: Recurrence) -> list[list[Sum]]:
    """Cuts the sums that have an input into runs, each of which lies in one array."""
    externals = recurrence.region.inputs.externals
    sums = recurrence.sums[: recurrence.cell.input_gates]
    has_sums_to_add = any(len(total.inputs) > 1 for total in sums)

    def source(total: Sum) -> Hashable:
        ids = total.inputs[0].ids
        if len(total.inputs) == 1 and (key := externals.given_key(ids)):
            return key
        # XLA writes all that it computes in one pass, unless each part is a matmul of its own.
        return None if has_sums_to_add else externals.matmul_operand(ids)

    runs = [list(run) for _, run in itertools.groupby(sums, source)]
    widths = {plane.width for total in sums for plane in total.inputs}
    needs_copy = recurrence.heads > 1 or widths != {recurrence.hidden}
    return [sums] if runs and (needs_copy or len(runs) > MOST_ARRAYS) else runs


class _Finder:
    """Takes 16 bits wherever each gradient is then still rounded only once, as in JAX."""

    def __init__(self, recurrence: Recurrence) -> None:
        self._recurrence, self._externals = recurrence, recurrence.region.inputs.externals
        body, self._cycle = recurrence.region.partition.body, recurrence.region.cycle
        self._readers = collections.defaultdict[Value, list[Node | None]](list)
        for node in body.nodes:
            for value in node.invars:
                self._readers[value].append(node)
        for value in (
            *body.outputs,
            *(v for n, v in enumerate(body.new) if n not in self._cycle.carries),
        ):
            self._readers[value].append(None)
        self.narrow: dict[Value, Value] = {}

    def input(self, sums: Sequence[Sum]) -> Input:
        planes = [plane for total in sums for plane in total.inputs]
        ids = np.concatenate([plane.ids.ravel() for plane in planes])
        key: Any = self._externals.given_key(ids) if len(planes) == len(sums) else None
        if not isinstance(key, Batched) or not _are_distinct(ids):
            return Input(len(sums))
        value, node = key.value, key.value.node
        # Its gradient is a sum if several sequences read it, or several devices.
        state = self._cycle.old[0].aval
        is_own = None not in key.batch and value.aval.manual_axis_type == state.manual_axis_type
        if node and _narrow_side(node) is node.invars[0] and is_own:
            others = collections.Counter(self._recurrence.planes) - collections.Counter(planes)
            keys: Any = (k for plane in others for k in self._externals.arrays_for(plane.ids))
            is_read_once = all(getattr(k, "value", None) is not value for k in keys)
            if is_read_once and self._is_only_for_the_cycle(value):
                value = self.narrow[key.value] = node.invars[0]
        return Input(len(sums), value.aval.dtype if value.aval.dtype in _NARROW else None)

    def output_dtype(self, number: int) -> np.dtype:
        results = self._recurrence.results[len(self._cycle.old) :]
        users = [
            (value, ids)
            for value, ids in zip(self._cycle.outputs, results, strict=True)
            if Result(True, number) in self._externals.arrays_for(ids)
        ]
        (value, ids), *others = users
        if others or not _are_distinct(ids) or self._externals.given_key(ids) is None:
            return self._recurrence.dtype
        outside = [node for node in self._readers[value] if node not in self._cycle.nodes]
        if len(outside) == 1 and (node := outside[0]) and _narrow_side(node) is node.outvars[0]:
            self.narrow[value] = node.outvars[0]
        dtype = self.narrow.get(value, value).aval.dtype
        return dtype if dtype in _NARROW else self._recurrence.dtype

    def _is_only_for_the_cycle(self, value: Value) -> bool:
        def passes_it_on(node: Node | None) -> bool:
            if node is None or not axes.is_movement(node):
                return False
            return all(map(self._is_only_for_the_cycle, node.outvars))

        return all(node in self._cycle.nodes or passes_it_on(node) for node in self._readers[value])


def _narrow_side(node: Node) -> Value | None:
    """The 16-bit operand or result of a cast between that and float32."""
    if node.name != "convert_element_type":
        return None
    narrow, wide = sorted((*node.invars, *node.outvars), key=lambda v: v.aval.dtype.itemsize)
    return narrow if narrow.aval.dtype in _NARROW and wide.aval.dtype == _FLOAT32 else None


def _are_distinct(ids: np.ndarray) -> bool:
    return len(np.unique(ids)) == ids.size
