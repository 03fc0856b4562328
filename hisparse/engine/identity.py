"""What two workers must agree on before one continues from the other's cache."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from msgspec import structs

from hisparse.cache import shipping
from hisparse.checkpoint.shards import Shards
from hisparse.engine.sequence import Sampling
from hisparse.engine.source import ModelSource
from hisparse.layout.layout import Layout
from hisparse.models.deepseek_v4.config import AttentionConfig, BodyConfig
from hisparse.models.deepseek_v4.names import is_needed


def model_identity(source: ModelSource, layout: Layout, dtype: torch.dtype) -> dict[str, str]:
    values = structs.asdict(AttentionConfig.of(source.config)) | structs.asdict(BodyConfig.of(source.config))
    values |= {"dtype": dtype, "the weights' fingerprint": _fingerprint(source.folder)}
    return {key: str(value) for key, value in values.items()} | shipping.describe(layout)


def request_label(prompt: Sequence[int], sampling: Sampling) -> bytes:
    """Covers all that the cache and the first token depend on."""
    draw = (float(sampling.temperature), float(sampling.top_p), sampling.seed) if sampling.temperature else ()
    text = f"{draw}{terms!a};" if (terms := sampling.first_token_terms()) else f"{draw};"
    return hashlib.sha256(text.encode() + np.array(prompt, dtype="<i4").tobytes()).digest()


def _fingerprint(folder: Path) -> str:
    """Of every tensor's first row: hashing all the weights would take as long as loading them."""
    shards, digest = Shards(folder, is_needed), hashlib.sha256()
    for name, entry in sorted(shards.entries.items()):
        row = shards.read(entry._replace(part=(slice(0, 1),)) if entry.shape else entry)
        digest.update(name.encode() + row.contiguous().flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:16]
