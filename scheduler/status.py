"""How work ends. Clients and runners need this, and none of the scheduler's effects."""

import enum


class Status(enum.IntEnum):
    """How a call or a span ended. The numbers are part of the wire protocol."""

    OK = 0
    RAISED = 1
    LOST = 2  # a large input could not be read, so the sender should send it again
    SKIPPED = 3  # taken back before it started
    CRASHED = 4
    TIMEOUT = 5
    FULL = 6
    REFUSED = 7
    INVALID = 8
    CANCELLED = 9
