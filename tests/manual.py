"""The examples in the README and under docs/, for the tests that run them."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def examples(page, language="python"):
    """The fenced blocks of one language in a page such as "docs/jobs.md"."""
    fenced = rf"^```{language}\n(.*?)^```"
    return re.findall(fenced, (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def run_script(code, cwd, env=None):
    """Run code as a user's script in the folder `cwd`, and return what it printed."""
    (cwd / "example.py").write_text(code)
    done = subprocess.run(
        [sys.executable, "example.py"],
        cwd=cwd,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def run_page(page, cwd, env=None):
    """Run a page's Python examples, in order, as one script."""
    blocks = examples(page)
    assert blocks, f"{page} has no Python examples."
    return run_script("\n".join(blocks), cwd, env)
