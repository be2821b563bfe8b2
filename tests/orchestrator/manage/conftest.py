import pytest

from tests.orchestrator.manage.support import Port
from tests.support import Launched


@pytest.fixture(scope="session")
def port(tmp_path_factory):
    """A named cluster that tests share. Each deploys under names of its own."""
    launched = Launched(tmp_path_factory.mktemp("manage") / "state", ["--cpus", "4"])
    try:
        launched.start()
        yield Port(launched)
    finally:
        launched.stop()
