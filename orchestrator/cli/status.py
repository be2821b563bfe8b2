"""`orchestrator status`."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import click

from .common import cluster_option, json_option

if TYPE_CHECKING:
    from rich.console import RenderableType


@click.command()
@cluster_option
@json_option
def status(cluster: str | None, as_json: bool) -> None:
    """Show the cluster's nodes, stages and jobs."""
    from rich.console import Console

    from orchestrator.client.cluster import connect

    with connect(cluster) as connected:
        snapshot = connected.status()
    if as_json:
        click.echo(json.dumps(snapshot))
    else:
        Console().print(view(snapshot))


def view(snapshot: dict[str, Any]) -> RenderableType:
    from rich.console import Group

    nodes = ("node_id", "role", "rank", "alive", "cpus", "cpus_busy", "gpus")
    stages = ("name", "deployed", "instances", "queued", "running", "succeeded", "failed")
    jobs = ("id", "name", "state", "done", "items", "failed", "spent")
    return Group(
        snapshot["cluster_state"],
        _table("Nodes", nodes, snapshot["nodes"]),
        _table("Stages", stages, snapshot["stages"]),
        _table("Jobs", jobs, snapshot["jobs"]),
    )


def _table(title: str, keys: Iterable[str], rows: list[dict[str, Any]]) -> RenderableType:
    from rich.table import Table
    from rich.text import Text

    table = Table(*keys, title=title, title_justify="left", box=None)
    for row in rows:
        table.add_row(*(Text(str(row[key])) for key in keys))
    return table if rows else f"{title}: none"
