"""Whole jobs, on nodes that the head rents and that join it from another host."""

import json
import socket
import ssl
import subprocess
from pathlib import Path

import pytest

from tests.orchestrator.providers.support import pool_text
from tests.support import alive, until

from .lab import PROVIDERS, on

ITEMS = 60
APP = """
import os, pathlib, time
import orchestrator as orc

@orc.stage
def square(n, folder):
    if n == 30:  # the test decides when the job may go on
        pathlib.Path(folder, "reached").touch()
        while not pathlib.Path(folder, "go").exists():
            time.sleep(0.05)
    return {"square": n * n, "network": os.stat("/proc/self/ns/net").st_ino}
"""


@pytest.fixture
def cluster(bed, launch, tmp_path):
    def start(fleet="", **keys):
        price = {} if bed.keys["provider"] == "ec2" else {"price": 0.36}
        pool = pool_text(**bed.keys | price | {"cpus": 1, "max_nodes": 1} | keys)
        config = tmp_path / "cluster.toml"
        config.write_text(f'[head]\nhost = "{bed.head.address}"\n[fleet]\n{fleet}\n{pool}')
        return launch("--config", config)

    return start


def start_job(cluster, folder):
    (folder / "app.py").write_text(APP)
    return cluster.spawn(
        *("run", f"{folder}/app.py:square", f"range:{ITEMS}", folder / "out.jsonl"),
        *("--cluster", cluster.file, "--bind", f"folder={folder}", "--budget", 5, "--json"),
        stdout=subprocess.PIPE,
    )


def reach_the_middle(cluster, job, folder):
    until(lambda: (folder / "reached").exists() or job.poll() is not None, "the job's middle")
    assert job.poll() is None, cluster.log.read_text()


def finish(cluster, job, bed, folder):
    (folder / "go").touch()
    output, _ = job.communicate(timeout=90)
    assert job.returncode == 0, cluster.log.read_text()
    assert json.loads(output).items() >= {"state": "done", "items": ITEMS, "failed": 0}.items()
    network = subprocess.check_output(["stat", "-Lc%i", f"/run/netns/{bed.nodes.namespace}"])
    rows = list(map(json.loads, (folder / "out.jsonl").read_text().splitlines()))
    assert rows == [{"square": n * n, "network": int(network)} for n in range(ITEMS)]


def speaks_tls(address):
    host, port = address.rsplit(":", 1)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with socket.create_connection((host, int(port))) as raw, context.wrap_socket(raw) as secure:
        return secure.version() == "TLSv1.3"


@on(*PROVIDERS)
def test_a_job_survives_losing_its_node_and_leaves_none(cluster, bed, provider, tmp_path):
    head = cluster()
    assert speaks_tls(head.info["address"])
    job, client = start_job(head, tmp_path), head.connect()
    reach_the_middle(head, job, tmp_path)
    (first,) = alive(client)
    bed.preempt(first)
    until(lambda: first not in alive(client), "the node to go")
    finish(head, job, bed, tmp_path)
    if provider == "slurm":
        assert bed.field(first, "%T") == "PREEMPTED"
    until(lambda: not bed.rented(), "the provider to hold no node")


@on(*PROVIDERS)
def test_down_in_the_middle_of_a_job_leaves_nothing(cluster, bed, tmp_path):
    head = cluster()
    reach_the_middle(head, start_job(head, tmp_path), tmp_path)
    assert bed.rented()
    head.cli("down")
    head.head.wait(90)
    assert not bed.rented()


@on("kubernetes")
def test_a_restarted_head_finishes_the_job_and_ends_the_nodes_of_the_last(cluster, bed, tmp_path):
    head = cluster()
    job = start_job(head, tmp_path)
    reach_the_middle(head, job, tmp_path)
    head.head.kill()
    head.head.wait()
    head.start()
    finish(head, job, bed, tmp_path)
    until(lambda: not bed.rented(), "the provider to hold no node")


@on("ec2")
def test_a_renewed_node_ends_itself_once_the_head_is_gone(cluster, bed, tmp_path):
    head = cluster(fleet='lease = "20s"\nboot_timeout = "20s"')
    reach_the_middle(head, start_job(head, tmp_path), tmp_path)
    agent = next(each for each in bed.agents() if "join" in each.cmdline())
    lease = Path(f"/proc/{agent.pid}/root{agent.environ()['ORCHESTRATOR_LEASE_FILE']}")
    until(lambda: int(lease.read_text()) > 25, "a renewal")  # in seconds since power-on
    head.head.kill()
    until(lambda: not bed.rented(), "the instance to end itself")
