"""Reads a workload in Mooncake's trace format: a request on each line, with no text."""

import io
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from hisparse.errors import ConfigError, TraceError
from hisparse.layout.source import read_text
from hisparse.offload.settings import MAX_TOKENS
from hisparse.units import MIB, ceil_div

BLOCK_TOKENS = 512  # For each hash id.
MAX_WORKLOAD_BYTES = 64 * MIB
MAX_LINE_CHARACTERS = MIB
MAX_WORKLOAD_REQUESTS = 1 << 17
MAX_HASH_IDS = 1 << 22


class Arrival(Struct, frozen=True):
    """Prompts whose `hash_ids` begin alike share that prefix. The last, partial block may have no id."""

    timestamp: Annotated[float, Meta(ge=0, le=1e18)]  # In milliseconds.
    input_length: Annotated[int, Meta(ge=1, le=MAX_TOKENS)]
    output_length: Annotated[int, Meta(ge=0, le=MAX_TOKENS)]
    hash_ids: list[int]
    session: int | str | None = None  # The conversation, whose requests follow one another.

    def __post_init__(self) -> None:
        if len(self.hash_ids) not in (
            self.input_length // BLOCK_TOKENS,
            blocks := ceil_div(self.input_length, BLOCK_TOKENS),
        ):
            raise ValueError(
                f"{self.input_length:,} tokens need {blocks:,} hash_ids, one for each {BLOCK_TOKENS}, "
                f"not {len(self.hash_ids):,}"
            )


def load_workload(path: Path) -> list[Arrival]:
    """The requests in order of arrival. Blank lines and other keys are passed over."""
    try:
        text = read_text(path, MAX_WORKLOAD_BYTES)
    except ConfigError as error:
        raise TraceError(str(error)) from error
    decoder, arrivals, ids = msgspec.json.Decoder(Arrival, strict=False), [], 0
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if not line.strip():
            continue
        try:
            if len(line) > MAX_LINE_CHARACTERS:
                raise ValueError(f"longer than the limit of {MAX_LINE_CHARACTERS:,} characters")
            arrivals.append(decoder.decode(line))
            if len(arrivals) > MAX_WORKLOAD_REQUESTS:
                raise ValueError(f"more than the limit of {MAX_WORKLOAD_REQUESTS:,} requests")
            if (ids := ids + len(arrivals[-1].hash_ids)) > MAX_HASH_IDS:
                raise ValueError(f"more than the limit of {MAX_HASH_IDS:,} hash_ids in all")
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            cause = str(error).replace("`$.", "`")
            raise TraceError(f"{path}, line {number}: {cause}") from error
    if not arrivals:
        raise TraceError(f"{path}: it holds no request")
    return sorted(arrivals, key=lambda arrival: arrival.timestamp)
