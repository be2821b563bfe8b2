"""Where a listener is, and what it takes to be let in."""

from __future__ import annotations

import ipaddress

import attrs

from ..errors import ConfigError

DEFAULT_PORT = 8113


@attrs.frozen
class Endpoint:
    host: str
    port: int
    token: str = attrs.field(repr=False)

    @classmethod
    def parse(cls, address: str, token: str) -> Endpoint:
        host, colon, port = address.strip().rpartition(":")
        if not colon or (":" in host and not host.endswith("]")) or port.endswith("]"):
            host, port = address.strip(), str(DEFAULT_PORT)
        if not (host and port.isascii() and port.isdigit() and 0 < int(port[:6]) < 65536):
            raise ConfigError(f"An address is HOST:PORT, such as 10.0.0.5:8113, not {address!r}.")
        return cls(host.strip("[]"), int(port), token.strip())

    @property
    def address(self) -> str:
        return join_address(self.host, self.port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
