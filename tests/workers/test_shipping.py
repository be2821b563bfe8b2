import importlib
import os
import py_compile
import textwrap

import numpy as np
import pytest

import orchestrator as orc
from orchestrator.workers.shipping import ship
from tests.manual import run_script
from tests.stages import Tally


def python(code, cwd, **env):
    return run_script(textwrap.dedent(code), cwd, env)


def test_stage_in_a_script_has_the_same_identity_in_every_process(tmp_path):
    code = """
        import dataclasses, enum, orchestrator as orc
        from orchestrator.workers.shipping import ship
        WORDS = {"a", "b", "c", "d"}
        class Side(enum.Enum):
            LEFT = 1
        @dataclasses.dataclass
        class Config:
            scale: int = %d
        @orc.stage
        class Model:
            def __call__(self, x):
                return x in {"p", "q", "r"} or (WORDS, Config().scale, Side.LEFT, Model)
        print(ship(Model).definition.identity)
    """
    first = python(code % 1, tmp_path, PYTHONHASHSEED="1")
    assert python("\n\n" + code % 1, tmp_path, PYTHONHASHSEED="2") == first
    assert python(code % 2, tmp_path) != first


def test_identity_is_code_bound_values_and_options():
    stages = [Tally, Tally.bind(start=1), Tally.bind(start=2), Tally.options(weight=2)]
    assert len({ship(stage).definition.identity for stage in stages}) == 4
    assert ship(Tally.bind(start=1)).definition.identity == ship(stages[1]).definition.identity


def test_bound_array_is_cached_by_content_apart_from_the_code():
    table = np.arange(10_000)
    one = ship(orc.stage(lambda x, table: x).bind(table=table)).definition
    other = ship(Tally.bind(start=table.copy())).definition
    assert one.bound["table"].artifact == other.bound["start"].artifact is not None


def test_notebook_cell_that_rebinds_a_global_takes_effect_on_the_next_call(cluster):
    notebook = {"__name__": "__main__", "orc": orc}
    exec("SCALE = 2\ndef helper(x): return x * SCALE\nf = orc.stage(lambda x: helper(x))", notebook)
    assert cluster.call(notebook["f"], 5) == 10
    exec("SCALE = 3", notebook)
    assert cluster.call(notebook["f"], 5) == 15


def test_closure_whose_variable_is_rebound_takes_effect_on_the_next_call(cluster):
    def scale(n):
        return factor * n

    factor = 2
    assert cluster.call(scale, 5) == 10
    factor = 3
    assert cluster.call(scale, 5) == 15


def test_notebook_may_use_the_caches_of_functools(cluster):
    cell = """
        import functools
        @functools.lru_cache(maxsize=50)
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
        class Model:
            @functools.cached_property
            def base(self):
                return fibonacci(40)
            def __call__(self, n):
                return self.base + n, fibonacci.cache_info().maxsize
    """
    exec(textwrap.dedent(cell), notebook := {"__name__": "__main__"})
    assert cluster.call(notebook["Model"], 1) == (102_334_156, 50)


def test_script_with_no_main_guard_ships_its_modules_which_find_what_lies_beside_them(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/__init__.py").touch()
    (tmp_path / "lib/words.txt").write_text("data")
    (tmp_path / "lib/late.py").write_text(
        "import importlib.resources, pathlib\n"
        "BESIDE = pathlib.Path(__file__).with_name('words.txt').read_text()\n"
        "RESOURCE = (importlib.resources.files('lib') / 'words.txt').read_text()\n"
    )
    (tmp_path / "unseen.py").write_text("WORD = 'found'")
    py_compile.compile(tmp_path / "unseen.py", tmp_path / "lib/compiled.pyc")
    code = """
        import pathlib, pickle, orchestrator as orc
        def find(_):
            pathlib.Path("lib/late.py").write_text("raise SystemExit('edited in mid-job')")
            from lib import compiled, late
            return late.BESIDE, late.RESOURCE, compiled.WORD, pickle.loads(b"cunseen\\nWORD\\n.")
        with orc.local(cpus=1) as cluster:
            print(*cluster.call(find, None))
    """
    assert python(code, tmp_path) == "data data found found\n"


def test_module_that_starts_a_cluster_is_told_to_use_a_main_guard(cluster, tmp_path, monkeypatch):
    (tmp_path / "unguarded.py").write_text(
        "import os, orchestrator as orc\n"
        "def work(x): return x\n"
        f"if os.getpid() != {os.getpid()}: orc.local(cpus=1).close()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(orc.StageError, match="under `if __name__"):
        cluster.call(importlib.import_module("unguarded").work, 1)
