"""An output that is a folder, with a file for each result.

`.NAME.files`, beside the folder, lists what was written there, so that overwriting removes stale
results and nothing else. It is a stream of msgpack values: the format's number, then
`[name, size, mtime_ns]` for each file.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

import msgpack
import numpy as np

from ..files import PIECE_BYTES, replacing, sync_folder
from ..rows import Failed
from .answers import Answers, Misfit, misfit

FORMAT = 1
NAMES_FILE = "names"


def write_folder(answers: Answers, draft: Path, output: Path, suffix: str | None) -> list[str]:
    """Write every file under `draft`, and only then move them to `output`."""
    draft.mkdir()
    empty = 0
    for (row, item), name in zip(answers.items(), _names(answers), strict=False):
        if item is None:
            empty += 1
        elif not isinstance(item, Failed):
            _write(row, item, draft, output, name, suffix)
    for name in _files(draft):
        with (draft / name).open("rb") as file:
            os.fsync(file.fileno())
    notes = _commit(draft, output)
    return notes + [f"{empty:,} of the results were None, and have no file."] * bool(empty)


def _names(answers: Answers) -> Iterator[PurePath]:
    listing = answers.folder / NAMES_FILE
    if not listing.exists():
        yield from (PurePath(str(row)) for row in itertools.count())
    with listing.open("rb") as file:
        rest = b""
        while piece := file.read(PIECE_BYTES):
            *names, rest = (rest + piece).split(b"\0")
            yield from (PurePath(os.fsdecode(name)) for name in names)


def _write(
    row: int, item: Any, draft: Path, output: Path, name: PurePath, suffix: str | None
) -> None:
    content, natural = _content(row, item)
    if isinstance(content, np.ndarray) and (suffix or natural).lower() != ".npy":
        remedy = "Return the bytes of such a file, or leave out --suffix to get .npy files"
        raise Misfit(row, f"is an array, which is no {suffix} file", remedy)
    if name.is_absolute() or ".." in name.parts:
        raise Misfit(row, f"is named {name}, outside the folder", "Use a glob without '..'")
    if ending := suffix or natural:
        name = name.with_suffix(ending)
    if (output / name).is_dir() or any((output / each).is_file() for each in name.parents):
        raise Misfit(row, f"is named {name}, and something in the folder is in its way", "Move it")
    try:
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        file = (draft / name).open("xb")
    except (FileExistsError, NotADirectoryError):
        remedy = "Rename one of their inputs, or use a .parquet output"
        raise Misfit(row, f"and an earlier row would both be named {name}", remedy) from None
    with file:
        if isinstance(content, np.ndarray):
            np.save(file, content, allow_pickle=False)
        else:
            file.write(content)


def _content(row: int, item: Any) -> tuple[Any, str]:
    """What to write, and the ending that goes with it, if one does."""
    match item:
        case bytes():
            return item, ""
        case (PurePath() as path, bytes() as content):
            return content, path.suffix
        case np.ndarray() | np.generic() if not item.dtype.hasobject and not isinstance(item, str):
            return np.asarray(item), ".npy"
        case str():
            with contextlib.suppress(UnicodeError):
                return item.encode("utf-8", "surrogateescape"), ".txt"
    problem = f"is of type {type(item).__name__}, but a file needs bytes, text, an array or a path"
    raise misfit(row, problem, item)


def _commit(draft: Path, output: Path) -> list[str]:
    record = output.with_name(f".{output.name[:200]}.files")
    fresh = draft.with_name(f"{draft.name}.files")
    count = 0
    with replacing(fresh) as file:
        file.write(msgpack.packb(FORMAT))
        for name in _files(draft):
            file.write(msgpack.packb([os.fsencode(name), *_stamp(draft / name)]))
            count += 1
    merging = output.exists()
    if merging:
        _remove_stale(record, output, draft)
        for name, _ in _recorded(fresh):
            (output / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).replace(output / name)
    else:
        draft.rename(output)
    for folder, _, _ in os.walk(output):
        sync_folder(Path(folder))
    with replacing(record) as file, fresh.open("rb") as listed:
        shutil.copyfileobj(listed, file)
    fresh.unlink()  # it may lie inside the output
    others = sum(1 for _ in _files(output)) - count if merging else 0
    return [f"{output} also holds files that are not this job's results: {others:,}."] * (
        others > 0
    )


def _remove_stale(record: Path, output: Path, draft: Path) -> None:
    for name, stamp in _recorded(record):
        with contextlib.suppress(OSError):  # it is gone already, or its folder holds more
            if not (draft / name).exists() and _stamp(output / name) == stamp:
                (output / name).unlink()
                for folder in name.parents[:-1]:
                    (output / folder).rmdir()


def _recorded(record: Path) -> Iterator[tuple[PurePath, list[int]]]:
    """A record that is missing, damaged or of another format vouches for nothing."""
    unreadable = (FileNotFoundError, ValueError, TypeError, msgpack.UnpackException)
    with contextlib.suppress(*unreadable), record.open("rb") as file:
        entries = msgpack.Unpacker(file)
        if next(entries, None) == FORMAT:
            for raw, *stamp in entries:
                name = PurePath(os.fsdecode(raw))
                if not name.is_absolute() and ".." not in name.parts:
                    yield name, stamp


def _stamp(path: Path) -> list[int]:
    stat = path.lstat()
    return [stat.st_size, stat.st_mtime_ns]


def _files(root: Path) -> Iterator[PurePath]:
    for folder, _, names in os.walk(root):
        under = Path(folder).relative_to(root)
        yield from (under / name for name in names)
