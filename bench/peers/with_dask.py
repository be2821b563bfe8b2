"""Dask: async actors, called directly, under uvloop, without compression or profiles."""

import asyncio
import contextlib
import itertools
from collections.abc import Iterator, Sequence

import dask
import distributed
import numpy as np

from bench.peers import measure
from bench.workloads import Mlp

SETTINGS = {
    "distributed.admin.event-loop": "uvloop",
    "distributed.comm.compression": None,
    "distributed.worker.profile.enabled": False,
    "logging.distributed": "error",
}
BATCH = 32


class Actor:
    """Dask has no batcher, so the model gets one here."""

    def __init__(self, model: str) -> None:
        self._mlp = Mlp() if model == "mlp" else None
        self._waiting: list[tuple[np.ndarray, asyncio.Future]] = []

    async def run(self, item: np.ndarray) -> np.ndarray:
        if self._mlp is None:
            return item
        loop = asyncio.get_running_loop()
        self._waiting.append((item, result := loop.create_future()))
        if len(self._waiting) == BATCH:
            self._flush()
        elif len(self._waiting) == 1:
            self._timer = loop.call_later(0.01, self._flush)
        return await result

    def _flush(self) -> None:
        self._timer.cancel()
        batch, self._waiting = self._waiting, []
        for (_, result), row in zip(batch, self._mlp(np.stack([x for x, _ in batch])), strict=True):
            result.set_result(row)


class Dask:
    def __init__(self, client: distributed.Client, model: str) -> None:
        self._client = client
        futures = [client.submit(Actor, model, actor=True, workers=[w]) for w in client.nthreads()]
        self._actors = [future.result() for future in futures]

    def echo(self, array: np.ndarray) -> np.ndarray:
        return self._actors[0].run(array).result()

    def stream(self, _: str, items: Sequence[np.ndarray], in_flight: int) -> list[np.ndarray]:
        results: list = [None] * len(items)
        asked = iter(enumerate(items))

        async def lane(actor: distributed.Actor) -> None:
            for number, item in asked:
                results[number] = await actor.run(item)

        async def run() -> None:
            actors = itertools.islice(itertools.cycle(self._actors), in_flight)
            await asyncio.gather(*map(lane, actors))

        self._client.sync(run)
        return results


@contextlib.contextmanager
def start(model: str) -> Iterator[measure.Side]:
    options = {"host": "127.0.0.1", "threads_per_worker": 1, "dashboard_address": None}
    with (
        dask.config.set(SETTINGS),
        distributed.LocalCluster(n_workers=measure.WORKERS, **options) as cluster,
        distributed.Client(cluster, direct_to_workers=True) as client,
    ):
        yield Dask(client, model)


if __name__ == "__main__":
    measure.main(start)
