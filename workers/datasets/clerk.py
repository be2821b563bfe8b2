"""The process in which the head has an output assembled. It prints notes for the summary."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from ..errors import Error, printable
from ..wire.commands import Assemble
from ..wire.frames import unpack
from .assemble import assemble


def main() -> None:
    order: Assemble = unpack(sys.stdin.buffer.read(), [Assemble])
    folder, output = Path(os.fsdecode(order.folder)), os.fsdecode(order.output)
    try:
        notes = assemble(folder, output, order.count, order.suffix, order.whole)
    except Error as error:
        sys.exit(printable(str(error)))
    print(*map(printable, notes), sep="\n", end="")
