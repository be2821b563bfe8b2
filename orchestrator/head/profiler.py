"""Tracing a live cluster: what each batch waited for, moved and computed, on the head's clock."""

from __future__ import annotations

import heapq
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import attrs
import trio

from orchestrator.scheduler.state import Execution
from orchestrator.workers.errors import ConfigError
from orchestrator.workers.wire import commands
from orchestrator.workers.wire import messages as m

from .hub import Hub
from .nodes import Nodes
from .runners import Made, Runners

MAX_BATCHES = 100_000


@attrs.frozen
class Batch:
    """The moments of one batch, in order. Transfer is from `began` and up to `stored`."""

    stage: str
    node: str
    instance: int
    device: str
    rows: int
    queued: float
    began: float
    ready: float
    computed: float
    stored: float


class Profiler:
    def __init__(self, hub: Hub, nodes: Nodes, runners: Runners) -> None:
        self._nodes = nodes
        self._runners = runners
        self._batches: list[Batch] = []
        self._missed = 0
        self._began = 0.0
        hub.commands[commands.StartProfile] = self._start
        hub.commands[commands.StopProfile] = self._stop

    async def _start(self, _: commands.StartProfile) -> None:
        """Starting again discards the trace so far: whoever began it may be gone."""
        self._batches, self._missed, self._began = [], 0, time.monotonic()
        if not self._runners.tracing:
            self._runners.tracing = True
            self._runners.on_report.append(self._record)

    async def _stop(self, _: commands.StopProfile) -> dict[str, Any]:
        if not self._runners.tracing:
            raise ConfigError("The profiler is not running.")
        self._runners.tracing = False
        self._runners.on_report.remove(self._record)
        batches, self._batches = self._batches, []
        lines = summary(batches)
        if self._missed:
            lines.append(f"The trace is full: it leaves out the last {self._missed:,} batches.")
        trace = await trio.to_thread.run_sync(chrome_trace, batches, self._began)
        return {"trace": trace, "summary": lines}

    def _record(self, execution: Execution, report: m.Report) -> None:
        seat = execution.instance.seat
        agent = self._nodes.agents.get(seat.node.spec.name)
        if agent is None or len(self._batches) >= MAX_BATCHES:
            self._missed += len(report.timings)
            return
        queued = _queued_at(execution) + time.monotonic() - trio.current_time()
        device = "cpu" if seat.gpu is None else f"gpu:{seat.gpu.index}"
        where = (seat.lane.stage.spec.name, agent.spec.name, execution.instance.id, device)
        for rows, *moments in report.timings:
            began, *rest = (moment + agent.clock_offset_s for moment in moments)
            if began >= self._began:
                since = min(max(queued, self._began), began)
                self._batches.append(Batch(*where, rows, since, began, *rest))


def _queued_at(execution: Execution) -> float:
    """Since when the oldest item has waited for this step. A job's input waits once it is cut."""
    made = (span.cargo.at for span in execution.spans if isinstance(span.cargo, Made))
    called = (call.queued_at for call in execution.calls)
    return min((*made, *called), default=execution.started_at or trio.current_time())


def chrome_trace(batches: list[Batch], origin: float) -> dict[str, Any]:
    """A process for each node and a thread for each runner; and a process for each queue."""
    processes: dict[str, int] = {}
    threads: dict[tuple[int, int], str] = {}
    events: list[dict[str, Any]] = []

    def add(batch: Batch, name: str, pid: int, tid: int, start: float, stop: float) -> None:
        events.append(
            {
                "name": f"{batch.stage}: {name}",
                "cat": name.partition(" ")[0],
                "ph": "X",
                "pid": pid,
                "tid": tid,
                "ts": round((start - origin) * 1e6, 1),
                "dur": round(max(0.0, stop - start) * 1e6, 1),
                "args": {"stage": batch.stage, "rows": batch.rows, "node": batch.node},
            }
        )

    for batch, track in _queue_tracks(batches):
        queue = processes.setdefault(f"queue of {batch.stage}", len(processes) + 1)
        node = processes.setdefault(f"node {batch.node}", len(processes) + 1)
        threads[node, batch.instance] = f"{batch.stage} on {batch.device}"
        add(batch, "queue", queue, track, batch.queued, batch.began)
        add(batch, "transfer in", node, batch.instance, batch.began, batch.ready)
        add(batch, "compute", node, batch.instance, batch.ready, batch.computed)
        add(batch, "transfer out", node, batch.instance, batch.computed, batch.stored)
    labels = [("process_name", pid, 0, name) for name, pid in processes.items()]
    labels += [("thread_name", pid, tid, name) for (pid, tid), name in threads.items()]
    events += (
        {"name": kind, "ph": "M", "pid": pid, "tid": tid, "ts": 0, "args": {"name": name}}
        for kind, pid, tid, name in labels
    )
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _queue_tracks(batches: list[Batch]) -> Iterator[tuple[Batch, int]]:
    """Waits overlap, and a viewer needs the events of one track not to."""
    tracks: defaultdict[str, list[tuple[float, int]]] = defaultdict(list)
    for batch in sorted(batches, key=lambda batch: batch.queued):
        free_at = tracks[batch.stage]
        is_free = free_at and free_at[0][0] <= batch.queued
        track = heapq.heappop(free_at)[1] if is_free else len(free_at)
        heapq.heappush(free_at, (batch.began, track))
        yield batch, track


def summary(batches: list[Batch]) -> list[str]:
    """Where the time went. The bottleneck is the step whose instances could do the least."""
    if not batches:
        return ["No batch ran while the profiler was on."]
    by_stage: defaultdict[str, list[Batch]] = defaultdict(list)
    for batch in sorted(batches, key=lambda batch: batch.began):
        by_stage[batch.stage].append(batch)
    span_s = max(b.stored for b in batches) - min(b.began for b in batches)
    width = max(len("stage"), *map(len, by_stage))
    lines = [
        f"{'stage':{width}}    items  batches  mean wait   transfer    compute  instances  busy"
    ]
    busy = {}
    for stage, own in by_stage.items():
        instances = len({batch.instance for batch in own})
        compute_s = sum(b.computed - b.ready for b in own)
        transfer_s = sum(b.ready - b.began + b.stored - b.computed for b in own)
        wait_s = sum(b.began - b.queued for b in own) / len(own)
        busy[stage] = (compute_s + transfer_s) / instances / max(span_s, 1e-9)
        lines.append(
            f"{stage:{width}} {sum(b.rows for b in own):8,} {len(own):8,} {wait_s:8.3f} s "
            f"{transfer_s:8.3f} s {compute_s:8.3f} s {instances:10} {busy[stage]:5.0%}"
        )
    slowest = max(busy, key=busy.__getitem__)
    verdict = (
        f"The bottleneck is {slowest}: its instances were busy {busy[slowest]:.0%} of the time."
    )
    return [*lines, verdict]
