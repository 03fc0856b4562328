"""What a user chooses about a server."""

import re

from msgspec import Struct

from hisparse.engine.sequence import Sampling
from hisparse.errors import ConfigError, check_range
from hisparse.units import GIB, MIB

CHAT_TOKENS = 1024


class ServerSettings(Struct, frozen=True, kw_only=True):
    """model_names: that a request may ask for. Replies carry the first.

    max_queue: completions accepted and not yet finished, running ones included.
    max_connections: or half of the files that the process may open, if that is less.
    drain_seconds: how long requests may go on after SIGTERM.
    sampling: for the fields that a request leaves out.
    chat_tokens: the length of a chat's reply where the request gives none, if the context has room.
    """

    model_names: tuple[str, ...]
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = None
    max_body_bytes: int = 16 * MIB
    max_queue: int = 1024
    max_connections: int = 4096
    drain_seconds: int = 30
    log_requests: bool = True
    sampling: Sampling = Sampling()
    chat_tokens: int = CHAT_TOKENS

    def __post_init__(self) -> None:
        check_range("port", self.port, 0, 65535)
        check_range("max_body_bytes", self.max_body_bytes, 1, GIB)
        check_range("max_queue", self.max_queue, 1, 1 << 20)
        check_range("max_connections", self.max_connections, 1, 1 << 20)
        check_range("drain_seconds", self.drain_seconds, 0, 86400)
        if not self.host:
            raise ConfigError("the host is empty; 0.0.0.0 is every address")
        # An unset variable in a launch script must not turn the guard off.
        if self.api_key is not None and not re.fullmatch(r"[!-~]+", self.api_key):
            raise ConfigError("the API key must be one or more ASCII characters, without spaces")
