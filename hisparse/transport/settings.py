"""What a user chooses about transfers between workers."""

import ipaddress
import re
from numbers import Real
from typing import Literal, get_args

from msgspec import Struct

from hisparse.errors import ConfigError, RequestError, check_range
from hisparse.units import GIB, MIB

Path = Literal["staged", "direct", "socket"]  # The last is for when no READ works.
ImportPath = Literal["auto", "staged", "direct"]
LOOPBACK = ("127.0.0.0/8", "::1", "localhost")
MIN_CHUNK_BYTES, MAX_CHUNK_BYTES = 4096, GIB
MAX_SLOTS = 12  # Torch has 32 urgent streams. Two rings must not come round to the one that decode uses.


class TransferSettings(Struct, frozen=True, kw_only=True):
    """host, port: where an exporter's side channel listens, and peers find it. Port 0 is any free one.

    allowed_peers: the addresses, networks and host names that an importer may contact.
    secret: both ends prove that they know it. Needed beyond loopback.
    path: READ into a ring of GPU slots ("staged") or into the target ("direct"); "auto" measures.
    checksums: on if either end asks for them.
    slots, chunk_bytes: the staging ring. A transfer uses the smaller chunk of its two ends.
    timeout_seconds: the longest that one transfer may take.
    lease_seconds: how long an offer waits for its reader, or for that reader's next renewal.
    """

    host: str = "127.0.0.1"
    port: int = 0
    allowed_peers: tuple[str, ...] = LOOPBACK
    secret: str = ""
    path: ImportPath = "auto"
    checksums: bool = True
    slots: int = 4
    chunk_bytes: int = 64 * MIB
    timeout_seconds: float = 20
    lease_seconds: float = 120

    def __post_init__(self) -> None:
        if self.path not in get_args(ImportPath):
            raise ConfigError(f"path must be one of {', '.join(get_args(ImportPath))}, not {self.path!r}")
        check_range("the side channel's port", self.port, 0, 65535)
        check_range("slots", self.slots, 1, MAX_SLOTS)
        check_range("chunk_bytes", self.chunk_bytes, MIN_CHUNK_BYTES, MAX_CHUNK_BYTES)
        if self.chunk_bytes % MIN_CHUNK_BYTES:
            raise ConfigError(f"chunk_bytes must be a multiple of {MIN_CHUNK_BYTES}, not {self.chunk_bytes}")
        for name in ("timeout_seconds", "lease_seconds"):
            if not (isinstance(value := getattr(self, name), Real) and 0 < float(value) <= 86400):
                raise ConfigError(f"{name} must be above 0 and at most 86,400, not {value!r}")
        if isinstance(self.allowed_peers, str):
            raise ConfigError("allowed_peers must be a list, not one text")
        for peer in self.allowed_peers:
            if not (_network(peer) or re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}", peer)):
                raise ConfigError(f"the allowed peer {peer!r} is not an address, a network or a host name")
        if not self.host or ((network := _network(self.host)) and network.is_unspecified):
            raise ConfigError(f"the side channel needs an address that peers can reach, not {self.host!r}")
        if not self.secret and not self.on_loopback:
            raise ConfigError("transfers beyond loopback need a shared secret")

    def __repr__(self) -> str:
        shown = (f"{name}={getattr(self, name)!r}" for name in self.__struct_fields__ if name != "secret")
        return f"TransferSettings({', '.join(shown)})"

    @property
    def patience_seconds(self) -> float:
        """How long a peer that has gone silent in mid-transfer may hold memory that others wait for."""
        return self.timeout_seconds / 10

    @property
    def on_loopback(self) -> bool:
        return all(map(is_loopback, (self.host, *self.allowed_peers)))

    def check_peer(self, host: str) -> None:
        if not self.allows(host):
            raise RequestError(
                f"{host!r:.100} is not among the allowed peers: {', '.join(self.allowed_peers)}"
            )

    def allows(self, host: str) -> bool:
        """A name must be listed itself: it is never looked up to see whether its address is."""
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            return host.lower() in (peer.lower() for peer in self.allowed_peers if not _network(peer))
        return any(address in network for peer in self.allowed_peers if (network := _network(peer)))


def is_loopback(host: str) -> bool:
    network = _network(host)
    return network.is_loopback if network else host.lower() == "localhost"


def _network(text: str) -> ipaddress.IPv4Network | ipaddress.IPv6Network | None:
    try:
        return ipaddress.ip_network(text, strict=False)
    except ValueError:
        return None
