import contextlib

import pytest

from .support import Driver


@pytest.fixture
def pool(tmp_path):
    """Opens a pool from its keys, and ends its nodes afterwards."""
    with contextlib.ExitStack() as stack:
        yield lambda **keys: stack.enter_context(contextlib.closing(Driver(tmp_path, **keys)))
