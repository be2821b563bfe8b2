"""The blocking driver, for runners, clients and the threads that move bulk data."""

from __future__ import annotations

import contextlib
import select
import socket
from collections.abc import Iterable
from typing import Any, TypeVar

from ..errors import BY_NAME, Error
from . import handshake
from .endpoint import Endpoint
from .frames import MAX_HEADER_BYTES, PREFIX, Parser, decode, pack
from .messages import Failure

READ_BYTES = 1 << 16  # larger reads make the allocator call mmap for every message

T = TypeVar("T")
Buffer = bytes | bytearray | memoryview


class Channel:
    """A connection, used either as a stream of messages or for one exchange at a time.

    One thread may send while another receives.
    """

    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self.unread = 0  # bytes of the last frame's body
        self._parser = Parser(())
        self._poll = select.poll()
        self._poll.register(sock, select.POLLIN)

    def close(self) -> None:
        self.interrupt()
        self.sock.close()

    def interrupt(self) -> None:
        """Make every thread's present and future use of the channel fail."""
        with contextlib.suppress(OSError):
            self.sock.shutdown(socket.SHUT_RDWR)

    def send(self, message: object, body: Buffer = b"") -> None:
        """Send a message. A body must be a flat view of bytes."""
        self.sock.sendall(pack(message, len(body)))
        if len(body):
            self.sock.sendall(body)

    def write(self, data: Buffer) -> None:
        self.sock.sendall(data)

    def stream(self, accepted: Iterable[type], limit: int = MAX_HEADER_BYTES) -> None:
        """From here on, messages come through `receive`."""
        self.sock.settimeout(None)
        self._parser.accept(accepted, limit)

    def readable(self, timeout_s: float) -> bool:
        return bool(self._poll.poll(timeout_s * 1000))

    def receive(self) -> list[Any]:
        """Block for one read, and return the messages that it completes."""
        data = self.sock.recv(READ_BYTES)
        if not data:
            raise ConnectionError("The connection closed.")
        return self._parser.feed(data)

    def expect(self, *accepted: type) -> Any:
        """Read one message and no further. Its body, if any, is left for `read_into`."""
        self._parser.accept((*accepted, Failure))
        tag, header_bytes, body_bytes = PREFIX.unpack(self.read(PREFIX.size))
        kind = self._parser.check(tag, header_bytes)
        message: object = decode(kind, self.read(header_bytes))
        self.unread = body_bytes
        if isinstance(message, Failure):
            raise BY_NAME.get(message.kind, Error)(message.text)
        return message

    def exchange(self, request: object, reply: type[T], body: Buffer = b"") -> T:
        self.send(request, body)
        answer: T = self.expect(reply)
        return answer

    def read(self, count: int) -> bytes:
        buffer = bytearray(count)
        self.read_into(memoryview(buffer))
        return bytes(buffer)

    def read_into(self, view: memoryview) -> None:
        self.unread -= len(view)
        while len(view):
            count = self.sock.recv_into(view)
            if not count:
                raise ConnectionError("The connection closed.")
            view = view[count:]


def dial(endpoint: Endpoint, timeout_s: float = handshake.TIMEOUT_S) -> Channel:
    """Connect, and prove the token both ways. The channel keeps the timeout."""
    sock = socket.create_connection((endpoint.host, endpoint.port), timeout_s)
    try:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if sock.getsockname() == sock.getpeername():  # TCP allows this when nobody listens
            raise ConnectionRefusedError(f"Nothing listens at {endpoint.address}.")
        channel = Channel(sock)
        dialler = handshake.Dialler(endpoint.token, endpoint.address)
        channel.write(dialler.hello)
        channel.write(dialler.prove(channel.read(handshake.VERDICT.size)))
    except BaseException:
        sock.close()
        raise
    return channel
