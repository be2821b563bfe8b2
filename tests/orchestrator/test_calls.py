import numpy as np

import orchestrator as orc


def test_call_returns_the_stages_result(cluster):
    assert cluster.call(orc.stage(lambda x: x + 1), np.float32(1)) == 2
