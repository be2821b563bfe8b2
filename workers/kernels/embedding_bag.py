"""Pooled rows of a table, and their gradient. Both twins add in float64.

They take C-contiguous arrays: matrices of one real type, and int64 ids and offsets within range.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ..arrays import Array
from .source import THREADS, blocks, kernel


class CudaBags:
    def __init__(self, cupy: Any, mean: bool) -> None:
        self._cupy = cupy
        self._mean = np.bool_(mean)

    def pool(self, table: Array, ids: Array, offsets: Array) -> Array:
        return self._launch("pool", len(offsets) - 1, table, ids, offsets)

    def spread(self, upstream: Array, offsets: Array, owners: Array, edges: Array) -> Array:
        return self._launch("spread", len(edges) - 1, upstream, offsets, owners, edges)

    def _launch(self, function: str, rows: int, matrix: Array, *indexes: Array) -> Array:
        result = self._cupy.empty((rows, matrix.shape[1]), matrix.dtype)
        if result.size:
            arguments = (matrix, *indexes, *map(np.int64, result.shape), self._mean, result)
            run = kernel(self._cupy, "embedding_bag", function, matrix.dtype)
            run((blocks(result.size, THREADS),), (THREADS,), arguments)
        return result


class NumpyBags:
    def __init__(self, mean: bool) -> None:
        self._mean = mean

    def pool(self, table: Array, ids: Array, offsets: Array) -> Array:
        return self._weighted(_sums(table, ids, offsets), offsets).astype(table.dtype)

    def spread(self, upstream: Array, offsets: Array, owners: Array, edges: Array) -> Array:
        return _sums(self._weighted(upstream, offsets), owners, edges).astype(upstream.dtype)

    def _weighted(self, by_bag: Array, offsets: Array) -> Array:
        return by_bag / np.maximum(np.diff(offsets), 1)[:, None] if self._mean else by_bag


def uses(xp: Any, ids: Array, offsets: Array) -> tuple[Array, Array, Array]:
    """The distinct ids in order; the bags that use them, id by id; and where each id's begin."""
    if not len(ids):
        return ids, ids, xp.zeros(1, np.int64)
    order = xp.argsort(ids, kind="stable")
    ordered = ids[order]
    is_edge = xp.ones(len(ids) + 1, np.bool_)
    is_edge[1:-1] = ordered[1:] != ordered[:-1]
    edges = xp.flatnonzero(is_edge)
    return ordered[edges[:-1]], xp.searchsorted(offsets, order, side="right") - 1, edges


def _sums(matrix: Array, rows: Array, offsets: Array) -> Array:
    """Bags of one length are added together, since `reduceat` is slow down a matrix."""
    lengths = np.diff(offsets)
    sums = np.empty((len(lengths), matrix.shape[1]))
    for length in np.unique(lengths):
        bags = np.flatnonzero(lengths == length)
        members = rows[offsets[bags, None] + np.arange(length)]
        sums[bags] = matrix.take(members, axis=0).sum(axis=1, dtype=np.float64)
    return sums
