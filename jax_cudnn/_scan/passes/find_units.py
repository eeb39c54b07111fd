"""Finds the units and the heads in a graph of elements.

A unit is a set of elements that pointwise work ties together, and a head is one that matmuls and
reductions do too. The heads must be alike. Units that do the same work run as the same code.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from jax_cudnn._scan.ir.elements import Column, ElementGraph, ElementKind, Units

MOST_OPERATIONS = 600  # for one unit
_MOST_KINDS = 16  # of unit


class _Graph(NamedTuple):
    kinds: np.ndarray
    operands: np.ndarray  # [elements, the most operands], with -1 for none
    places: np.ndarray
    rows: np.ndarray
    is_shared: np.ndarray


def find_units(elements: ElementGraph) -> Units:
    kinds = list(dict.fromkeys(block.kind for block in elements.blocks))
    graph = _as_arrays(elements, kinds)
    units, heads = _components(graph, len(elements.rows))
    tables, columns = _tables(elements, graph, units, heads), dict[int, Column]()
    for ids in sorted((ids for table in tables for ids in table), key=lambda ids: ids[0, 0]):
        first = int(ids[0, 0])
        operands = tuple(columns[operand] for operand in graph.operands[first] if operand >= 0)
        arrays = graph.places[ids], graph.rows[ids], graph.is_shared[first]
        columns[first] = Column(kinds[graph.kinds[first]], operands, *arrays)
    return Units(elements, list(columns.values()))


def _as_arrays(elements: ElementGraph, kinds: list[ElementKind]) -> _Graph:
    count, numbers = len(elements.is_shared), {kind: n for n, kind in enumerate(kinds)}
    of_kinds, places, rows = np.empty((3, count), np.int64)
    operands = np.full((count, max(len(block.operands) for block in elements.blocks)), -1)
    for block in elements.blocks:
        own = block.ids
        of_kinds[own], places[own], rows[own] = numbers[block.kind], block.places, block.rows
        for n, ids in enumerate(block.operands):
            operands[own, n] = ids
    return _Graph(of_kinds, operands, places, rows, elements.is_shared)


def _components(graph: _Graph, row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each element's unit and head. What a head's units share counts as one more unit."""

    def components(size: int, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        edges = coo_array((np.ones(len(a), bool), (a, b)), (size, size))
        return connected_components(edges, directed=False)[1]

    readers, slots = np.nonzero(graph.operands >= 0)
    read = graph.operands[readers, slots]
    is_shared = graph.is_shared[read]
    units = components(len(graph.kinds), readers[~is_shared], read[~is_shared])
    count, (staged,) = units.max() + 1, np.nonzero(graph.rows >= 0)
    a = np.concatenate([units[readers[is_shared]], units[staged]])
    b = np.concatenate([units[read[is_shared]], count + graph.rows[staged]])
    heads = components(count + row_count, a, b)
    heads = heads[units] if len(set(heads[count:])) > 1 else np.zeros_like(units)
    return np.where(graph.is_shared, count + heads, units), heads


def _tables(
    elements: ElementGraph, graph: _Graph, units: np.ndarray, heads: np.ndarray
) -> list[np.ndarray]:
    """The elements of each kind of unit, as `[its operations, heads, units]`."""
    order = np.argsort(units, kind="stable")
    _, starts, lengths = np.unique(units[order], return_index=True, return_counts=True)
    if lengths.max() > MOST_OPERATIONS:
        raise elements.refusal(f"more than {MOST_OPERATIONS} operations for a unit")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.repeat(starts, lengths)
    operands = np.where(graph.operands < 0, -1, (2 * ranks + graph.is_shared)[graph.operands])
    codes = np.column_stack([graph.kinds, graph.is_shared, _row_ranks(graph, heads), operands])
    head_count, tables, left = heads.max() + 1, list[np.ndarray](), np.arange(len(starts))
    while left.size:
        if len(tables) == _MOST_KINDS:
            raise elements.refusal("units that each do other work")
        candidates = left[lengths[left] == lengths[left[0]]]
        ids = order[starts[candidates, None] + np.arange(lengths[left[0]])]
        is_alike = np.all(codes[ids] == codes[ids[0]], axis=(1, 2))
        ids, left = ids[is_alike], np.setdiff1d(left, candidates[is_alike], assume_unique=True)
        if np.any(np.bincount(heads[ids[:, 0]], minlength=head_count) * head_count != len(ids)):
            raise elements.refusal("heads that are not alike")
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
