"""Whole clusters under TLS."""

import subprocess
import sys

import pytest

from tests import hosts
from tests.support import until

CLIENT = """
import sys, numpy as np, orchestrator as orc

@orc.stage
def echo(x):
    return x

with orc.connect(sys.argv[1]) as cluster:
    small, large = b"in the clear" * 10, np.frombuffer(b"in the clear" * 100_000, np.uint8)
    assert cluster.call(echo, small) == small
    assert (cluster.call(echo, large) == large).all()
    print(cluster.status()["relayed_bytes"])
"""

# Reports whether the marker crossed this namespace's interface, once its input closes.
TAP = """
import select, socket, sys
tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
tap.bind(("eth0", 0))
print("ready", flush=True)
packets = seen = 0
while tap in select.select([tap, sys.stdin], [], [])[0]:
    packets, seen = packets + 1, seen + (b"in the clear" in tap.recv(1 << 17))
print(packets, seen)
"""


def call_from(host, named):
    command = [*host.prefix(), sys.executable, "-c", CLIENT, named.file]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr + named.log.read_text()
    return int(done.stdout)


@pytest.mark.skipif(not hosts.available(), reason="needs network namespaces")
@pytest.mark.parametrize("flags", [(), ("--no-tls",)])
def test_values_cross_the_network_in_the_clear_only_when_asked(launch, flags):
    with hosts.network(3) as (head, worker, client):
        named = launch("--host", head.address, *flags, prefix=head.prefix())
        named.join("far", "--cpus", 1, wait=False, prefix=worker.prefix())
        until(lambda: "Joined" in named.log.read_text(), "the node")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([*worker.prefix(), sys.executable, "-c", TAP], **pipes) as tap:
            assert tap.stdout.readline() == "ready\n"
            assert call_from(client, named) == 0
            if not flags:
                worker.cut(f"ip saddr {client.address} meta l4proto tcp reject with tcp reset")
                assert call_from(client, named) > 2_000_000
            packets, seen = map(int, tap.communicate()[0].split())
        assert packets > 20
        assert bool(seen) == bool(flags)
        for host in (head, worker):
            table = subprocess.check_output([*host.prefix(), "ss", "-Hltn"], text=True)
            assert {row.split()[3].rpartition(":")[0] for row in table.splitlines()} == {
                host.address
            }
