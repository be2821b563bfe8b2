"""The arithmetic of a federated round: checking updates, and their sample-weighted mean."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

Weights = dict[str, Any]
Shapes = Mapping[str, tuple[int, ...]]


def shapes_of(weights: Weights) -> Shapes:
    return {name: array.shape for name, array in weights.items()}


def add_up(updates: list[Any], shapes: Shapes) -> list[dict[str, Any]]:
    """A verdict on each update, with the weighted sum of the good ones in the first.

    A batched stage, so that a server sums whichever updates it is given and keeps nothing.
    """
    verdicts: list[dict[str, Any]] = [{"fault": _fault(update, shapes)} for update in updates]
    good = [u for u, verdict in zip(updates, verdicts, strict=True) if verdict["fault"] is None]
    sums = {name: np.zeros(shape) for name, shape in shapes.items()}
    for update in good:
        for name, total in sums.items():
            total += np.multiply(update["weights"][name], float(update["samples"]), dtype=float)
    verdicts[0] |= {"sums": sums, "samples": sum(float(update["samples"]) for update in good)}
    return verdicts


def mean(verdicts: Iterable[Mapping[str, Any]], old: Weights) -> Weights:
    """The new weights, in the dtypes of the old."""
    parts = [verdict for verdict in verdicts if "sums" in verdict]
    samples = sum(part["samples"] for part in parts)
    new = {}
    for name, array in old.items():
        exact = sum(part["sums"][name] for part in parts) / samples
        new[name] = np.asarray(exact if array.dtype.kind == "f" else np.rint(exact), array.dtype)
    return new


def _fault(update: Any, shapes: Shapes) -> str | None:
    if not isinstance(update, dict) or not isinstance(update.get("weights"), dict):
        return 'it is not {"weights": a dict of arrays, "samples": n}'
    samples, weights = update.get("samples"), update["weights"]
    if not isinstance(samples, numbers.Real) or not 0 < float(samples) < 2**63:
        return f"its samples are {samples!r}, not a number above 0"
    if weights.keys() != shapes.keys():
        return f"its weights are named {list(weights)}, not {list(shapes)}"
    for name, shape in shapes.items():
        array = weights[name]
        if (
            not isinstance(array, np.ndarray | np.generic | float)
            or np.asarray(array).dtype.kind not in "biuf"
        ):
            return f"its {name!r} is not an array of real numbers"
        if np.shape(array) != tuple(shape):
            return f"its {name!r} has shape {np.shape(array)}, not {tuple(shape)}"
        largest = float(np.abs(array, dtype=float).max(initial=0))
        if not math.isfinite(largest * float(samples)):
            return f"its {name!r} is not finite"
    return None
