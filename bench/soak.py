"""A million calls from clients that come and go, and what they leave behind in the head."""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil

import orchestrator as orc
from tests.support import Launched

CALLS_PER_CLIENT = 2000


@orc.stage(batch=64)
def echo(items: np.ndarray) -> np.ndarray:
    return items


def visit(head: Launched, number: int) -> None:
    """Small calls with timeouts, a large one, and a departure with calls in flight."""
    with orc.connect(head.file, name=f"client-{number}") as cluster:
        items = (np.full(16, n, np.float32) for n in range(CALLS_PER_CLIENT))
        for n, result in enumerate(cluster.map(echo, items, timeout="1h")):
            assert result[0] == n
        assert cluster.call(echo, np.ones(1 << 17)).sum() == 1 << 17
        for _ in range(20):
            cluster.submit(echo, np.ones(1 << 14))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1_000_000)
    clients = parser.parse_args().calls // CALLS_PER_CLIENT
    samples = []
    with tempfile.TemporaryDirectory() as folder:
        head = Launched(Path(folder, "state"), ["--cpus", 2])
        try:
            head.start()
            process = psutil.Process(head.head.pid)
            for number in range(1, clients + 1):
                visit(head, number)
                if number % max(1, clients // 10) == 0:
                    with orc.connect(head.file) as cluster:
                        cluster.status()  # by its reply, the head has seen the last one go
                        samples.append((process.memory_info().rss / 2**20, process.num_fds()))
                    calls = number * CALLS_PER_CLIENT
                    print("{:9,} calls: {:.1f} MiB, {} descriptors".format(calls, *samples[-1]))
        finally:
            head.stop()
    (first_mib, first_fds), (last_mib, last_fds) = samples[0], samples[-1]
    print(
        f"Since the first tenth: {last_mib / first_mib:.2f}x, {last_fds - first_fds:+} descriptors"
    )
    sys.exit(last_mib > 1.1 * first_mib or last_fds > first_fds + 2)


if __name__ == "__main__":
    main()
