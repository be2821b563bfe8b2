"""An agent's store of large values, as its runners and other hosts reach it."""

from __future__ import annotations

import re
import socket
import threading
from collections.abc import Callable

from .blobs import BlobLost, Pool
from .errors import Error
from .files import body_pieces
from .wire import listen
from .wire import messages as m
from .wire.channel import Channel
from .wire.endpoint import Endpoint
from .wire.handshake import Grant, Keyring
from .wire.link import Link
from .wire.trust import Guard, new_secret

MAX_CLIENT_BLOBS = 1 << 14  # each holds two descriptors

_admitting = threading.Lock()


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


def _refusal(pool: Pool, memory: int, channel: Channel, request: m.Allocate) -> str | None:
    subject = f"A value of {request.size} bytes does not fit node {pool.node}"
    if not 0 < request.size <= memory or channel.unread not in (0, request.size):
        return f"{subject}, which has {memory}."
    if channel.sock.family == socket.AF_UNIX:  # one of this node's own runners
        return None
    if not (channel.unread and re.fullmatch("client [0-9]{1,20}", request.owner)):
        return "Only a node's own runners may reserve its memory."
    held = pool.sizes("client ")
    if sum(held) + request.size > memory // 2 or len(held) >= MAX_CLIENT_BLOBS:
        return (
            f"{subject}: clients may hold {memory // 2} bytes in {MAX_CLIENT_BLOBS} values there, "
            f"and hold {sum(held)} in {len(held)}. Keep fewer large calls in flight."
        )
    return None


def _allocate(pool: Pool, memory: int, channel: Channel, request: m.Allocate) -> None:
    with _admitting:
        refusal = _refusal(pool, memory, channel, request)
        if refusal is None:
            ref, view = pool.allocate(request.size, request.owner)
    if refusal is not None:
        for _ in body_pieces(channel):  # the sender reads our reply only after its body
            pass
        return channel.send(m.Failure(Error.__name__, refusal))
    try:
        if channel.unread:
            channel.read_into(view)
        channel.send(m.Allocated(ref))
    except OSError:
        pool.release(ref.id)
        raise
