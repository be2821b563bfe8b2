import pytest

from orchestrator.workers.blobs import BlobLost, Pool, open_blob


@pytest.fixture
def pool():
    pool = Pool()
    yield pool
    pool.clear()


def filled(pool, byte):
    ref, view = pool.allocate(100_000)
    view[:] = byte * 100_000
    return ref


def test_segment_is_reused_only_after_its_last_view_has_died(pool):
    first = filled(pool, b"a")
    view = open_blob(first)
    pool.release(first.id)
    assert filled(pool, b"b").fd != first.fd
    assert bytes(view) == b"a" * 100_000
    del view
    assert filled(pool, b"c").fd == first.fd


def test_reference_to_a_reused_segment_is_lost_and_never_misread(pool):
    first = filled(pool, b"a")
    pool.release(first.id)
    filled(pool, b"b")
    with pytest.raises(BlobLost):
        open_blob(first)


def test_what_one_reader_writes_no_other_sees(pool):
    ref = filled(pool, b"a")
    open_blob(ref)[0] = 0
    assert open_blob(ref)[0] == ord("a")
