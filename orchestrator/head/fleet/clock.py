"""Time as a bill counts it."""

from __future__ import annotations

import time


class Clock:
    """The wall clock, which runs on through a restart or a suspend, but never stepping back."""

    def __init__(self, not_before: float = 0.0) -> None:
        self._lead_s = not_before - time.monotonic()

    def __call__(self) -> float:
        steady = time.monotonic()
        self._lead_s = max(self._lead_s, time.time() - steady)
        return steady + self._lead_s
