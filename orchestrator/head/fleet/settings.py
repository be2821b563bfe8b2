"""What a head takes from cluster.toml."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from orchestrator.providers.config import ClusterConfig, read_config
from orchestrator.scheduler.fleet.specs import Rules
from orchestrator.workers import units
from orchestrator.workers.errors import ConfigError, suggestion

SHORTEST_LEASE_S = 4.0


def read_cluster(file: bytes | None) -> ClusterConfig:
    return ClusterConfig() if file is None else read_config(Path(os.fsdecode(file)))


def read_rules(table: dict[str, Any]) -> Rules:
    values = {}
    for key, value in table.items():
        if key not in _KEYS:
            hint = suggestion(key, _KEYS) or f" Its keys are {', '.join(_KEYS)}."
            raise ConfigError(f"[fleet] has no key {key!r}.{hint}")
        field, read = _KEYS[key]
        values[field] = read(value, f"`{key}` of [fleet]")
    return Rules(**values)


def _lease(value: object, what: str) -> float:
    if (seconds := units.seconds(value, what)) < SHORTEST_LEASE_S:
        raise ConfigError(f"{what} must be at least {SHORTEST_LEASE_S:g} s, not {value!r}.")
    return seconds


def _share(value: object, what: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1:
        raise ConfigError(f"{what} must be a number from 0 to 1, such as 0.1, not {value!r}.")
    return float(value)


_KEYS: dict[str, tuple[str, Callable[[object, str], Any]]] = {
    "lease": ("lease_s", _lease),
    "boot_timeout": ("boot_timeout_s", _lease),
    "grace": ("grace_s", units.seconds),
    "strikes": ("strikes", units.whole),
    "idle": ("idle_s", units.seconds),
    "trial_share": ("trial_share", _share),
}
