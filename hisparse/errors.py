"""The errors that hisparse raises for bad input. Each message is one line that names the cause."""

from numbers import Integral
from typing import Literal

TransferFault = Literal["connection", "timeout", "refused", "checksum", "protocol", "cancelled"]
_KEPT_CHARACTERS = 1000


class HisparseError(Exception):
    """Base class. The command line prints these without a traceback."""

    def __init__(self, message: str = "") -> None:
        """A message may quote a file, so its line breaks are escaped and the middle of a long one is cut."""
        if len(message) > 2 * _KEPT_CHARACTERS:
            message = f"{message[:_KEPT_CHARACTERS]} ... {message[-_KEPT_CHARACTERS:]}"
        super().__init__(message.replace("\n", "\\n").replace("\r", "\\r"))


class ConfigError(HisparseError, ValueError):
    """A model config or a setting is unreadable, inconsistent or unsupported."""


class LayoutError(HisparseError, ValueError):
    """A tensor's shape, type or strides do not fit the layout."""


class CheckpointError(HisparseError, ValueError):
    """A model's files are missing, damaged, or do not match its config."""


class TraceError(HisparseError, ValueError):
    """A trace file is unreadable or inconsistent."""


class RequestError(HisparseError, ValueError):
    """A call does not fit the state of a request or a step. Nothing was changed."""


class ContextError(RequestError):
    """A prompt, or a prompt with its reply, is longer than the context."""


class CapacityError(HisparseError):
    """A pool is too small. Nothing was changed.

    `pool` is "gpu", "host" or "requests". `permanent` says that releasing requests would not help.
    `missing_bytes` is the shortfall, where it is known.
    """

    def __init__(self, message: str, pool: str, permanent: bool = False, missing_bytes: int = 0) -> None:
        super().__init__(message)
        self.pool, self.permanent, self.missing_bytes = pool, permanent, missing_bytes

    def __reduce__(self) -> tuple[type, tuple[str, str, bool, int]]:
        return type(self), (str(self), self.pool, self.permanent, self.missing_bytes)


class TransferError(HisparseError):
    """Bytes could not be moved. `fault` is the kind of cause, in one word."""

    def __init__(self, message: str, fault: TransferFault) -> None:
        super().__init__(message)
        self.fault = fault

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return type(self), (str(self), self.fault)


def first_line(error: BaseException) -> str:
    """What another library's error adds to one of ours."""
    return next(iter(str(error).splitlines()), type(error).__name__)


def check_range(
    name: str, value: object, low: int, high: int, error: type[HisparseError] = ConfigError
) -> None:
    if not isinstance(value, Integral) or not low <= int(value) <= high:
        raise error(f"{name} must be a whole number from {low:,} to {high:,}, not {value!r}")
