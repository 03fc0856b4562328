"""A model's tokenizer.json, if it has one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from hisparse.errors import CheckpointError, HisparseError, first_line
from hisparse.layout.source import check_json_size, read_text
from hisparse.units import MIB

TOKENIZER = "tokenizer.json"
MAX_TOKENIZER_BYTES = 128 * MIB
BYTE_CHAT_TEMPLATE = """\
<begin>{% for message in messages %}{{ message.role }}: {{ message.content }}<end>{% endfor %}
{% if add_generation_prompt %}assistant: {% endif %}
"""


@contextmanager
def failing_as(kind: type[HisparseError], message: str) -> Iterator[None]:
    """The library raises plain Exception, or for a panic a BaseException that cannot be imported."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        raise kind(f"{message}: {first_line(error)}") from error


def load_tokenizer(folder: Path) -> Tokenizer | None:
    if not os.path.lexists(folder / TOKENIZER):
        return None
    text = read_text(folder / TOKENIZER, MAX_TOKENIZER_BYTES)
    check_json_size(text, folder / TOKENIZER)
    with failing_as(CheckpointError, f"{folder / TOKENIZER}: not a valid tokenizer"):
        tokenizer = Tokenizer.from_str(text)
    # Settings left over from training must not cut or pad a prompt.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def byte_tokenizer() -> Tokenizer:
    """Ids 0 and 1 begin and end a text, and the next 256 are bytes."""
    special = ["<begin>", "<end>"]
    vocabulary = special + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    return tokenizer
