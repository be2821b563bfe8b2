"""Turning what a user names as a job's input into a `Source`. This runs in the client."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .. import dtypes
from ..errors import ConfigError
from .source import Column, Source, SourceFile
from .spool import fingerprint, spool_arrays, spool_values
from .text import read_lines


def prepare(
    input: Any, spool: Path, columns: Sequence[str] | None = None, as_array: bool = False
) -> Source:
    if isinstance(input, str) and input.startswith("range:"):
        input = range(int(input.removeprefix("range:")))
    if isinstance(input, range):
        stamp = fingerprint(input)
        return Source("range", len(input), stamp, start=input.start, step=input.step)
    if isinstance(input, np.ndarray):
        return spool_arrays([{None: input}], spool)
    if not isinstance(input, str | os.PathLike):
        return spool_values(input, spool)
    path = Path(input)
    if path.suffix == ".txt":
        return spool_values((line.removesuffix("\n") for line in read_lines(path)), spool)
    if path.suffix != ".npy":
        raise ConfigError(f"Cannot read {path}.")
    array = np.load(path, mmap_mode="r")
    if not array.flags.c_contiguous:
        return spool_arrays([{None: array}], spool)
    column = Column(None, 0, array.offset, dtypes.describe(array.dtype), array.shape[1:])
    stamp = fingerprint(files=[path])
    return Source("arrays", len(array), stamp, (SourceFile.of(path),), (column,))


def carry(source: Source, spool: Path) -> Source:
    return source
