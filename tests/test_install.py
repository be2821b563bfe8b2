"""The package as its users get it. Marked `integration`, because it builds and installs."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
SOURCES = ("orchestrator", "scheduler", "workers")
APP = """
import orchestrator as orc
import scheduler, workers

@orc.stage
def work(n):
    return scheduler.MINE * n + workers.MINE
"""


def run(*command, cwd):
    env = {name: text for name, text in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.integration
@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_run_works_when_installed_beside_the_users_own_scheduler_and_workers(tmp_path, source):
    requirement = f"git+file://{ROOT}"
    if source == "wheel":
        run("git", "clone", "--quiet", ROOT, "clone", cwd=tmp_path)
        run(sys.executable, "-m", "build", "--outdir", "dist", "clone", cwd=tmp_path)
        (requirement,) = tmp_path.glob("dist/*.whl")
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=tmp_path)
    pip = (sys.executable, "-m", "pip", "--python", "env/bin/python")
    run(*pip, "install", "--quiet", "--no-compile", requirement, cwd=tmp_path)
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    assert not [
        name for name in ("scheduler", "workers", "tests", "bench") if (site / name).exists()
    ]
    tracked = run("git", "ls-tree", "-r", "--name-only", "HEAD", *SOURCES, cwd=ROOT).split()
    installed = (site / "orchestrator" / name.removeprefix("orchestrator/") for name in tracked)
    assert not [path for path in installed if not path.exists()]

    (tmp_path / "app.py").write_text(APP)
    (tmp_path / "scheduler.py").write_text("MINE = 10\n")
    (tmp_path / "workers.py").write_text("MINE = 1\n")
    for command in (["env/bin/orchestrator"], ["env/bin/python", "-m", "orchestrator"]):
        run(*command, "run", "app.py:work", "range:3", "out.npy", cwd=tmp_path)
        assert list(np.load(tmp_path / "out.npy")) == [1, 11, 21]
        (tmp_path / "out.npy").unlink()
