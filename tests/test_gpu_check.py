import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests import doubles


def gpu_check(environment, *flags):
    command = [sys.executable, "-m", "bench.gpu_check", *flags]
    root = Path(__file__).parent.parent
    return subprocess.run(
        command, cwd=root, env=os.environ | environment, capture_output=True, text=True
    )


def test_with_no_gpu_it_says_so_and_fails():
    done = gpu_check({"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 1
    assert "no usable NVIDIA GPU" in done.stderr


@pytest.mark.integration
@pytest.mark.timeout(600)
def test_it_runs_to_its_end_on_the_double():
    done = gpu_check(doubles.gpu_machine(), "--rows", "64", "--repeats", "1")
    assert done.returncode == 0, done.stderr
    assert "767 of 797 correct" in done.stdout
