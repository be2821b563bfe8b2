"""Inference requests as calls, in the same queues as those of native clients.

A small request needs no task: the connection's reader submits it, and the scheduler's answer
writes the response. Large ones are converted and moved in threads.
"""

from __future__ import annotations

import contextlib
import math
import random

import attrs
import trio

from orchestrator.head.blobs import Cargo, Held
from orchestrator.head.hub import Hub, until
from orchestrator.head.sessions import Answers, Sessions
from orchestrator.scheduler import events
from orchestrator.scheduler.effects import Status
from orchestrator.workers.blobs import INLINE_BYTES, BlobLost
from orchestrator.workers.courier import Courier
from orchestrator.workers.errors import Error

from .codec import Order, read_request, write_response
from .http import HttpError, Request, Response
from .model import Model
from .server import Connection
from .statistics import Statistics

THREAD_FROM_BYTES = 256 << 10
MAX_INLINE_BATCH_BYTES = 32 << 20  # items that could make a larger batch go to a node's depot
MAX_SENDS = 3
MAX_ROWS_IN_FLIGHT = 1 << 20

_HTTP_STATUS: dict[int, int] = {
    Status.TIMEOUT: 503,
    Status.FULL: 503,
    Status.REFUSED: 503,
    Status.CANCELLED: 503,
    Status.INVALID: 400,
}


@attrs.define(eq=False)
class _Flight:
    """A request between its submission and its response. A call's id is its row."""

    order: Order
    items: list[bytes]
    form: int
    began: float
    results: dict[int, Cargo] = attrs.Factory(dict)
    awaited: int = 0
    sends: int = 0
    failure: HttpError | None = None


class Inference:
    def __init__(
        self, hub: Hub, sessions: Sessions, courier: Courier, statistics: Statistics
    ) -> None:
        self.hub = hub
        self.sessions = sessions
        self.courier = courier
        self.statistics = statistics
        self.rows_in_flight = 0
        self._callers: dict[Connection, _Caller] = {}
        self._unsettled = trio.lowlevel.ParkingLot()
        hub.nursery.start_soon(self._settle_together)

    def infer(self, connection: Connection, request: Request, model: Model) -> None:
        caller = self._callers.get(connection)
        if caller is None:
            caller = self._callers[connection] = _Caller(self, connection)
            connection.on_closed.append(lambda: self._callers.pop(connection).close())
        if request.size < THREAD_FROM_BYTES and b"content-encoding" not in request.headers:
            caller.begin(model, request)
        else:
            connection.reply_later(caller.begin_large, model, request)

    def settle(self, new_rows: int) -> None:
        """A lone request is planned at once. Under load, one pass serves many."""
        if self.rows_in_flight > new_rows:
            self._unsettled.unpark()
        else:
            self.hub.settle()

    async def _settle_together(self) -> None:
        while True:
            self.hub.settle()
            await self._unsettled.park()


