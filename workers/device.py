"""What a stage can learn about where it runs."""

from __future__ import annotations

import socket
from types import ModuleType
from typing import Any, Literal

import attrs
import numpy as np

from .wire.messages import Identity


@attrs.frozen
class Device:
    """`xp` is `cupy` on a GPU and `numpy` otherwise. `index` counts within this process."""

    kind: Literal["cpu", "gpu"]
    index: int
    xp: ModuleType | Any


_device = Device("cpu", 0, np)
_node: Identity | None = None


def device() -> Device:
    """The device of this instance. Outside a cluster, the CPU."""
    return _device


def node() -> Identity:
    """The `name`, `role` and `rank` of this instance's node. Outside a cluster, this machine."""
    return _node or Identity(socket.gethostname(), "worker", 0)


def settle(on: Device, at: Identity | None) -> None:
    """Called once by a runner, before it loads the user's code."""
    global _device, _node
    _device, _node = on, at
