"""A raw TCP echo between two processes: the limit for any side that uses TCP."""

import contextlib
import os
import socket
from collections.abc import Iterator

import numpy as np

from bench.peers import measure

LARGEST = 1 << 24


class Socket:
    def __init__(self, sock: socket.socket) -> None:
        self._sock = sock

    def echo(self, array: np.ndarray) -> np.ndarray:
        result = np.empty_like(array)
        self._sock.sendall(array.nbytes.to_bytes(8))
        self._sock.sendall(array.view(np.uint8))
        self._sock.recv_into(result.view(np.uint8), 0, socket.MSG_WAITALL)
        return result


def serve(sock: socket.socket) -> None:
    buffer = memoryview(bytearray(LARGEST))
    while size := int.from_bytes(sock.recv(8, socket.MSG_WAITALL)):
        sock.recv_into(buffer[:size], 0, socket.MSG_WAITALL)
        sock.sendall(buffer[:size])


@contextlib.contextmanager
def start(_: str) -> Iterator[Socket]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        near, far = socket.create_connection(listener.getsockname()), listener.accept()[0]
    for sock in (near, far):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if not os.fork():
        near.close()
        serve(far)
        os._exit(0)
    with near:
        yield Socket(near)


if __name__ == "__main__":
    measure.main(start)
