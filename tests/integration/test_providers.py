"""What every provider promises, against the real thing."""

import contextlib

import psutil

import orchestrator as orc
from tests.support import alive, until

from .lab import PROVIDERS, on

pytestmark = on(*PROVIDERS)


def gone(nodes, name):
    until(lambda: nodes.states().get(name) not in ("pending", "running"), f"{name} to end")


def command_lines():
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            yield " ".join(process.cmdline())


def test_a_node_joins_is_found_by_tag_and_is_ended(pool, head, name, monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", f"secret of {name}")
    nodes = pool(cpus=1, pass_env="HUB_TOKEN", setup='export DERIVED="$HUB_TOKEN!"')
    order = nodes.order(name, head)
    nodes.launch(name, head, order.offer)
    again, strangers = nodes.restarted(), pool(cpus=1)
    again.launch(name, head, order.offer)
    client = head.connect()
    until(lambda: name in alive(client), "the node to join")

    @orc.stage
    def variable(key):
        import os

        return os.environ[key]

    assert client.call(variable, "DERIVED") == f"secret of {name}!"
    assert not any(order.token in line or f"secret of {name}" in line for line in command_lines())
    assert strangers.states() == {}
    strangers.terminate(name)
    again.wait_for(name, "running")
    assert len(again.machines()) == 1
    assert name in alive(client)

    again.terminate(name)
    gone(nodes, name)
    again.terminate(name)
    until(lambda: not alive(client), "the node to leave")


def test_a_node_whose_setup_hangs_ends_itself_with_its_lease(pool, bed, name):
    nodes = pool(cpus=1, setup=f"touch {bed.folder}/{name}.began; sleep 600")
    nodes.launch(name, lease_s=6)
    until((bed.folder / f"{name}.began").exists, "the set-up to begin")
    gone(nodes, name)
    until(lambda: not bed.agents(), "its processes to end")


def test_a_failed_setup_ends_the_node_and_is_explained(pool, provider, name):
    nodes = pool(cpus=1, setup="echo no such module >&2; exit 7")
    nodes.launch(name)
    nodes.wait_for(name, "ended")
    # moto has no console, but gives the reason for the end.
    expected = "shutdown" if provider == "ec2" else "no such module"
    assert expected in nodes.output(name)
