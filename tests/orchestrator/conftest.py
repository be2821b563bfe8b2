import psutil
import pytest

from tests.support import until


class Gate:
    """Calls made with `order` run until the gate opens, and leave a mark as they begin."""

    def __init__(self, folder):
        self._gate, self._marks = folder / "gate", folder / "marks"
        self._marks.touch()

    def order(self, name):
        return {"id": name, "gate": str(self._gate), "mark": str(self._marks)}

    def begun(self):
        return [line.split()[0] for line in self._marks.read_text().splitlines()]

    def pid(self):
        return int(until(self._marks.read_text, "a call to begin").split()[1])

    def runner(self):
        return psutil.Process(self.pid())

    def hold(self, cluster, stage):
        future = cluster.submit(stage, self.order("holder"))
        self.runner()
        return future

    def open(self):
        self._gate.touch()


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path)
    yield gate
    gate.open()
