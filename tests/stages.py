"""Stages for tests. This module imports little, so that runners start quickly."""

import ctypes
import os
import signal
import time
from pathlib import Path

import numpy as np

import orchestrator as orc


@orc.stage
def echo(item):
    return item


@orc.stage(batch=16)
def double(items):
    return items * 2 if isinstance(items, np.ndarray) else [item * 2 for item in items]


@orc.stage
def do(order):
    """Does what its item says, so that many tests can share one warm instance."""
    verb, *arguments = order
    return globals()[f"_{verb}"](*arguments)


def _pid():
    return os.getpid()


def _raise(text):
    raise ValueError(text)


def _print(text):
    print(text)


def _environment(name):
    return os.environ.get(name)


def _node():
    return orc.node().name, orc.node().role, orc.node().rank


def _object():
    return {"fine": 1, "odd": [object()]}


def _gate(folder, result=None):
    """Say that we are here, and wait for the gate to open."""
    Path(folder, f"at-{orc.node().name}-{os.getpid()}").touch()
    while not Path(folder, "open").exists():
        time.sleep(0.005)
    return orc.node().name if result is None else result


def _hold_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)
    return os.getpid()


def _deaf(seconds):
    """Sleeps where no signal but SIGKILL reaches it."""
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    time.sleep(seconds)


def _segfault():
    ctypes.string_at(0)


def _orphan():
    """Leaves a descendant that has its own session and has lost its parent."""
    import subprocess

    return int(subprocess.check_output("setsid sleep 600 >/dev/null 2>&1 & echo $!", shell=True))


@orc.stage(batch=10)
def square(items, log=None, gate=None, gate_at=None, bad=(), fatal=()):
    """Squares integers. It can log them, wait at one, raise at some and segfault at others."""
    if gate is not None and max(items) >= gate_at:
        _gate(gate)
    if set(items) & set(fatal):
        ctypes.string_at(0)
    if set(items) & set(bad):
        raise ValueError(f"bad item in {list(items)}")
    if log is not None:
        with open(log, "a") as file:
            file.write("".join(f"{item}\n" for item in items))
    return np.asarray(items, np.int64) ** 2


def arrivals(folder):
    """The (node, process) of each runner that has reached a gate."""
    names = (path.name.removeprefix("at-").rpartition("-") for path in Path(folder).glob("at-*"))
    return [(node, int(pid)) for node, _, pid in names]


@orc.stage
class Tally:
    def __init__(self, start=0):
        self.total = start

    def __call__(self, amount):
        self.total += amount
        return self.total
