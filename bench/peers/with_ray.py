"""Ray: actors, or with `serve` as a second argument, Ray Serve through a handle, with batching."""

import collections
import contextlib
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Sequence

os.environ |= {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_free_objects_period_milliseconds": "0",
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "1",  # which a handle needs outside an event loop
    # Large arrays go faster through the object store.
    "RAY_SERVE_USE_GRPC_BY_DEFAULT": "0" if sys.argv[1].endswith("MiB") else "1",
}

import numpy as np
import ray

from bench.peers import measure
from bench.workloads import Mlp


class Ray:
    def __init__(self, submit: Callable, result: Callable) -> None:
        self._submit = submit
        self._result = result

    def echo(self, array: np.ndarray) -> np.ndarray:
        return self._result(self._submit(array))

    def stream(self, _: str, items: Sequence[np.ndarray], in_flight: int) -> list[np.ndarray]:
        results, pending = [], collections.deque()
        for item in items:
            if len(pending) == in_flight:
                results.append(self._result(pending.popleft()))
            pending.append(self._submit(item))
        return results + [self._result(each) for each in pending]


def with_actors(model: str) -> Ray:
    @ray.remote(num_cpus=1)
    class Actor:
        def __init__(self) -> None:
            self.body = Mlp() if model == "mlp" else lambda item: item

        def run(self, item: np.ndarray) -> np.ndarray:
            return self.body(item)

    actors = [Actor.remote() for _ in range(measure.WORKERS)]
    turns = itertools.cycle(actors[:1] if model == "echo" else actors)
    return Ray(lambda item: next(turns).run.remote(item), ray.get)


def with_serve(model: str) -> Ray:
    from ray import serve

    size, wait_s = (32, 0.01) if model == "mlp" else (64, 0.001)
    quiet = {"enable_access_log": False, "log_level": "ERROR"}

    @serve.deployment(num_replicas=measure.WORKERS, max_ongoing_requests=256, logging_config=quiet)
    class Deployment:
        def __init__(self) -> None:
            self.mlp = Mlp() if model == "mlp" else None

        async def echo(self, item: np.ndarray) -> np.ndarray:
            return item

        @serve.batch(max_batch_size=size, batch_wait_timeout_s=wait_s)
        async def batched(self, items: list[np.ndarray]) -> list[np.ndarray]:
            return items if self.mlp is None else list(self.mlp(np.stack(items)))

    serve.start(proxy_location="Disabled")
    handle = serve.run(Deployment.bind(), route_prefix=None)
    method = handle.echo if model == "echo" else handle.batched
    return Ray(method.remote, lambda response: response.result())


@contextlib.contextmanager
def start(model: str) -> Iterator[measure.Side]:
    with ray.init(num_cpus=measure.WORKERS, include_dashboard=False, _node_ip_address="127.0.0.1"):
        yield (with_serve if sys.argv[2:] == ["serve"] else with_actors)(model)


if __name__ == "__main__":
    measure.main(start)
