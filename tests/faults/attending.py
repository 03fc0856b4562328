"""Real attention layers on a cache. Their output depends on every kind of cache that a request has."""

import torch

from hisparse import CacheSettings, KVManager
from hisparse.bench.synthetic import AttentionStack
from hisparse.layout.builder import build_layout
from hisparse.layout.config import normalise
from hisparse.models.deepseek_v4.config import AttentionConfig
from hisparse.models.deepseek_v4.rope import RopeTables
from hisparse.models.deepseek_v4.weights import RandomWeights
from tests.support import REAL_ROWS, SMALL_V4

CONFIG = normalise("small", SMALL_V4 | REAL_ROWS)
LAYOUT = build_layout(CONFIG, "fp8")


class Attending:
    def __init__(self, device, layout=LAYOUT, positions=1024):
        attention = AttentionConfig.of(CONFIG)
        weights, rope = RandomWeights(torch.bfloat16, device), RopeTables.build(attention, positions, device)
        self._model = AttentionStack(attention, layout, weights, rope)
        self._inputs = torch.randn(1024, attention.hidden_size).to(device, torch.bfloat16)
        self._device, self._layout = device, layout

    def cache(self, offload, kernels=None, **options):
        options = {"max_requests": 3, "max_tokens": 1024, "max_queries": 2} | options
        settings = CacheSettings(offload=offload, **options)
        return KVManager(self._layout, settings, self._device, kernels)

    def run(self, cache, request, counts):
        """The bytes of every layer's output for the request's next tokens, in steps of `counts`."""
        outputs = []
        for count in counts:
            x = self._inputs[cache.length(request) :][:count].clone()
            outputs.append(self._model(x, cache.begin_step({request: count}), cache))
        outputs = torch.cat(outputs, 1)
        assert outputs.isfinite().all() and outputs.float().std() > 0.01
        return outputs.view(torch.uint8)

    def resident(self, counts, kernels=None):
        cache = self.cache("never", kernels)
        cache.admit("a", 1024)
        return self.run(cache, "a", counts)
