"""Who belongs to the cluster: names, roles and ranks."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping

import attrs

from .specs import Conflict, NodeSpec


@attrs.define
class Member:
    name: str
    role: str
    rank: int
    alive: bool = False
    spec: NodeSpec | None = None  # None until it has joined this head


class Members:
    def __init__(self, expect: Mapping[str, int]) -> None:
        self.by_name: dict[str, Member] = {}
        self._expect = dict(expect)

    def restore(self, name: str, role: str, rank: int) -> None:
        self.by_name[name] = Member(name, role, rank)

    def join(self, spec: NodeSpec) -> Member:
        """Admit a node. A name that returns in the same role keeps its rank."""
        member = self.by_name.get(spec.name)
        if member is not None and member.alive:
            raise Conflict(f"A live node is already named {spec.name!r}. Join with another --name.")
        if member is None or member.role != spec.role:
            taken = {other.rank for other in self.by_name.values() if other.role == spec.role}
            rank = next(rank for rank in itertools.count() if rank not in taken)
            member = self.by_name[spec.name] = Member(spec.name, spec.role, rank)
        member.alive, member.spec = True, spec
        return member

    def leave(self, name: str, drained: bool) -> None:
        self.by_name[name].alive = False

    def missing(self) -> dict[str, int]:
        """How many expected nodes of each role are not here."""
        alive = Counter(member.role for member in self.by_name.values() if member.alive)
        return {role: n - alive[role] for role, n in self._expect.items() if n > alive[role]}

    @property
    def state(self) -> str:
        return "CLUSTER_STARTING" if self.missing() else "CLUSTER_READY"
