"""An array of more than 4 GiB crosses TLS between hosts, and no heartbeat is missed.

The head, a worker and a client each have a network namespace, so this needs root. It also needs
memory for about twice the array.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import numpy as np

import orchestrator as orc
from tests import hosts
from tests.support import Launched, until

MARK_EVERY = 1 << 22


def send(cluster_file: str, size: int) -> None:
    @orc.stage
    def checksum(array):
        return len(array), zlib.crc32(array)

    array = np.zeros(size, np.uint8)  # mostly untouched, so it takes little memory here
    marks = array[::-MARK_EVERY]
    marks[:] = np.random.default_rng(0).integers(1, 256, len(marks))
    with orc.connect(cluster_file) as cluster:
        cluster.call(checksum, array[:1])
        began = time.monotonic()
        answer = cluster.call(checksum, array)
        seconds = time.monotonic() - began
    print(json.dumps({"intact": answer == (size, zlib.crc32(array)), "seconds": seconds}))


def measure(size: int, silence_s: float) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as folder, hosts.network(3) as (head, worker, client):
        env = {"ORCHESTRATOR_HEARTBEAT_TIMEOUT": str(silence_s)}
        named = Launched(Path(folder, "state"), ["--host", head.address], env, head.prefix())
        try:
            named.start()
            named.join("far", "--cpus", 1, wait=False, prefix=worker.prefix())
            until(lambda: "Joined" in named.log.read_text(), "the node")
            command = [sys.executable, "-m", "bench.large_tls", "--bytes", str(size)]
            output = subprocess.check_output([*client.prefix(), *command, "--send", named.file])
            return json.loads(output) | {
                "bytes": size,
                "tls": named.info["ca_file"] is not None,
                "heartbeat_timeout_s": silence_s,
                "nodes_lost": named.log.read_text().count("Node far lost"),
            }
        finally:
            sys.stderr.write(named.log.read_text())
            named.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bytes", type=int, default=(4 << 30) + (64 << 20))
    parser.add_argument("--heartbeat-timeout", type=float, default=2.0)
    parser.add_argument("--send", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.send:
        return send(options.send, options.bytes)
    if not hosts.available():
        sys.exit("This needs root, and the commands ip, nft and unshare.")
    result = measure(options.bytes, options.heartbeat_timeout)
    print(json.dumps(result, indent=2))
    sys.exit(0 if result["intact"] and result["tls"] and not result["nodes_lost"] else 1)


if __name__ == "__main__":
    main()
