"""The attention layers of one device and their cache, for one call of `generate`."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from hisparse.cache.manager import KVManager
from hisparse.cache.step import Step
from hisparse.layout.layout import Layout
from hisparse.models.deepseek_v4.attention import Attention
from hisparse.models.deepseek_v4.config import AttentionConfig
from hisparse.models.deepseek_v4.rope import RopeTables
from hisparse.offload.settings import CacheSettings
from hisparse_transformers.weights import LoadedWeights


class Stage:
    """A request's id is its place in the batch."""

    def __init__(
        self,
        config: AttentionConfig,
        layout: Layout,
        settings: CacheSettings,
        weights: dict[int, LoadedWeights],
    ) -> None:
        first = next(iter(weights.values()))
        self._device, self._dtype, layout = first.device, first.dtype, layout.only(weights)
        rope = RopeTables.build(config, settings.max_tokens, self._device)
        self._layers = {
            layer.index: Attention(config, layer, weights[layer.index], rope) for layer in layout.layers
        }
        self._step: Step | None = None
        with self._on_device():
            self.cache = KVManager(layout, settings, self._device)
            for request in range(settings.max_requests):
                self.cache.admit(request, settings.max_tokens)

    def begin_step(self, tokens: dict[int, int]) -> None:
        with self._on_device():
            self._step = self.cache.begin_step(tokens)

    def attend(self, index: int, x: Tensor) -> Tensor:
        assert self._step
        with self._on_device():
            return self._layers[index](x.to(self._device, self._dtype), self._step, self.cache.layer(index))

    def _on_device(self) -> AbstractContextManager:
        return torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()


class StandIn(nn.Module):
    """Takes the place of a layer's `self_attn`. Its input is a step's tokens, packed as a batch of one."""

    def __init__(self, stage: Stage, index: int) -> None:
        super().__init__()
        self._stage, self._index = stage, index

    def forward(self, hidden_states: Tensor, **unused: Any) -> tuple[Tensor, None]:
        return self._stage.attend(self._index, hidden_states[0])[None].to(hidden_states), None
