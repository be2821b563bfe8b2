"""Asking the head what a job would take."""

from __future__ import annotations

from ..definition import Definition
from .frames import message


@message
class Estimate:
    """Answered with a row for each offer and node count."""

    steps: list[Definition]
    items: int
    input: str  # the source's fingerprint
