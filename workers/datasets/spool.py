"""Writing a prepared input to disk, in the layouts of `source`."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash

from .. import dtypes, values
from ..errors import ConfigError
from ..files import PIECE_BYTES, sync_folder
from .source import Column, Source, SourceFile

NDArray = np.ndarray[Any, Any]


@contextlib.contextmanager
def durable(path: Path) -> Iterator[BinaryIO]:
    with path.open("wb", buffering=PIECE_BYTES) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    sync_folder(path.parent)


def fingerprint(*facts: object, files: Iterable[Path] = ()) -> str:
    digest = xxhash.xxh3_128(ascii(facts).encode())
    buffer = memoryview(bytearray(PIECE_BYTES))
    for path in files:
        with path.open("rb", buffering=0) as file:
            while count := file.readinto(buffer):
                digest.update(buffer[:count])
    return digest.hexdigest()


def spool_values(items: Iterable[object], spool: Path, prefix: str = "") -> Source:
    offsets, data = spool / f"{prefix}offsets", spool / f"{prefix}items"
    encoded = itertools.starmap(_encode, enumerate(items))
    with durable(offsets) as index, durable(data) as file:
        index.write(bytes(8))
        count = end = 0
        while ends := [end := end + file.write(each) for each in itertools.islice(encoded, 4096)]:
            index.write(np.array(ends, "<u8").tobytes())
            count += len(ends)
    files = SourceFile.of(offsets), SourceFile.of(data)
    return Source("values", count, fingerprint("values", files=[data]), files)


def _encode(row: int, item: object) -> bytes:
    try:
        return values.encode(item).to_bytes()
    except TypeError as error:
        raise ConfigError(f"Item {row} of the input: {error}") from None


def spool_arrays(batches: Iterable[dict[Any, NDArray]], spool: Path) -> Source:
    """Columns by name, a few rows at a time. The one name None stands for a bare array."""
    columns: dict[str | None, Column] = {}
    count = 0
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(durable(spool / "columns"))
        for batch in batches:
            for name, array in batch.items():
                columns.setdefault(
                    name, Column(name, 0, 0, dtypes.describe(array.dtype), array.shape[1:])
                )
                file.write(array.tobytes())
            count += len(array)
    laid = tuple(columns.values())
    stamp = fingerprint(laid, count, files=[spool / "columns"])
    return Source("arrays", count, stamp, (SourceFile.of(spool / "columns"),), laid)
