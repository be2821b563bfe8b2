"""A minimal keep-alive client for every HTTP side: stock clients more than halve their figures."""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence

import numpy as np


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def server(command: list[str], env: dict[str, str] | None = None) -> Iterator[None]:
    process = subprocess.Popen(command, env=env, start_new_session=True)
    try:
        yield
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class RawClient:
    """Sends an array's bytes as the body, and takes the reply's body as the result."""

    def __init__(self, port: int, path: str, headers: str = "") -> None:
        self._port = port
        self._line = f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{headers}"
        self._heads: dict[int, bytes] = {}
        self._sockets: list[socket.socket] = []

    def await_ready(self, probe: np.ndarray) -> None:
        for _ in range(12_000):
            try:
                self.echo(probe)
                return
            except (OSError, AssertionError):
                self._sockets.clear()
                time.sleep(0.005)
        raise TimeoutError("The server never answered.")

    def echo(self, array: np.ndarray) -> np.ndarray:
        (sock,) = self._connections(1)
        self._send(sock, array)
        return self._receive(sock)

    def stream(self, _: str, items: Sequence[np.ndarray], in_flight: int) -> list[np.ndarray]:
        sockets = {sock.fileno(): sock for sock in self._connections(in_flight)}
        results: list = [None] * len(items)
        asked, waiting = iter(enumerate(items)), {}
        with select.epoll() as poll:
            for (fd, sock), (number, item) in zip(sockets.items(), asked, strict=False):
                poll.register(fd, select.EPOLLIN)
                waiting[fd] = number
                self._send(sock, item)
            while waiting:
                for fd, _ in poll.poll():
                    results[waiting.pop(fd)] = self._receive(sockets[fd])
                    if following := next(asked, None):
                        waiting[fd] = following[0]
                        self._send(sockets[fd], following[1])
        return results

    def head(self, size: int) -> bytes:
        return f"{self._line}Content-Length: {4 * size}\r\n\r\n".encode()

    def skip(self, head: bytes) -> int:
        """How many bytes of a reply's body come before the array."""
        return 0

    def _connections(self, count: int) -> list[socket.socket]:
        while len(self._sockets) < count:
            self._sockets.append(socket.create_connection(("127.0.0.1", self._port)))
            self._sockets[-1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return self._sockets[:count]

    def _send(self, sock: socket.socket, array: np.ndarray) -> None:
        head = self._heads.get(array.size) or self._heads.setdefault(
            array.size, self.head(array.size)
        )
        if array.nbytes < 1 << 16:
            sock.sendall(head + array.tobytes())
        else:
            sock.sendall(head)
            sock.sendall(array.view(np.uint8))

    def _receive(self, sock: socket.socket) -> np.ndarray:
        head, end, body = sock.recv(1 << 14).partition(b"\r\n\r\n")
        assert end and head[9:12] == b"200", head + body
        head = head.lower()
        length = _number(head, b"\ncontent-length:")
        if len(body) < length:
            whole = np.empty(length, np.uint8).data
            whole[: len(body)] = body
            sock.recv_into(whole[len(body) :], 0, socket.MSG_WAITALL)
            return np.frombuffer(whole, np.float32, offset=self.skip(head))
        return np.frombuffer(body, np.float32, offset=self.skip(head))


class InferenceClient(RawClient):
    """The Open Inference Protocol, in its binary form."""

    def __init__(self, port: int, model: str, headers: str = "") -> None:
        super().__init__(port, f"/v2/models/{model}/infer", headers)
        self._model, self._headers = model, headers
        self._rows = [] if model == "echo" else [1]

    def stock(self) -> "StockClient":
        return StockClient(self._port, self._model, self._headers)

    def head(self, size: int) -> bytes:
        tensor = {"name": "x", "shape": [*self._rows, size], "datatype": "FP32"}
        request = {
            "inputs": [tensor | {"parameters": {"binary_data_size": 4 * size}}],
            "parameters": {"binary_data_output": True},
        }
        text = json.dumps(request, separators=(",", ":"))
        return (
            f"{self._line}Inference-Header-Content-Length: {len(text)}\r\n"
            f"Content-Length: {len(text) + 4 * size}\r\n\r\n{text}"
        ).encode()

    def skip(self, head: bytes) -> int:
        return _number(head, b"\ninference-header-content-length:")


class StockClient:
    """Triton's own client, as users call it."""

    def __init__(self, port: int, model: str, headers: str) -> None:
        import tritonclient.http

        self._input = tritonclient.http.InferInput
        self._client = tritonclient.http.InferenceServerClient(f"127.0.0.1:{port}")
        self._model = model
        self._headers = [line.split(": ") for line in headers.splitlines()]

    def echo(self, array: np.ndarray) -> np.ndarray:
        x = self._input("x", [array.size], "FP32").set_data_from_numpy(array)
        result = self._client.infer(self._model, [x], headers=dict(self._headers))
        return result.as_numpy(result.get_response()["outputs"][0]["name"])


def _number(head: bytes, field: bytes) -> int:
    return int(head.partition(field)[2].partition(b"\r")[0])
