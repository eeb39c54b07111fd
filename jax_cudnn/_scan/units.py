"""Finds the units and the heads in a graph of elements.

A unit is a set of elements that pointwise work ties together, and a head is one that products and
reductions do too. The heads must be alike. Units that do the same work run as the same code.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from jax_cudnn._scan.body import Node, NotACell
from jax_cudnn._scan.elements import Elements, Label

MOST_OPERATIONS = 600  # for one unit
_MOST_KINDS = 16  # of unit


@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    """The same element of every unit of one kind. Its arrays are `[heads, units]`."""

    label: Label
    operands: "tuple[Column, ...]" = dataclasses.field(repr=False)
    places: np.ndarray
    rows: np.ndarray
    is_shared: bool

    @property
    def width(self) -> int:
        return self.places.shape[1]


class _Graph(NamedTuple):
    labels: np.ndarray
    operands: np.ndarray  # [elements, the most operands], with -1 for none
    places: np.ndarray
    rows: np.ndarray
    is_shared: np.ndarray


def columns_of(elements: Elements) -> list[Column]:
    """Each comes after its operands, and a row's results after its operands."""
    graph = _graph_of(elements)
    units, heads = _components(graph, len(elements.rows))
    tables = _tables(elements, graph, units, heads)
    labels, columns = list(elements.labels), dict[int, Column]()
    for ids in sorted((ids for table in tables for ids in table), key=lambda ids: ids[0, 0]):
        first = int(ids[0, 0])
        operands = tuple(columns[each] for each in graph.operands[first] if each >= 0)
        arrays = graph.places[ids], graph.rows[ids], graph.is_shared[first]
        columns[first] = Column(labels[graph.labels[first]], operands, *arrays)
    return list(columns.values())


def _graph_of(elements: Elements) -> _Graph:
    count, start = elements.count, 0
    most = max(len(block.operands) for block in elements.blocks)
    labels, places, rows = np.empty((3, count), np.int64)
    operands = np.full((count, most), -1)
    for block in elements.blocks:
        own = slice(start, start := start + block.size)
        labels[own], places[own], rows[own] = block.label, block.places, block.rows
        for n, ids in enumerate(block.operands):
            operands[own, n] = ids
    return _Graph(labels, operands, places, rows, elements.is_shared[:count])


def _components(graph: _Graph, row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each element's unit and head. What a head's units share counts as one more unit."""

    def components(size: int, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        edges = coo_array((np.ones(len(a), bool), (a, b)), (size, size))
        return connected_components(edges, directed=False)[1]

    readers, slots = np.nonzero(graph.operands >= 0)
    read = graph.operands[readers, slots]
    is_shared = graph.is_shared[read]
    units = components(len(graph.labels), readers[~is_shared], read[~is_shared])
    count, (staged,) = units.max() + 1, np.nonzero(graph.rows >= 0)
    a = np.concatenate([units[readers[is_shared]], units[staged]])
    b = np.concatenate([units[read[is_shared]], count + graph.rows[staged]])
    heads = components(count + row_count, a, b)
    heads = heads[units] if len(set(heads[count:])) > 1 else np.zeros_like(units)
    return np.where(graph.is_shared, count + heads, units), heads


def _tables(
    elements: Elements, graph: _Graph, units: np.ndarray, heads: np.ndarray
) -> list[np.ndarray]:
    """The elements of each kind of unit, as `[its operations, heads, units]`."""
    order = np.argsort(units, kind="stable")
    _, starts, lengths = np.unique(units[order], return_index=True, return_counts=True)
    if lengths.max() > MOST_OPERATIONS:
        raise shuffle_refusal(elements, f"more than {MOST_OPERATIONS} operations for a unit")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.repeat(starts, lengths)
    operands = np.where(graph.operands < 0, -1, (2 * ranks + graph.is_shared)[graph.operands])
    codes = np.column_stack([graph.labels, graph.is_shared, _row_ranks(graph, heads), operands])
    head_count, tables, left = heads.max() + 1, list[np.ndarray](), np.arange(len(starts))
    while left.size:
        if len(tables) == _MOST_KINDS:
            raise shuffle_refusal(elements, "units that each do other work")
        candidates = left[lengths[left] == lengths[left[0]]]
        ids = order[starts[candidates, None] + np.arange(lengths[left[0]])]
        is_alike = np.all(codes[ids] == codes[ids[0]], axis=(1, 2))
        ids, left = ids[is_alike], np.setdiff1d(left, candidates[is_alike], assume_unique=True)
        if np.any(np.bincount(heads[ids[:, 0]], minlength=head_count) * head_count != len(ids)):
            raise shuffle_refusal(elements, "heads that are not alike")
        ids = ids[np.argsort(heads[ids[:, 0]], kind="stable")]
        tables.append(ids.T.reshape(-1, head_count, len(ids) // head_count))
    return tables


def _row_ranks(graph: _Graph, heads: np.ndarray) -> np.ndarray:
    """For each element, its row's place among those of its head."""
    of_rows = np.full(graph.rows.max() + 2, -1)  # the last is for elements with none
    of_rows[graph.rows] = np.where(graph.rows < 0, -1, heads)
    order = np.argsort(of_rows, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(of_rows[order], of_rows[order])
    return ranks[graph.rows]


def shuffle_refusal(elements: Elements, otherwise: str) -> NotACell:
    """Blames the finest cut of the units, if there is one."""

    def finest(node: Node) -> int:
        values = [each for each in (*node.invars, *node.outvars) if each in elements.ids]
        sizes = (elements.ids[each].size for each in values)
        return min(sizes) if node.name != "transpose" else math.isqrt(min(sizes))

    cuts = [
        node
        for node in elements.cycle.nodes
        if node.name in ("slice", "split", "concatenate", "transpose", "stack", "unstack", "tile")
    ]
    if not cuts:
        nodes = sorted((row.node for row in elements.rows), key=lambda n: n.name == "dot_general")
        blamed = nodes[0] if nodes else elements.cycle.nodes[-1]
        return blamed.refusal(f"work that mixes the batch, or {otherwise}")
    return min(cuts, key=finest).refusal(f"a shuffle of the units, or {otherwise}")
