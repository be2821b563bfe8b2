"""Compiling the .cu files of this folder."""

from __future__ import annotations

import functools
from importlib import resources
from typing import Any

import numpy as np

THREADS = 256  # in a block of any of our kernels
REALS = {"float32": "float", "float64": "double"}


def text(name: str) -> str:
    return resources.files(__package__).joinpath(f"{name}.cu").read_text()


def options(real: str) -> tuple[str, ...]:
    return f"-DREAL={REALS[real]}", f"-DTHREADS={THREADS}"


@functools.cache
def kernel(cupy: Any, name: str, function: str, real: np.dtype[Any]) -> Any:
    """One function of `name`.cu, for arrays of `real`. CuPy keeps the binary on disk."""
    return cupy.RawKernel(text(name), function, options=options(real.name))


def blocks(count: int, per_block: int) -> int:
    return -(-count // per_block)


def real_type(what: str, *arrays: Any) -> np.dtype[Any]:
    """float32 if that holds the values of every array exactly, and otherwise float64."""
    for array in arrays:
        if array.dtype.kind not in "biuf":
            raise TypeError(f"{what} must be real numbers, not {array.dtype}.")
    narrow = all(np.can_cast(array.dtype, np.float32) for array in arrays)
    return np.dtype(np.float32 if narrow else np.float64)
