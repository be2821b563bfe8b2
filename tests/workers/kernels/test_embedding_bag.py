import numpy as np
import pytest

import orchestrator as orc
from orchestrator.kernels import EmbeddingBag

from .cases import BAGS, check_bags, host

TABLE = np.arange(8, dtype=np.float32).reshape(4, 2)


@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("case", BAGS)
def test_rows_and_gradient_match_float64(xp, case, mode):
    check_bags(*BAGS[case], mode)


def test_bags_may_be_lists_or_separate_arrays(xp):
    pooled = EmbeddingBag(TABLE)([[0, 3], [], xp.asarray([1])])
    assert host(pooled).tolist() == [[6, 8], [0, 0], [2, 3]]


def test_an_update_of_the_table_in_place_is_seen(xp):
    table = xp.asarray(TABLE.copy())
    stage = EmbeddingBag(table)
    table[1] = 9
    assert host(stage([[1]])).tolist() == [[9, 9]]


@pytest.mark.parametrize(
    ("ids", "complaint"),
    [
        ([1, 4], "Id 4 is not in the table, whose rows are 0 to 3"),
        ([-1, 0], "Id -1 is not"),
        (np.uint64([0, 2**63]), f"Id {2**63} is not"),
        ([1.0, 2.0], "must be integers"),
        ([[1], [2]], "flat array"),
    ],
)
def test_bad_ids_never_reach_the_kernel(xp, ids, complaint):
    with pytest.raises((IndexError, TypeError, ValueError), match=complaint):
        EmbeddingBag(TABLE)(orc.Ragged(xp.asarray(ids), [0, 2]))


def test_bad_offsets_never_reach_the_kernel(xp):
    with pytest.raises(ValueError, match="offsets must rise from 0 to 2"):
        EmbeddingBag(TABLE)(orc.Ragged(xp.asarray([1, 2]), [xp.asarray([0, 9, 2])]))


def test_a_wrong_mode_or_upstream_is_named(xp):
    with pytest.raises(orc.ConfigError, match="not 'max'"):
        EmbeddingBag(TABLE, "max")
    with pytest.raises(ValueError, match=r"\(1, 2\), not \(2, 2\)"):
        EmbeddingBag(TABLE).gradient([[0]], np.ones((2, 2)))


def test_in_a_cluster_a_stray_id_fails_alone(cluster):
    items = [np.array([0, 3]), np.array([7]), np.array([], int), [2]]
    stage = EmbeddingBag.bind(table=TABLE, mode="mean")
    pair, stray, none, listed = cluster.map(stage, items, errors="return")
    assert [row.tolist() for row in (pair, none, listed)] == [[3, 4], [0, 0], [4, 5]]
    assert "Id 7" in str(stray)
