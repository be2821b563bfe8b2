"""One heap for every deadline."""

from __future__ import annotations

import heapq
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

Timer = list[Any]  # [when, serial, action, argument]; a list, so that the heap compares in C


def rings_by(timer: Timer | None, when: float) -> bool:
    """Whether the timer has yet to fire, and will have by `when`."""
    return timer is not None and timer[2] is not None and timer[0] <= when


class Timers:
    def __init__(self) -> None:
        self._heap: list[Timer] = []
        self._serial = 0
        self._dead = 0

    def __len__(self) -> int:
        return len(self._heap) - self._dead

    def add(self, when: float, action: Callable[[T], object], argument: T) -> Timer:
        self._serial += 1
        timer = [when, self._serial, action, argument]
        heapq.heappush(self._heap, timer)
        return timer

    def cancel(self, timer: Timer | None) -> None:
        if timer is None or timer[2] is None:
            return
        timer[2] = timer[3] = None
        self._dead += 1
        # Most timeouts never fire, and long ones would otherwise pile up.
        if self._dead > 1024 and 2 * self._dead > len(self._heap):
            self._heap[:] = [entry for entry in self._heap if entry[2] is not None]
            heapq.heapify(self._heap)
            self._dead = 0

    def next_deadline(self) -> float | None:
        heap = self._heap
        while heap and heap[0][2] is None:
            heapq.heappop(heap)
            self._dead -= 1
        return heap[0][0] if heap else None

    def fire(self, now: float) -> None:
        heap = self._heap
        while heap and heap[0][0] <= now:
            timer = heapq.heappop(heap)
            _, _, action, argument = timer
            if action is None:
                self._dead -= 1
            else:
                timer[2] = timer[3] = None
                action(argument)
