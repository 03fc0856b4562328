"""Reads saved replies of SGLang's /generate as traces.

A reply carries the selections of every token, so a long prompt makes it gigabytes. The file is mapped, and
only the part for the generated tokens is decoded.
"""

import base64
import binascii
import codecs
import json
import mmap
import os
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta, Raw, Struct

from hisparse.errors import TraceError
from hisparse.layout.layout import Layout
from hisparse.layout.source import read_text
from hisparse.memory.headroom import available_host_bytes
from hisparse.traces.trace import Trace, checked_trace, load_trace, most_steps
from hisparse.units import GIB, ceil_div, format_bytes

MAX_REPLY_BYTES = 256 * GIB
MAX_REPLIES = 4096
MAX_COPIED_BYTES = 2 * GIB  # Of a file that must be converted first: UTF-16, or base64 with escapes.


class _MetaInfo(Struct):
    prompt_tokens: Annotated[int, Meta(ge=1)]
    completion_tokens: Annotated[int, Meta(ge=0)]
    indexer_topk: Raw = Raw(b"null")


class _Reply(Struct):
    meta_info: _MetaInfo


def load_traces(name: str, layout: Layout) -> list[Trace]:
    """What `load_trace` reads, or a trace for each reply in a JSON file. The content decides which."""
    if not os.path.isfile(name):
        return [load_trace(name)]
    try:
        with open(name, "rb") as file:
            head = file.read(4096)
        encoding = json.detect_encoding(head)
        start = head.decode(encoding, "ignore").lstrip()
        if start.startswith("data:"):
            raise ValueError('this is a streamed reply; send the request with "stream": false')
        if start.startswith(("{", "[")) or name.lower().endswith(".json"):
            return [_trace_of(reply.meta_info, layout) for reply in _read_replies(Path(name), encoding)]
    except OSError as error:
        raise TraceError(f"{name}: {error.strerror or error}") from error
    except (msgspec.DecodeError, RecursionError) as error:
        raise TraceError(f"{name}: not a reply of SGLang's /generate: {error}") from error
    except ValueError as error:
        raise TraceError(f"{name}: {str(error).removeprefix(f'{name}: ')}") from error
    return [load_trace(name)]


def _read_replies(path: Path, encoding: str) -> list[_Reply]:
    if (size := path.stat().st_size) > MAX_REPLY_BYTES:
        raise ValueError(f"it takes {format_bytes(size)}; the limit is {format_bytes(MAX_REPLY_BYTES)}")
    if size and encoding.startswith("utf-8"):
        with path.open("rb") as file:
            data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        data = data[len(codecs.BOM_UTF8) :] if encoding == "utf-8-sig" else data
    else:
        data = memoryview(read_text(path, MAX_COPIED_BYTES).encode())
    replies = msgspec.json.decode(data, type=_Reply | list[_Reply], strict=False)
    if not replies:
        raise ValueError("the list of replies is empty")
    if isinstance(replies, list) and len(replies) > MAX_REPLIES:
        raise ValueError(f"it holds {len(replies):,} replies; the limit is {MAX_REPLIES:,}")
    return replies if isinstance(replies, list) else [replies]


def _trace_of(meta: _MetaInfo, layout: Layout) -> Trace:
    """Leaves out the prompt: SGLang may prefill it densely, and then returns stale numbers for it."""
    # Every layer that reads a selection has a place, also one that shares another's.
    layers = [layer for layer in layout.layers if layer.offloadable]
    if not layers:
        raise ValueError(f"no layer of {layout.name} selects rows")
    tokens, token_bytes = meta.prompt_tokens + meta.completion_tokens - 1, 4 * len(layers) * layout.top_k
    text = _base64_text(meta.indexer_topk, tokens * token_bytes)
    if (size := len(text) // 4 * 3 - bytes(text[-2:]).count(b"=")) != tokens * token_bytes:
        raise ValueError(
            f"indexer_topk holds {size:,} bytes, but {tokens:,} tokens of {layout.name} ({len(layers)} "
            f"layers, top-{layout.top_k}) take {tokens * token_bytes:,}; is that the model that replied?"
        )
    steps = min(meta.completion_tokens - 1, most_steps(len(layers), layout.top_k))
    if steps < 1:
        raise ValueError("the reply has no decode step; ask for a few hundred new tokens")
    if (needed := 3 * steps * token_bytes) > (available := available_host_bytes()):  # With its copies.
        raise ValueError(
            f"reading it takes {format_bytes(needed)}, but {format_bytes(available)} is available"
        )
    first, skipped = divmod(meta.prompt_tokens * token_bytes, 3)
    part = text[4 * first : 4 * (first + ceil_div(skipped + steps * token_bytes, 3))]
    try:
        data = base64.b64decode(part, validate=True)
    except binascii.Error as error:
        raise ValueError(f"indexer_topk is not base64: {error}") from error
    topk = np.frombuffer(data, "<i4", steps * token_bytes // 4, skipped).reshape(steps, len(layers), -1)
    rows = (meta.prompt_tokens + 1 + np.arange(steps)) // layout.ratio
    try:
        return checked_trace(topk[:, [layer.selects for layer in layers]], rows)._replace(ranked=False)
    except ValueError as error:
        hint = "; SGLang gives cache slots, not positions, unless SGLANG_DSA_FUSE_TOPK=0"
        raise ValueError(f"{error}{hint if layout.ratio == 1 else ''}") from error


def _base64_text(field: Raw, expected_bytes: int) -> memoryview:
    text = memoryview(field)
    if text[:1] != b'"':
        raise ValueError(
            "the reply has no indexer_topk text; start SGLang with --enable-return-indexer-topk, "
            'and send "return_indexer_topk": true'
        )
    if 4 * ceil_div(expected_bytes, 3) + 2 < len(text) <= MAX_COPIED_BYTES:  # Some writers escape "/" or "+".
        return memoryview(msgspec.json.decode(field, type=str).encode())
    return text[1:-1]
