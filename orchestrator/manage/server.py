"""HTTP connections. Each has one task, which reads; whoever has an answer writes it."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Awaitable, Callable
from typing import Any

import attrs
import trio

from orchestrator.head.membership import WrongState
from orchestrator.scheduler.limits import size_text
from orchestrator.workers import errors
from orchestrator.workers.wire.channel import READ_BYTES
from orchestrator.workers.wire.listen import Visitor

from .http import CONTINUE, HttpError, Parser, Request, Response

log = logging.getLogger(__name__)

JOIN_BELOW_BYTES = 64 << 10  # larger pieces of a response are written one by one, uncopied
BODY_READ_BYTES = 1 << 20
LINGER_S = 2.0

_STATUS_OF: dict[type[Exception], int] = {
    errors.ConfigError: 400,
    WrongState: 409,
    errors.Unschedulable: 503,
}

# It returns the response, or None if it will call `Connection.reply` later.
Handler = Callable[["Connection", Request], Response | None]


@attrs.frozen
class Limits:
    connections: int = 4096
    held_bytes: int = 2 << 30  # of all the bodies that are arriving, or not yet answered
    patience_s: float = 30.0  # for a whole head, and for each piece of a body
    idle_s: float = 600.0  # between requests


class Server:
    def __init__(
        self, gate: Callable[[Request], Handler], nursery: trio.Nursery, limits: Limits = Limits()
    ) -> None:
        self.gate = gate
        self.nursery = nursery
        self.limits = limits
        self.held_bytes = 0
        self._connections: set[Connection] = set()
        nursery.start_soon(self._sweep)

    async def converse(self, visitor: Visitor) -> None:
        """Serve a connection until it ends."""
        connection = Connection(self, visitor)
        if len(self._connections) >= self.limits.connections:
            text = f"The head has its limit of {self.limits.connections} HTTP connections."
            return await connection.refuse(HttpError(503, text))
        self._connections.add(connection)
        try:
            await connection.serve()
        finally:
            self._connections.remove(connection)
            connection.close()

    async def _sweep(self) -> None:
        """One timer for all connections costs less than a deadline on every read."""
        while True:
            await trio.sleep(self.limits.patience_s / 4)
            for connection in self._connections:
                if connection.expires_at < trio.current_time():
                    connection.link.close()


class Connection:
    """Requests are answered one at a time, in order. It stays open once it has shown a token."""

    def __init__(self, server: Server, visitor: Visitor) -> None:
        self.link = visitor.link
        self._stranger: Visitor | None = visitor
        self.expires_at = trio.current_time() + server.limits.patience_s
        self.on_closed: list[Callable[[], None]] = []
        self._server = server
        self._parser = Parser(server.gate)
        self._current: Request | None = None
        self._answered = trio.lowlevel.ParkingLot()
        self._held_bytes = 0

    async def serve(self) -> None:
        while True:
            most = BODY_READ_BYTES if self._parser.partial.size else READ_BYTES
            requests = self._parser.feed(await self.link.read_some(most))
            while requests:
                if self._current is not None or self.link.backlog:
                    await self._finish()
                if self._stranger is not None and not self._admit(requests[0]):
                    requests[0].keep_alive = False
                self._begin(requests[0])
                if not requests[0].keep_alive:
                    return await self._hang_up(linger=not requests[0].method)
                del requests[0]
            if self._parser.partial.target:
                await self._expect_more()

    def reply(self, response: Response) -> None:
        request, self._current = self._current, None
        if request is None:
            return
        body = response.body
        length = sum(map(len, body))
        head = response.head(length, request.keep_alive)
        if request.method == b"HEAD":
            self.link.write(head)
        elif length < JOIN_BELOW_BYTES * len(body):
            self.link.write(head + b"".join(body))
        else:
            for piece in (head, *body):
                self.link.write(piece)
        self._hold(0)
        self.expires_at = trio.current_time() + self._server.limits.idle_s
        if self._answered:
            self._answered.unpark()

    def fail(self, error: Exception) -> None:
        if not isinstance(error, HttpError | errors.Error):
            log.error("An HTTP request failed.", exc_info=error)
        if not isinstance(error, HttpError):
            error = HttpError(_STATUS_OF.get(type(error), 500), str(error) or repr(error))
        self.reply(error.response)

    def reply_later(self, work: Callable[..., Awaitable[Response | None]], *args: Any) -> None:
        """Run `work` as a task, to its end even if the client leaves."""

        async def run() -> None:
            try:
                if (response := await work(*args)) is not None:
                    self.reply(response)
            except Exception as error:
                self.fail(error)

        self._server.nursery.start_soon(run)

    async def refuse(self, error: HttpError) -> None:
        self._begin(Request(refusal=error))
        await self._hang_up(linger=True)

    def close(self) -> None:
        self._current = None
        self._hold(0)
        self.link.close()
        for observer in self.on_closed:
            observer()

    def _admit(self, request: Request) -> bool:
        if request.trusted and self._stranger is not None:
            self._stranger.admit()
            self._stranger = None
        return self._stranger is None

    def _begin(self, request: Request) -> None:
        self._current, self.expires_at = request, math.inf
        self._hold(request.size)
        if request.refusal is not None:
            return self.reply(request.refusal.response)
        try:
            if (response := request.route(self, request)) is not None:
                self.reply(response)
        except Exception as error:
            self.fail(error)

    async def _finish(self) -> None:
        while self._current is not None:
            await self._answered.park()
        await self.link.drain()

    async def _expect_more(self) -> None:
        """A request has begun to arrive."""
        parser, limits = self._parser, self._server.limits
        self._admit(parser.partial)
        await self._finish()
        deadline = trio.current_time() + limits.patience_s
        self.expires_at = deadline if parser.in_body else min(deadline, self.expires_at)
        if parser.owes_continue:
            parser.owes_continue = False
            self.link.write(CONTINUE)
        if parser.partial.pieces:
            self._hold(parser.partial.size)
            if self._server.held_bytes > limits.held_bytes:
                limit = size_text(limits.held_bytes)
                text = f"The head holds its limit of {limit} of unanswered requests. Try again."
                parser.partial.refusal, parser.partial.pieces = HttpError(503, text), []
                self._hold(0)

    async def _hang_up(self, linger: bool) -> None:
        """Closing on a request that is still arriving would reset it, and lose the response."""
        await self._finish()
        with trio.move_on_after(LINGER_S), contextlib.suppress(OSError):
            while linger:
                await self.link.read_some(READ_BYTES)

    def _hold(self, size: int) -> None:
        self._server.held_bytes += size - self._held_bytes
        self._held_bytes = size
