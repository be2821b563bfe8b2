"""Messages to bytes and back, with no socket in sight.

A frame is a prefix (message tag, header length, body length), a msgpack header, and an optional
raw body. Headers are checked against their message's annotations as they are decoded.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterable
from typing import Any, TypeVar, dataclass_transform

import attrs
import msgspec

PREFIX = struct.Struct("<IIQ")
MAX_HEADER_BYTES = 64 << 20
MAX_BATCH_BYTES = 1 << 30  # between the head and a runner, where one header holds a whole batch

T = TypeVar("T")

_tags: dict[type, int] = {}
_kinds: dict[int, type] = {}
_decoders: dict[type, msgspec.msgpack.Decoder[Any]] = {}
_encode = msgspec.msgpack.Encoder().encode


class ProtocolError(ConnectionError):
    """The peer sent something that the protocol does not allow."""


@dataclass_transform()
def message(cls: type[T]) -> type[T]:
    """Declare a message. Its class name is its identity on the wire."""
    # Compiling these two for each message would be a tenth of a command's start-up time.
    for name, method in (("__eq__", _equal), ("__repr__", _text)):
        setattr(cls, name, vars(cls).get(name, method))
    cls = attrs.define(cls, eq=False, repr=False)
    tag = zlib.crc32(cls.__name__.encode())
    if tag in _kinds and _kinds[tag].__module__ != cls.__module__:
        raise TypeError(f"{cls} and {_kinds[tag]} have the same tag.")
    _tags[cls], _kinds[tag] = tag, cls
    return cls


def _equal(one: Any, other: Any) -> bool:
    return type(one) is type(other) and all(
        getattr(one, field.name) == getattr(other, field.name) for field in attrs.fields(type(one))
    )


def _text(sent: Any) -> str:
    shown = (field.name for field in attrs.fields(type(sent)) if field.repr)
    return f"{type(sent).__name__}({', '.join(f'{n}={getattr(sent, n)!r}' for n in shown)})"


def tag_of(kind: type) -> int:
    return _tags[kind]


def pack(sent: object, body_bytes: int = 0) -> bytes:
    """A frame, up to its body."""
    header = _encode(sent)
    return PREFIX.pack(_tags[type(sent)], len(header), body_bytes) + header


def decode(kind: type[T], header: bytes | bytearray | memoryview) -> T:
    decoder = _decoders.get(kind)
    if decoder is None:
        decoder = _decoders[kind] = msgspec.msgpack.Decoder(kind)
    try:
        decoded: T = decoder.decode(header)
    except (msgspec.DecodeError, RecursionError, ValueError) as error:
        raise ProtocolError(f"A malformed {kind.__name__} message arrived: {error}") from None
    return decoded


def unpack(frame: bytes, accepted: Iterable[type]) -> Any:
    """The message in exactly one frame."""
    messages = Parser(accepted).feed(frame)
    if len(messages) != 1:
        raise ProtocolError(f"Expected one whole frame, but got {len(messages)}.")
    return messages[0]


class Parser:
    """Turns a stream of frames without bodies into messages."""

    def __init__(self, accepted: Iterable[type], limit: int = MAX_HEADER_BYTES) -> None:
        self.accept(accepted, limit)
        self._parts: list[bytes] = []
        self._have = 0
        self._need = PREFIX.size

    def accept(self, accepted: Iterable[type], limit: int = MAX_HEADER_BYTES) -> None:
        self._accepted = {_tags[kind]: kind for kind in accepted}
        self._limit = limit

    @property
    def missing(self) -> int:
        """How many more bytes the frame that has begun to arrive is known to need."""
        return self._need - self._have if self._have else 0

    def check(self, tag: int, header_bytes: int) -> type:
        """The kind of message that a prefix announces. Nothing is allocated before this."""
        kind = self._accepted.get(tag)
        if kind is None:
            name = _kinds[tag].__name__ if tag in _kinds else f"unknown ({tag:#010x})"
            raise ProtocolError(f"A message of kind {name} is not allowed here.")
        if header_bytes > self._limit:
            raise ProtocolError(
                f"A frame of {header_bytes} bytes is over the limit of {self._limit}."
            )
        return kind

    def feed(self, data: bytes) -> list[Any]:
        if self._parts or len(data) < self._need:
            self._parts.append(data)
            self._have += len(data)
            if self._have < self._need:
                return []
            data, self._parts = b"".join(self._parts), []
        messages: list[Any] = []
        view, at, end = memoryview(data), 0, len(data)
        self._need = PREFIX.size
        while end - at >= PREFIX.size:
            tag, header_bytes, body_bytes = PREFIX.unpack_from(data, at)
            kind = self.check(tag, header_bytes)
            if body_bytes:
                raise ProtocolError(f"A {kind.__name__} message cannot have a body here.")
            stop = at + PREFIX.size + header_bytes
            if stop > end:
                self._need += header_bytes
                break
            messages.append(decode(kind, view[at + PREFIX.size : stop]))
            at = stop
        self._have = end - at
        if self._have:
            self._parts.append(data[at:])
        return messages
