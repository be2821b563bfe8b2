"""Writing a job's output from its result log."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import ConfigError
from ..files import replacing
from ..rows import Failed, items_of
from .results import read_blocks, read_pieces


def check_output(output: str, input: Any, suffix: str | None) -> None:
    if not output.endswith((".npy", ".jsonl")):
        raise ConfigError(f"Cannot write {output}: an output ends in .npy or .jsonl.")


def assemble(folder: Path, output: str, count: int, suffix: str | None, whole: bool) -> list[str]:
    items, failures = [], []
    for piece, block in read_blocks(folder, read_pieces(folder)):
        failures += [each for each in block.failures() if each[0] in piece.failed]
        items += [item for run in block.runs(piece.start, piece.stop) for item in items_of(run)]
    errors = Path(f"{output}.errors.jsonl")
    errors.unlink(missing_ok=True)
    if failures:
        errors.write_text("".join(json.dumps({"index": i, "error": e}) + "\n" for i, e in failures))
    if not whole:
        return []
    with replacing(Path(output)) as file:
        if output.endswith(".npy"):
            good = np.asarray(next((item for item in items if not isinstance(item, Failed)), 0))
            blank = np.full_like(good, np.nan if good.dtype.kind == "f" else 0)
            np.save(file, np.array([blank if isinstance(item, Failed) else item for item in items]))
        else:
            for item in items:
                value = None if isinstance(item, Failed) else item
                file.write(json.dumps(value, default=lambda each: each.tolist()).encode() + b"\n")
    return []
