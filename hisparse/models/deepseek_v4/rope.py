"""V4's two rotary tables, built once."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from hisparse.models.deepseek_v4.config import AttentionConfig, Yarn


class RopeTables(NamedTuple):
    """float32 [positions, pairs, (cos, sin)] each. A layer with a compressor uses `compress` throughout."""

    main: Tensor
    compress: Tensor

    @classmethod
    def build(cls, config: AttentionConfig, max_tokens: int, device: torch.device) -> "RopeTables":
        positions = torch.arange(max_tokens, dtype=torch.float32, device=device)

        def table(base: float, yarn: Yarn | None) -> Tensor:
            angles = positions[:, None] * _frequencies(config.qk_rope_head_dim, base, yarn).to(device)
            return torch.stack([angles.cos(), angles.sin()], -1)

        return cls(table(config.rope_theta, None), table(config.compress_rope_theta, config.rope_scaling))


def _frequencies(elements: int, base: float, yarn: Yarn | None) -> Tensor:
    frequencies = 1 / base ** (torch.arange(0, elements, 2, dtype=torch.float32) / elements)
    if yarn is None:
        return frequencies

    def pair_with_turns(turns: float) -> float:
        """The pair that turns so often over the original context."""
        return elements / 2 * math.log(yarn.original_max_position_embeddings / (2 * math.pi * turns), base)

    # Fast pairs keep their frequency, slow ones are stretched by the factor, and those between are blended.
    fast = max(math.floor(pair_with_turns(yarn.beta_fast)), 0)
    slow = min(math.ceil(pair_with_turns(yarn.beta_slow)), elements - 1)
    stretched = ((torch.arange(elements // 2) - fast) / (slow - fast or 1e-3)).clamp(0, 1)
    return frequencies / yarn.factor * stretched + frequencies * (1 - stretched)
