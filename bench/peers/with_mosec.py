"""mosec: small calls at batch 64 and 1 ms, the model at batch 32 and 10 ms."""

import contextlib
import os
import sys
from collections.abc import Iterator

import mosec
import numpy as np

from bench.peers import http, measure
from bench.workloads import WIDTH, Mlp


class Echo(mosec.Worker):
    def deserialize(self, data: bytes) -> bytes:
        return data

    def serialize(self, data: bytes) -> bytes:
        return data

    def forward(self, data):
        return data


class Model(Echo):
    def __init__(self) -> None:
        self.mlp = Mlp()

    def forward(self, data: list[bytes]) -> list[bytes]:
        rows = np.frombuffer(b"".join(data), np.float32).reshape(len(data), WIDTH)
        return [row.tobytes() for row in self.mlp(rows)]


def serve(model: str) -> None:
    worker, size, wait_ms = {"echo": (Echo, 1, 1), "small": (Echo, 64, 1), "mlp": (Model, 32, 10)}[
        model
    ]
    server = mosec.Server()
    server.append_worker(worker, num=measure.WORKERS, max_batch_size=size, max_wait_time=wait_ms)
    server.run()


@contextlib.contextmanager
def start(model: str) -> Iterator[measure.Side]:
    port = http.free_port()
    flags = f"--address 127.0.0.1 --port {port} --log-level error --max-request-size {1 << 26}"
    command = [sys.executable, "-m", "bench.peers.with_mosec", *flags.split()]
    with http.server(command, os.environ | {"BENCH_MODEL": model}):
        client = http.RawClient(port, "/inference")
        client.await_ready(np.ones(WIDTH, np.float32))
        yield client


if __name__ == "__main__":
    serve(os.environ["BENCH_MODEL"]) if "BENCH_MODEL" in os.environ else measure.main(start)
