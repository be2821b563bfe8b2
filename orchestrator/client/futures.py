"""Calls that nobody blocks on."""

from __future__ import annotations

import concurrent.futures
import contextlib
from collections.abc import Callable
from typing import Any

from .core import Call
from .session import AGAIN, Session

Settle = Callable[[Any, BaseException | None], object]


def when_answered(
    session: Session, settle: Settle, observe: Callable[[Call], None] | None = None
) -> Callable[[Call], None]:
    """An `on_done` that passes on the call's result or error, once."""

    def collect(call: Call) -> None:
        result, failure = None, None
        try:
            result = session.collect(call)
        except Exception as error:
            failure = error
        if result is not AGAIN:
            call.on_done = None
            session.attended()
            settle(result, failure)

    def on_done(call: Call) -> None:
        if observe is not None:
            observe(call)
        if type(call.outcome) is not bytes and session.is_remote(call):
            with contextlib.suppress(RuntimeError):  # the session has been closed
                session.threads.submit(collect, call)  # a transfer must not hold up the reader
                return
        collect(call)

    return on_done


class CallFuture(concurrent.futures.Future[Any]):
    """It stays pending while the call runs, so that it can be cancelled to the last."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self.call: Call | None = None

    def cancel(self) -> bool:
        cancelled = super().cancel()
        call, self.call = self.call, None
        if cancelled and call is not None:
            self._session.abandon(call)
        return cancelled

    def settle(self, result: Any, failure: BaseException | None) -> None:
        self.call = None
        if not self.set_running_or_notify_cancel():
            return
        if failure is None:
            self.set_result(result)
        else:
            self.set_exception(failure)
