"""A three-step pipeline beside its slowest step alone, and where large intermediates go."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import orchestrator as orc
from bench.workloads import WIDTH, Mlp, plain_environment
from tests import hosts
from tests.support import Launched

BATCH = 64
INTERMEDIATE_BYTES = 16 << 20


@orc.stage(batch=BATCH, instances=1)
def features(numbers: list[int]) -> np.ndarray:
    return np.sin(np.outer(numbers, np.arange(WIDTH)).astype(np.float32))


dense = orc.stage(Mlp, batch=orc.Batch(BATCH, wait="20ms"), instances=1)


@orc.stage(batch=BATCH, instances=1)
def score(rows: np.ndarray) -> np.ndarray:
    return rows.sum(axis=1)


def alone(items: int) -> tuple[float, np.ndarray]:
    """The slowest step's rate in this process, with its inputs ready; and the right answers."""
    mlp, seconds, answers = Mlp(), 0.0, []
    for at in range(0, items, BATCH):
        batch = features(list(range(at, min(at + BATCH, items))))
        began = time.perf_counter()
        result = mlp(batch)
        seconds += time.perf_counter() - began
        answers.append(score(result))
    return items / seconds, np.concatenate(answers)


def rates(items: int, repeats: int, folder: Path) -> None:
    pipeline = features | dense | score
    seen: dict[str, list[float]] = {"alone": [], "job": [], "map": []}
    with orc.local(cpus=3) as cluster:  # a slot for each step
        cluster.deploy(pipeline)
        for _ in range(repeats):
            rate, expected = alone(items)
            seen["alone"].append(rate)
            began = time.perf_counter()
            cluster.run(pipeline, range(items), folder / "out.npy", overwrite=True).wait()
            seen["job"].append(items / (time.perf_counter() - began))
            began = time.perf_counter()
            mapped = list(cluster.map(pipeline, range(items)))
            seen["map"].append(items / (time.perf_counter() - began))
            for answers in (np.load(folder / "out.npy"), mapped):
                np.testing.assert_allclose(answers, expected, atol=1e-2)
    for side, each in seen.items():
        ratio = statistics.median(each) / statistics.median(seen["alone"])
        print(f"{side:5} items/s: {', '.join(f'{r:,.0f}' for r in each)}; {ratio:.2f} of alone")


@orc.stage(role="maker")
def make(number: int) -> np.ndarray:
    return np.full(INTERMEDIATE_BYTES // 8, number)


@orc.stage
def total(array: np.ndarray) -> int:
    return int(array.sum())


across = make | total


def traffic(count: int, folder: Path) -> list[int]:
    """The bytes through the network card of the head, the maker and the taker, for one job."""
    with hosts.network(3) as (at_head, maker, taker):
        head = Launched(folder / "state", ["--host", at_head.address], prefix=at_head.prefix())
        try:
            head.start()
            head.join("maker", "--role=maker", prefix=maker.prefix(), wait=False)
            head.join("taker", prefix=taker.prefix(), wait=False)
            head.await_nodes("maker", "taker")
            job = ("bench.pipeline:across", f"range:{count}", folder / "sums.npy")
            head.cli("run", *job, prefix=at_head.prefix())
        finally:
            head.stop()
        assert list(np.load(folder / "sums.npy")) == [
            n * (INTERMEDIATE_BYTES // 8) for n in range(count)
        ]
        return [host.traffic() for host in (at_head, maker, taker)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=60_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if os.environ != plain_environment():  # BLAS reads it as it is imported
        sys.exit(subprocess.run(sys.orig_argv, env=plain_environment()).returncode)
    with tempfile.TemporaryDirectory() as folder:
        rates(options.items, options.repeats, Path(folder))
        if not hosts.available():
            sys.exit("The second part needs root, iproute2 and nftables.")
        at_head, maker, taker = (size / 2**20 for size in traffic(32, Path(folder)))
    print(
        f"32 intermediates of 16 MiB: maker {maker:.0f} MiB, taker {taker:.0f}, head {at_head:.1f}"
    )


if __name__ == "__main__":
    main()
