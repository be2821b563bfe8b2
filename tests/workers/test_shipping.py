import os
import subprocess
import sys
import textwrap

import numpy as np

import orchestrator as orc
from orchestrator.workers.shipping import ship
from tests.stages import Tally


def python(code, cwd, **env):
    (cwd / "script.py").write_text(textwrap.dedent(code))
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=cwd, env=os.environ | env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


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


def test_script_with_no_main_guard_ships_the_modules_that_it_imports_late(tmp_path):
    (tmp_path / "helpers.py").write_text("def where():\n    return __file__\n")
    code = """
        import orchestrator as orc
        def find(_):
            import helpers
            return helpers.where()
        with orc.local(cpus=1) as cluster:
            print(cluster.call(find, None))
    """
    shipped = python(code, tmp_path).strip()
    assert shipped.endswith("helpers.py")
    assert not shipped.startswith(str(tmp_path))
