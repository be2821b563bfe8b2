"""Built-in stages: a CUDA kernel on a GPU, and its NumPy twin on a CPU."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from .workers.arrays import Array, Ragged, SparseRows, as_array, is_on_gpu, join_ragged
from .workers.device import device
from .workers.errors import ConfigError
from .workers.kernels.embedding_bag import CudaBags, NumpyBags, uses
from .workers.kernels.nearest import CudaSearch, NumpySearch
from .workers.kernels.source import real_type
from .workers.options import Batch
from .workers.stage import stage

__all__ = ["EmbeddingBag", "Nearest"]


@stage(device="any", batch=256)
class Nearest:
    """Maps a vector to the `index` and Euclidean `distance` of its `k` nearest `points`.

    They come nearest first, with ties to the lower index, just as float64 brute force finds them.
    """

    def __init__(self, points: Array, k: int = 1) -> None:
        self._xp = device().xp
        self._points = _matrix(self._xp, points, "points")
        count = len(self._points)
        if isinstance(k, bool) or not isinstance(k, numbers.Integral) or not 1 <= int(k) <= count:
            raise ConfigError(f"k must be a whole number from 1 to the {count} points, not {k!r}.")
        if not self._xp.isfinite(self._points).all():
            raise ConfigError("points holds a NaN or an infinity, which has no distance.")
        self._k: int = int(k)
        self._searches: dict[np.dtype[Any], CudaSearch | NumpySearch] = {}

    def __call__(self, vectors: Array) -> dict[str, Array]:
        xp, vectors, width = self._xp, as_array(vectors), self._points.shape[1]
        if vectors.shape[1:] != (width,):
            raise ValueError(
                f"The points have {width} coordinates, so an item must have shape ({width},), "
                f"not {vectors.shape[1:]}."
            )
        real = real_type("A vector's coordinates", vectors, self._points)
        vectors = _dense(xp, vectors, real)
        if not xp.isfinite(vectors).all():
            raise ValueError("The vector holds a NaN or an infinity, so no point is nearest.")
        if real not in self._searches:
            points = _dense(xp, self._points, real)
            self._searches[real] = NumpySearch(points) if xp is np else CudaSearch(xp, points)
        index, distance = self._searches[real](vectors, self._k)
        return {"index": index, "distance": distance}


@stage(device="any", batch=Batch(256, collate="ragged"))
class EmbeddingBag:
    """Maps an array of ids to the sum or the mean of those rows of `table`. No ids give zeros.

    A float32 or float64 table in C order is not copied, so a trainer can update it in place.
    """

    def __init__(self, table: Array, mode: str = "sum") -> None:
        if mode not in ("sum", "mean"):
            raise ConfigError(f'mode must be "sum" or "mean", not {mode!r}.')
        xp = self._xp = device().xp
        self._table = _matrix(xp, table, "table")
        self._twin = NumpyBags(mode == "mean") if xp is np else CudaBags(xp, mode == "mean")

    def __call__(self, bags: Ragged | list[Any]) -> Array:
        return self._twin.pool(self._table, *self._checked(bags))

    def gradient(self, bags: Ragged | list[Any], upstream: Array) -> SparseRows:
        """The table's gradient, from `upstream`, that of the pooled rows. Rows rise strictly."""
        ids, offsets = self._checked(bags)
        upstream = _dense(self._xp, as_array(upstream), self._table.dtype)
        shape = (len(offsets) - 1, self._table.shape[1])
        if upstream.shape != shape:
            raise ValueError(
                f"upstream must have the pooled rows' shape, {shape}, not {upstream.shape}."
            )
        rows, owners, edges = uses(self._xp, ids, offsets)
        values = self._twin.spread(upstream, offsets, owners, edges)
        return SparseRows(rows, values, len(self._table))

    def _checked(self, bags: Ragged | list[Any]) -> tuple[Array, Array]:
        """Ids and offsets that a kernel may trust: a stray one would read outside the table."""
        if not isinstance(bags, Ragged):
            bags = _joined(bags)
        given, height = bags.values, len(self._table)
        if len(bags.offsets) > 1 or given.ndim > 1:
            raise ValueError("An item must be a flat array of ids, not a nested one.")
        if given.size and given.dtype.kind not in "iu":
            raise TypeError(f"Ids must be integers, not {given.dtype}.")
        ids, offsets = (_dense(self._xp, each, np.int64) for each in (given, bags.offsets[0]))
        strays = (ids < 0) | (ids >= height)
        broken = (offsets[0] != 0) | (offsets[-1] != len(ids)) | (offsets[1:] < offsets[:-1]).any()
        if strays.any() | broken:  # one wait for the device
            if broken:
                raise ValueError(f"The offsets must rise from 0 to {len(ids)}, not {offsets}.")
            stray = int(given[int(strays.argmax())])
            raise IndexError(f"Id {stray} is not in the table, whose rows are 0 to {height - 1}.")
        return ids, offsets


def _matrix(xp: Any, value: Array, name: str) -> Array:
    array = as_array(value)
    if array.ndim != 2 or not array.size:
        raise ConfigError(
            f"{name} must be a matrix with rows and columns, not shape {array.shape}."
        )
    return _dense(xp, array, real_type(f"The values of {name}", array))


def _dense(xp: Any, array: Array, dtype: Any) -> Array:
    return xp.asarray(array, dtype=dtype, order="C")


def _joined(bags: Any) -> Ragged:
    """Lists of ids, as JSON brings them."""
    rows = [np.asarray(bag.get() if is_on_gpu(bag) else bag) for bag in bags]
    for row in rows:
        if row.ndim != 1 or (row.size and row.dtype.kind not in "iu"):
            raise TypeError(f"An item must be a flat array of integer ids, not {row!r}.")
    if not rows:
        return Ragged(np.empty(0, np.int64), [0])
    return join_ragged([row.astype(np.int64) for row in rows])
