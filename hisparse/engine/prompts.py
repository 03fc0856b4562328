"""Reads a JSON Lines file of prompts."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from hisparse.engine.sequence import Sampling
from hisparse.engine.vocabulary import Prompt
from hisparse.errors import RequestError
from hisparse.layout.source import check_json_size, read_text
from hisparse.units import MIB

MAX_PROMPTS_FILE_BYTES = 256 * MIB
MAX_PROMPTS = 1 << 20  # Of a file.
_FLAGS = ("max_tokens", "temperature", "top_p", "seed", "ignore_eos")
# Joining files leaves byte-order marks at the start of later lines. Other line breaks may be in a string.
_LINE = re.compile(r"[\s\ufeff]*+([^\r\n]*)")


def read_prompts(path: Path) -> Iterator[tuple[str, Prompt]]:
    """Each prompt of a JSON Lines file, with its place for error messages."""
    text, number = read_text(path, MAX_PROMPTS_FILE_BYTES), 1
    if any(line[1] for line in islice(_LINE.finditer(text), MAX_PROMPTS, MAX_PROMPTS + 1)):
        raise RequestError(f"{path}: more than the limit of {MAX_PROMPTS:,} prompts")
    for line in _LINE.finditer(text):
        blank = line.start(), line.start(1)
        number += text.count("\n", *blank) + text.count("\r", *blank) - text.count("\r\n", *blank)
        if record := line[1].rstrip():
            place = f"{path}, line {number}"
            yield place, _prompt_of(record, place)


def _prompt_of(line: str, place: str) -> Prompt:
    check_json_size(line, place)
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{place}: not valid JSON: {getattr(error, 'msg', error)}") from error
    if not isinstance(record, dict) or "prompt" not in record:
        raise RequestError(f'{place}: expected an object with the key "prompt"')
    if options := sorted(record.keys() & set(Sampling.__struct_fields__)):
        advice = "give it as a flag" if options[0] in _FLAGS else "send it to `hisparse serve`"
        raise RequestError(f"{place}: {options[0]} cannot be set for one line; {advice}")
    return record["prompt"]
