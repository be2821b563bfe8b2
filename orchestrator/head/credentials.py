"""The cluster's tokens, and the file that hands them to its users."""

from __future__ import annotations

import json
from pathlib import Path

from orchestrator.store import Store
from orchestrator.workers.files import replacing
from orchestrator.workers.wire.handshake import Grant, Keyring, new_token

CLUSTER_FILE = "cluster.json"
CLUSTER_FILE_FORMAT = 1


class Credentials:
    def __init__(self, store: Store) -> None:
        stored = store.load("token", str)
        self.tokens = {grant: stored.get(grant.value) or new_token() for grant in Grant}
        self.keyring = Keyring()
        for grant, token in self.tokens.items():
            self.keyring.add(token, grant)
            if grant.value not in stored:
                store.put_soon("token", grant.value, token)

    def cluster_file(self, address: str, manage_url: str | None) -> dict[str, object]:
        tokens = {grant.value: token for grant, token in self.tokens.items()}
        return {
            "format": CLUSTER_FILE_FORMAT,
            "address": address,
            "manage_url": manage_url,
        } | tokens


def publish(folder: Path, contents: dict[str, object]) -> Path:
    with replacing(folder / CLUSTER_FILE, 0o600) as file:
        file.write(json.dumps(contents, indent=2).encode() + b"\n")
    return folder / CLUSTER_FILE
