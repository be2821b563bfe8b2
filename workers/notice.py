"""Drains an EC2 Spot node when its interruption is announced. Only such nodes run this.

Its arguments are the base address of the instance's metadata, and the agent's process id.
"""

from __future__ import annotations

import contextlib
import http.client
import os
import signal
import sys
import time
import urllib.request

POLL_S = 5.0
TIMEOUT_S = 2.0


def interruption(base_url: str) -> str | None:
    """The notice, if there is one. Its absence is a 404."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(method: str, path: str, headers: dict[str, str]) -> str:
        url = f"{base_url.rstrip('/')}/latest/{path}"
        request = urllib.request.Request(url, headers=headers, method=method)
        with opener.open(request, timeout=TIMEOUT_S) as reply:
            return str(reply.read(4096).decode(errors="replace"))

    with contextlib.suppress(OSError, http.client.HTTPException):
        token = ask("PUT", "api/token", {"X-aws-ec2-metadata-token-ttl-seconds": "60"})
        return ask("GET", "meta-data/spot/instance-action", {"X-aws-ec2-metadata-token": token})
    return None


def main() -> None:
    base_url, agent = sys.argv[1], int(sys.argv[2])
    while os.path.exists(f"/proc/{agent}"):
        if notice := interruption(base_url):
            print(f"EC2 is taking this instance back: {notice}", file=sys.stderr, flush=True)
            os.kill(agent, signal.SIGTERM)
            return
        time.sleep(POLL_S)


if __name__ == "__main__":
    main()
