"""An agent's store of large values, as its runners and other hosts reach it."""

from __future__ import annotations

from collections.abc import Callable

from .blobs import BlobLost, Pool
from .errors import Error
from .wire import listen
from .wire import messages as m
from .wire.channel import Channel
from .wire.endpoint import Endpoint
from .wire.frames import ProtocolError
from .wire.handshake import Grant, Keyring
from .wire.link import Link
from .wire.trust import Guard, new_secret


class Door:
    """Where other hosts reach a depot. Only the head learns its token, and tells those who ask."""

    def __init__(self, host: str, head_token: str) -> None:
        self._guard = Guard.for_node(host, head_token)
        self.listener = listen.bind(host, 0)
        self.endpoint = Endpoint(
            host, self.listener.getsockname()[1], self._guard.token(new_secret())
        )

    async def serve(self, serve_channel: Callable[[Channel], None]) -> None:
        async def enter(link: Link, _: Grant) -> None:
            link.hand_to_thread(serve_channel)

        keyring = Keyring()
        keyring.add(self.endpoint.token, Grant.ALL)
        await listen.serve(self.listener, keyring, enter, self._guard)


def serve_depot(pool: Pool, memory: int, channel: Channel) -> None:
    """Answer requests until the connection closes."""
    while True:
        request = channel.expect(m.Allocate, m.GetBlob)
        if isinstance(request, m.GetBlob):
            _send(pool, channel, request.id)
        else:
            _allocate(pool, memory, channel, request)


def _send(pool: Pool, channel: Channel, blob: bytes) -> None:
    try:
        channel.send(m.Body(), pool.view(blob))
    except BlobLost:
        channel.send(m.Failure(Error.__name__, "This node no longer holds that value."))


def _allocate(pool: Pool, memory: int, channel: Channel, request: m.Allocate) -> None:
    if not 0 < request.size <= memory or channel.unread not in (0, request.size):
        text = f"A value of {request.size} bytes does not fit node {pool.node}, which has {memory}."
        channel.send(m.Failure(Error.__name__, text))
        raise ProtocolError(text)
    ref, view = pool.allocate(request.size, request.owner)
    try:
        if channel.unread:
            channel.read_into(view)
        channel.send(m.Allocated(ref))
    except OSError:
        pool.release(ref.id)
        raise
