"""Several hosts on one machine: network namespaces on a bridge that reaches nothing else."""

import contextlib
import os
import secrets
import shutil
import subprocess


def available():
    tools = all(map(shutil.which, ("ip", "nft", "unshare")))
    return tools and os.geteuid() == 0 and not subprocess.run(["unshare", "-n", "true"]).returncode


def _run(command, **options):
    subprocess.run(command.split(), check=True, **options)


class Host:
    def __init__(self, namespace, address):
        self.namespace = namespace
        self.address = address

    def prefix(self, hide=()):
        """Put before a command to run it here, with private mounts and shared memory.

        The folders in `hide` look empty to it.
        """
        mounts = "".join(f"mount -t tmpfs none '{folder}' && " for folder in ("/dev/shm", *hide))
        script = f'{mounts}exec "$@"'
        return [
            "ip",
            "netns",
            "exec",
            self.namespace,
            "unshare",
            "-m",
            "-i",
            "sh",
            "-c",
            script,
            "sh",
        ]

    def run(self, *command):
        """What a command prints here."""
        return subprocess.check_output([*self.prefix(), *map(str, command)], text=True, timeout=100)

    def traffic(self):
        """The bytes that have passed its network card, in and out."""
        counters = (f"/sys/class/net/eth0/statistics/{way}_bytes" for way in ("rx", "tx"))
        return sum(map(int, self.run("cat", *counters).split()))

    def cut(self, rule="drop"):
        """Drop what arrives from other hosts, or only what an nftables rule drops."""
        table = (
            "table inet cut { chain in { type filter hook input priority 0; iif lo accept; %s; }; }"
        )
        _run(f"ip netns exec {self.namespace} nft -f -", input=(table % rule + "\n").encode())

    def heal(self):
        _run(f"ip netns exec {self.namespace} nft flush ruleset")


@contextlib.contextmanager
def network(count):
    """Gives `count` hosts. The bridge has a namespace of its own, so the machine's is untouched."""
    stem = f"orc-{secrets.token_hex(3)}"
    with contextlib.ExitStack() as stack:

        def add(name):
            _run(f"ip netns add {name}")
            stack.callback(_run, f"ip netns delete {name}")
            _run(f"ip -n {name} link set lo up")
            return name

        switch = add(f"{stem}-switch")
        _run(f"ip -n {switch} link add name br0 up type bridge")
        hosts = [Host(add(f"{stem}-{n}"), f"10.77.0.{n + 1}") for n in range(count)]
        for n, host in enumerate(hosts):
            _run(f"ip -n {switch} link add port{n} type veth peer name eth0 netns {host.namespace}")
            _run(f"ip -n {switch} link set port{n} master br0 up")
            _run(f"ip -n {host.namespace} addr add {host.address}/24 dev eth0")
            _run(f"ip -n {host.namespace} link set eth0 up")
        yield hosts
