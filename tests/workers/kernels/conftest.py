import numpy as np
import pytest

from orchestrator.workers import device
from tests.doubles import cupy


@pytest.fixture(params=["numpy", "cuda", "cuda-backwards"])
def xp(request, monkeypatch):
    """Each twin in turn. A missing barrier shows in only one order of the threads."""
    if request.param == "numpy":
        yield np
        return
    machine = cupy.cuda.reset()
    machine.backwards = request.param == "cuda-backwards"
    monkeypatch.setattr(device, "_device", device.Device("gpu", 0, cupy))
    yield cupy
    machine.check()
