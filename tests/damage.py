"""Small random changes to good input, which reach deeper into a parser than noise does."""

from hypothesis import strategies as st

_bytes = st.integers(0, 255) | st.sampled_from(b'0123456789-.,:=[]{}" \r\n')
edits = st.lists(st.tuples(st.integers(0, 1000), _bytes), min_size=1, max_size=3)


def damaged(data, changes):
    data = bytearray(data)
    for at, byte in changes:
        data[at % len(data)] = byte
    return bytes(data)
