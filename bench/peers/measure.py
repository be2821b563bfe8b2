"""The workloads, and how every side is timed and checked. It needs only NumPy.

A side is a module that calls `main` with a context manager for its `Side`.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np

from bench.workloads import WIDTH, Mlp

SECONDS = 2.0  # of each workload, after as much again to warm up
WORKERS = 2


class Side(Protocol):
    def echo(self, array: np.ndarray) -> np.ndarray:
        """One call, unbatched."""

    def stream(self, model: str, items: Sequence[np.ndarray], in_flight: int) -> list[np.ndarray]:
        """One call for each item, to the batched "small" echo or to the "mlp"."""


def sequential(side: Side, size: int) -> float:
    """The median seconds of a call, up to when every page of its result has been touched."""
    array = np.arange(size, dtype=np.float32)
    for seconds in (SECONDS / 2, SECONDS):
        times, until = [], time.perf_counter() + seconds
        while time.perf_counter() < until:
            array[0] = len(times)
            began = time.perf_counter()
            result = side.echo(array)
            if size > 1024:
                result[::1024].sum()
            times.append(time.perf_counter() - began)
            assert np.array_equal(result, array)
            del result
    return statistics.median(times)


def streamed(side: Side, model: str, in_flight: int) -> float:
    """Calls a second."""
    rows = np.random.default_rng(2).random((512, 16 if model == "small" else WIDTH), np.float32)
    expected = rows if model == "small" else Mlp()(rows)
    rate = 1024 / SECONDS
    for _ in range(3):  # the first two warm up, and find how many calls fill the time
        order = np.arange(max(1024, int(rate * SECONDS))) % len(rows)
        items = [rows[at] for at in order]
        began = time.perf_counter()
        results = side.stream(model, items, in_flight)
        rate = len(items) / (time.perf_counter() - began)
        np.testing.assert_allclose(
            np.reshape(results, (len(items), -1)), expected[order], atol=1e-3
        )
    return rate


WORKLOADS: dict[str, Callable[[Side], float]] = {
    "latency": lambda side: sequential(side, 16) * 1e6,
    "stock": lambda side: sequential(side.stock(), 16) * 1e6,  # HTTP sides only
    "small": lambda side: streamed(side, "small", 256),
    "model": lambda side: streamed(side, "mlp", 64),
    "1MiB": lambda side: 2**20 / sequential(side, 2**18) / 1e6,
    "16MiB": lambda side: 2**24 / sequential(side, 2**22) / 1e6,
}


def main(start: Callable[[str], AbstractContextManager[Side]]) -> None:
    """Run the workload that the command line names. `start` gets the model that it will use."""
    workload = sys.argv[1]
    with start({"small": "small", "model": "mlp"}.get(workload, "echo")) as side:
        if workload == "start":
            assert side.echo(np.ones(16, np.float32)).sum() == 16
            print("result: 0", flush=True)
            sys.stdin.read()  # idle, while its memory is measured
        else:
            print("result:", json.dumps(WORKLOADS[workload](side)), flush=True)
