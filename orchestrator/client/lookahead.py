"""How far `map` may run ahead of whoever reads its results."""

from __future__ import annotations

from orchestrator.workers.errors import ConfigError
from orchestrator.workers.wire.messages import BlobRef

from .core import Call, Route

FIRST = 16
MAX_BYTES = 256 << 20


class Lookahead:
    """It starts small and grows with each result, as long as the results are small."""

    def __init__(self, route: Route, errors: str) -> None:
        if errors not in ("raise", "return"):
            raise ConfigError(f"errors must be 'raise' or 'return', not {errors!r}.")
        self._route = route
        self._ramp = FIRST
        self._item_bytes = 1.0

    @property
    def limit(self) -> int:
        window = self._route.window
        by_size = max(4, int(MAX_BYTES / self._item_bytes))
        # Until the head has given a window, a second call waits for it. Waiting for the first
        # result instead would leave that call alone in its batch for all of the batch's `wait`.
        return max(2, window.running + min(self._ramp, window.queued, by_size))

    def learn(self, call: Call) -> None:
        self._ramp += 1
        if isinstance(call.outcome, BlobRef) or self._item_bytes > 1:
            size = call.outcome.size if isinstance(call.outcome, BlobRef) else 0
            self._item_bytes = max(1, size, 0.9 * self._item_bytes)
