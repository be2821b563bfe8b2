"""Accepting connections. Each is an error boundary: whatever it does costs only itself."""

from __future__ import annotations

import contextlib
import logging
import socket
from collections.abc import Awaitable, Callable

import trio

from ..errors import Error
from . import handshake
from .frames import ProtocolError
from .handshake import Grant, Keyring
from .link import Link

log = logging.getLogger(__name__)

Handler = Callable[[Link, Grant], Awaitable[None]]


def bind(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=4096)
    listener.setblocking(False)
    return listener


async def serve(listener: socket.socket, keyring: Keyring, handler: Handler) -> None:
    """Pass each connection that proves a token to `handler`."""
    async with trio.open_nursery() as nursery:
        while True:
            await trio.lowlevel.wait_readable(listener)
            try:
                sock, peer = listener.accept()
            except BlockingIOError:
                continue
            except OSError as error:  # out of descriptors, most likely
                log.warning("Could not accept a connection: %s", error)
                await trio.sleep(0.1)
                continue
            nursery.start_soon(_converse, Link(sock), peer[0], keyring, handler)


async def _converse(link: Link, peer: str, keyring: Keyring, handler: Handler) -> None:
    with contextlib.closing(link):
        try:
            link.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with trio.fail_after(handshake.TIMEOUT_S):
                grant = await _authenticate(link, keyring)
            await handler(link, grant)
        except (ProtocolError, Error) as error:
            log.warning("Refused %s: %s", peer, error)
            link.refuse(error)
        except (OSError, trio.TooSlowError):
            pass
        except Exception as error:
            log.exception("Dropped the connection of %s", peer)
            link.refuse(error)


async def _authenticate(link: Link, keyring: Keyring) -> Grant:
    listener = handshake.Listener(keyring, await link.read(handshake.HELLO.size))
    link.write(listener.verdict)
    if listener.refusal is not None:
        raise ProtocolError(listener.refusal)
    return listener.check(await link.read(handshake.PROOF_BYTES))
