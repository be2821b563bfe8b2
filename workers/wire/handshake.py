"""Mutual proof of a token, in fixed-size records, before any frame is parsed.

    dialler    HELLO:   magic, version, key id, nonce
    listener   VERDICT: magic, version, code, nonce, proof
    dialler    proof

The token itself never crosses the wire, and each side proves that it has it.
"""

from __future__ import annotations

import enum
import hashlib
import hmac
import secrets
import struct

from ..errors import AuthError
from .frames import ProtocolError

MAGIC = b"ORCH"
VERSION = 1
HELLO = struct.Struct("<4sH16s16s")
VERDICT = struct.Struct("<4sHB16s32s")
PROOF_BYTES = 32
TIMEOUT_S = 10.0


class Grant(enum.Enum):
    """What a token allows."""

    ALL = "token"
    JOIN = "join_token"
    CALL = "call_token"


class _Code(enum.IntEnum):
    OK = 0
    VERSION = 1
    TOKEN = 2


def new_token() -> str:
    return secrets.token_hex(24)


class Keyring:
    """The tokens that a listener honours."""

    def __init__(self) -> None:
        self._keys: dict[bytes, tuple[str, Grant]] = {}

    def add(self, token: str, grant: Grant) -> None:
        self._keys[_key_id(token)] = (token, grant)

    def remove(self, token: str) -> None:
        self._keys.pop(_key_id(token), None)

    def find(self, key_id: bytes) -> tuple[str, Grant] | None:
        return self._keys.get(key_id)

    def grant_of(self, token: str) -> Grant | None:
        """What a bearer token allows, if anything."""
        found = self.find(_key_id(token))
        return found[1] if found and hmac.compare_digest(_raw(found[0]), _raw(token)) else None


class Dialler:
    def __init__(self, token: str, address: str) -> None:
        self._token = token
        self._address = address
        self.hello = HELLO.pack(MAGIC, VERSION, _key_id(token), secrets.token_bytes(16))

    def prove(self, verdict: bytes) -> bytes:
        magic, version, code, nonce, proof = VERDICT.unpack(verdict)
        if magic != MAGIC:
            raise ProtocolError(f"What listens at {self._address} is not an orchestrator.")
        if version != VERSION:
            raise ProtocolError(
                f"{self._address} speaks protocol version {version}, and this side version "
                f"{VERSION}. Install the same release on both."
            )
        if code != _Code.OK:
            raise AuthError(f"{self._address} refused the token. Use one from its cluster.json.")
        if not hmac.compare_digest(proof, _proof(self._token, b"listener", self.hello, nonce)):
            raise AuthError(f"{self._address} could not prove that it is the cluster.")
        return _proof(self._token, b"dialler", self.hello, nonce)


class Listener:
    def __init__(self, keyring: Keyring, hello: bytes) -> None:
        magic, version, key_id, _ = HELLO.unpack(hello)
        self._key = keyring.find(key_id)
        self._hello = hello
        self._nonce = secrets.token_bytes(16)
        self.refusal: str | None = None
        code, proof = _Code.OK, b""
        if magic != MAGIC:
            code, self.refusal = _Code.VERSION, "it does not speak this protocol"
        elif version != VERSION:
            code, self.refusal = _Code.VERSION, f"its protocol is version {version}, not {VERSION}"
        elif self._key is None:
            code, self.refusal = _Code.TOKEN, "its token is wrong"
        else:
            proof = _proof(self._key[0], b"listener", hello, self._nonce)
        self.verdict = VERDICT.pack(MAGIC, VERSION, code, self._nonce, proof)

    def check(self, proof: bytes) -> Grant:
        if self._key is None or not hmac.compare_digest(
            proof, _proof(self._key[0], b"dialler", self._hello, self._nonce)
        ):
            raise ProtocolError("it could not prove its token")
        return self._key[1]


def _raw(token: str) -> bytes:
    return token.encode(errors="backslashreplace")


def _key_id(token: str) -> bytes:
    return hashlib.sha256(b"key id" + _raw(token)).digest()[:16]


def _proof(token: str, side: bytes, hello: bytes, nonce: bytes) -> bytes:
    return hmac.digest(_raw(token), side + hello + nonce, "sha256")
