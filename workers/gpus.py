"""Finding this node's GPUs without starting CUDA."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from orchestrator.scheduler.specs import Gpu


@attrs.frozen
class FoundGpu:
    gpu: Gpu
    visible_as: str  # the value of CUDA_VISIBLE_DEVICES that gives a process this one alone


def find_gpus(chosen: Sequence[int] | None = None) -> list[FoundGpu]:
    """The GPUs that this process may use; or of those, the `chosen` indexes."""
    return []
