"""The scheduler has no clock, I/O or randomness of its own, so a run can be replayed."""

import ast
from pathlib import Path

import pytest

from orchestrator import scheduler

MODULES = {
    *("__future__", "attrs", "enum", "typing"),
    *("bisect", "collections", "collections.abc", "functools", "heapq", "itertools", "operator"),
    *("decimal", "fractions", "math"),
}
BUILTINS = {"__import__", "eval", "exec", "hash", "id", "input", "open", "print"}


def impurities(source, depth=1):
    """What a module that lies `depth` packages down reaches for, and should not."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import():
                yield from (alias.name for alias in node.names if alias.name not in MODULES)
            case ast.ImportFrom() if node.level > depth or not (
                node.level or node.module in MODULES
            ):
                yield "." * node.level + (node.module or "")
            case ast.Call(func=ast.Name(id=name)) if name in BUILTINS:
                yield name
            case ast.AsyncFunctionDef() | ast.Global():
                yield type(node).__name__


def test_the_scheduler_is_pure():
    root = Path(scheduler.__file__).parent
    paths = [path.relative_to(root) for path in root.rglob("*.py")]
    found = [(p, what) for p in paths for what in impurities((root / p).read_text(), len(p.parts))]
    assert Path("core.py") in paths and not found


@pytest.mark.parametrize(
    "source",
    ["import time", "from random import choice", "from ..workers import units", "open('f')"],
)
def test_an_impurity_would_be_found(source):
    assert list(impurities(source))
