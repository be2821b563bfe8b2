"""Values in and out: inside messages when small, by reference when large."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from orchestrator.scheduler.effects import Status

from . import values
from .blobs import INLINE_BYTES, open_for_writing
from .courier import Courier
from .errors import suggestion
from .rows import Failed, Rows, Stacked, form_number, items_of, number_of
from .wire import messages as m
from .wire.channel import Channel

Outcome = tuple[int, m.Payload, int, int]

OK = int(Status.OK)


def failure(status: Status, text: str = "") -> Outcome:
    return int(status), text.encode(errors="backslashreplace"), 0, 0


def capture(value: Any) -> tuple[bytes | values.Encoded, int]:
    """A small value's bytes, or a large one's encoding, and its form."""
    if type(value) is np.ndarray and (known := _small_array(value.dtype, value.shape)):
        return known[0] + value.tobytes(), known[1]
    encoded = values.encode(value)
    return encoded.to_bytes() if encoded.size < INLINE_BYTES else encoded, form_number(value)


@functools.lru_cache(maxsize=1024)
def _small_array(dtype: np.dtype[Any], shape: tuple[int, ...]) -> tuple[bytes, int] | None:
    """The head and form of a plain array that travels inside a message."""
    if not values.is_plain(dtype):
        return None
    head = values.array_head(dtype.str, shape)
    fits = len(head) + math.prod(shape) * dtype.itemsize < INLINE_BYTES
    return (head, number_of((dtype, shape))) if fits else None


class Payloads:
    def __init__(self, courier: Courier, agent: Channel, owner: str) -> None:
        self._courier = courier
        self._agent = agent
        self._owner = owner

    def data(self, payload: m.Payload) -> Any:
        """Raises `BlobLost`."""
        return payload if isinstance(payload, bytes) else self._courier.fetch(payload)

    def value(self, payload: m.Payload) -> Any:
        data = self.data(payload)
        try:
            return values.decode(data, share=data is not payload)
        except ValueError as error:
            return Failed(str(error))

    def store(self, encoded: values.Encoded) -> m.Payload:
        """The agent owns a large value, so that it outlives this runner."""
        if encoded.size < INLINE_BYTES:
            return encoded.to_bytes()
        ref = self._agent.exchange(m.Allocate(self._owner, encoded.size), m.Allocated).ref
        encoded.write_into(open_for_writing(ref))
        return ref

    def outcomes(
        self, results: Rows, selects: Sequence[tuple[str, ...] | None] | None
    ) -> list[Outcome]:
        if selects is None and isinstance(results, Stacked) and (quick := _parted(results.value)):
            return quick
        items = items_of(results)
        wishes = selects or [None] * len(items)
        return [self._outcome(item, keys) for item, keys in zip(items, wishes, strict=True)]

    def _outcome(self, item: Any, keys: tuple[str, ...] | None) -> Outcome:
        if keys is not None and type(item) is not Failed:
            item = _selected(item, keys)
        if type(item) is Failed:
            return failure(Status.RAISED, item.text)
        try:
            value, form = capture(item)
        except TypeError as error:
            text = f"The stage returned what cannot be sent. TypeError: {error}"
            return failure(Status.RAISED, text)
        if isinstance(value, bytes):
            return OK, value, len(value), form
        return OK, self.store(value), value.size, form


def stack_alike(payloads: list[Any]) -> Stacked | None:
    """Small bare arrays of one shape and dtype as one array, without decoding each."""
    first = payloads[0]
    if type(first) is not bytes or len(set(map(type, payloads))) > 1:
        return None
    start = 4 + int.from_bytes(first[:4], "little")
    try:
        layout = values.bare_array(first[:start]) if start <= 256 else None
    except (ValueError, TypeError, LookupError, SyntaxError):
        return None  # decoding one by one names the bad item
    if layout is None or len(first) <= start or len(set(map(len, payloads))) > 1:
        return None
    table = np.frombuffer(b"".join(payloads), np.uint8).reshape(len(payloads), -1)
    if table[:, :start].tobytes() != first[:start] * len(payloads):
        return None
    try:
        stacked = table[:, start:].copy().view(layout[0]).reshape(len(payloads), *layout[1])
    except (ValueError, TypeError):
        return None
    return Stacked(stacked, len(payloads))


def _parted(array: Any) -> list[Outcome] | None:
    """The small rows of a plain array as outcomes, without encoding each."""
    if type(array) is not np.ndarray or array.ndim < 2 or not array.size:
        return None
    if not (known := _small_array(array.dtype, array.shape[1:])):
        return None
    (head, form), raw, step = known, array.tobytes(), array.nbytes // len(array)
    size = len(head) + step
    return [(OK, head + raw[at : at + step], size, form) for at in range(0, len(raw), step)]


def _selected(item: Any, keys: tuple[str, ...]) -> Any:
    if type(item) is not dict:
        return Failed(f"select= needs a dict result, but the stage returned {type(item).__name__}.")
    for key in keys:
        if key not in item:
            names = ", ".join(map(repr, item))
            hint = suggestion(key, map(str, item))
            return Failed(f"select= asks for {key!r}, but the result has {names}.{hint}")
    return {key: item[key] for key in keys}