class _Caller:
    """One connection as the scheduler sees it: an owner of calls, who takes turns with others."""

    def __init__(self, inference: Inference, connection: Connection) -> None:
        self._inference = inference
        self._hub = inference.hub
        self._connection = connection
        self._owner = inference.sessions.add_owner(self._take)
        self._flight: _Flight | None = None

    def begin(self, model: Model, request: Request) -> None:
        flight = _Flight(*read_request(model, request), trio.current_time())
        self._submit(flight, [(r, c, len(c), flight.form) for r, c in enumerate(flight.items)])

    async def begin_large(self, model: Model, request: Request) -> None:
        began = trio.current_time()
        read = await trio.to_thread.run_sync(read_request, model, request)
        request.pieces.clear()
        await self._send_unanswered(_Flight(*read, began))

    def close(self) -> None:
        if self._flight is not None:
            self._inference.rows_in_flight -= self._flight.awaited
            self._flight = None
        self._inference.sessions.remove_owner(self._owner)

    def _submit(self, flight: _Flight, items: list[events.Item]) -> None:
        if self._inference.rows_in_flight + len(items) > MAX_ROWS_IN_FLIGHT:
            text = f"The head holds its limit of {MAX_ROWS_IN_FLIGHT:,} unanswered rows. Try again."
            raise HttpError(503, text)
        order = flight.order
        flight.awaited = len(items)
        flight.sends += 1
        self._flight = flight
        self._inference.rows_in_flight += len(items)
        self._hub.apply(
            events.Submitted(
                self._owner,
                order.model.name,
                items,
                order.priority,
                order.timeout_s,
                order.affinity,
                order.select,
            )
        )
        self._inference.settle(len(items))

    def _take(self, answers: Answers) -> None:
        """Runs among the scheduler's effects, so it must neither raise nor start an event."""
        flight = self._flight
        if flight is None:
            return
        for row, status, cargo in answers:
            if not status:
                flight.results[row] = cargo  # type: ignore[assignment]
            elif status != Status.LOST and flight.failure is None:
                where = f"Row {row}: " if len(flight.items) > 1 else ""
                flight.failure = HttpError(_HTTP_STATUS.get(status, 500), f"{where}{cargo}")
        flight.awaited -= len(answers)
        self._inference.rows_in_flight -= len(answers)
        if not flight.awaited:
            self._flight = None
            try:
                self._conclude(flight)
            except Exception as error:
                self._count(flight, succeeded=False)
                self._connection.fail(error)

    def _conclude(self, flight: _Flight) -> None:
        if flight.failure is not None:
            raise flight.failure
        results = [flight.results.get(row) for row in range(len(flight.items))]
        size = sum([len(each) if type(each) is bytes else math.inf for each in results])
        if size < THREAD_FROM_BYTES:
            self._connection.reply(write_response(flight.order, results))
            self._count(flight, succeeded=True)
        else:
            self._connection.reply_later(self._conclude_large, flight)

    async def _conclude_large(self, flight: _Flight) -> Response | None:
        try:
            response = await trio.to_thread.run_sync(self._collect, flight)
            if response is None:
                await self._send_unanswered(flight)
                return None
        except HttpError:
            self._count(flight, succeeded=False)
            raise
        self._count(flight, succeeded=True)
        return response

    def _collect(self, flight: _Flight) -> Response | None:
        """The response; or None, with only those results left that were not lost on the way."""
        fetch, fetched = self._inference.courier.fetch, {}
        for row, cargo in list(flight.results.items()):
            try:
                fetched[row] = fetch(cargo.ref) if isinstance(cargo, Held) else cargo
            except BlobLost:
                del flight.results[row]
        if len(fetched) < len(flight.items):
            return None
        return write_response(flight.order, [fetched[row] for row in range(len(fetched))])

    async def _send_unanswered(self, flight: _Flight) -> None:
        if flight.sends >= (MAX_SENDS if flight.order.affinity is None else 1):
            raise HttpError(503, "A large value was lost between nodes. Send the request again.")
        items: list[events.Item] = [
            (row, await self._place(flight.order, item), len(item), flight.form)
            for row, item in enumerate(flight.items)
            if row not in flight.results
        ]
        if not self._connection.link.closed:
            self._submit(flight, items)

    async def _place(self, order: Order, item: bytes) -> Cargo:
        size, world, link = len(item), self._hub.world, self._connection.link
        if (
            size < INLINE_BYTES
            or size * (order.model.max_batch_size or 1) <= MAX_INLINE_BATCH_BYTES
        ):
            return item
        for _ in range(MAX_SENDS):
            await until(lambda: self._depots(order) or link.closed, order.timeout_s or math.inf)
            if link.closed or not world.nodes:
                break
            with contextlib.suppress(OSError, Error):
                put = self._inference.courier.put
                node = random.choice(self._depots(order) or list(world.nodes))
                ref = await trio.to_thread.run_sync(put, node, f"client {self._owner}", item)
                return self._hub.blobs.hold(ref)
        raise HttpError(503, "No node could take this request's large values.")

    def _depots(self, order: Order) -> list[str]:
        """The nodes where the first step runs; failing those, any."""
        world = self._hub.world
        stage = world.stages.get(order.model.steps[0].spec.key)
        nodes = [instance.seat.node for instance in stage.instances] if stage else []
        return [node.spec.name for node in nodes or world.nodes.values() if not node.draining]

    def _count(self, flight: _Flight, succeeded: bool) -> None:
        seconds = trio.current_time() - flight.began
        self._inference.statistics.count_request(flight.order.model.name, succeeded, seconds)
