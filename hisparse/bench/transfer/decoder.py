"""The benchmark's receiving side: imports, alone or beside a running decode."""

import time
from functools import partial

import torch

from hisparse.bench.synthetic import AttentionStack, drifting_inputs, fill_compressor_state, fill_history
from hisparse.bench.transfer.prefiller import Prefiller, Route
from hisparse.cache import shipping
from hisparse.cache.manager import KVManager
from hisparse.engine.graphs import GraphRunner
from hisparse.layout.config import ModelConfig
from hisparse.models.deepseek_v4.config import AttentionConfig
from hisparse.models.deepseek_v4.rope import RopeTables
from hisparse.models.deepseek_v4.weights import RandomWeights
from hisparse.transport.importer import Importer, Pull

IMPORTED = "imported"  # The request's id.


class Import:
    """All that a hand-over takes: the snapshot on the other side, the transfer, and admission here."""

    def __init__(
        self, cache: KVManager, prefiller: Prefiller, route: Route, importer: Importer, tokens: int
    ) -> None:
        self._cache, self._prefiller, self._importer = cache, prefiller, importer
        prefiller.ask(route)
        cache.release(IMPORTED)
        self._blank = shipping.blank(cache, tokens)
        self.pull: Pull | None = None

    @property
    def nbytes(self) -> int:
        return sum(target.nbytes for target in self._blank.targets)

    def advance(self, block: bool) -> bool:
        """Whether the request has now been admitted."""
        if self.pull is None and (block or self._prefiller.has_answered()):
            self.pull = self._importer.pull(self._prefiller.answer(), self._blank.targets)
        if self.pull is None or not (block or self.pull.done):
            return False
        self.pull.wait()
        snapshot = self._blank.snapshot
        self._cache.admit(IMPORTED, snapshot.tokens, snapshot)
        self._cache.drop(snapshot)
        return True


class Decode:
    """Offloaded requests that decode through the attention layers, a step at a time as in the engine."""

    def __init__(self, cache: KVManager, config: ModelConfig, requests: int, tokens: int, steps: int) -> None:
        device, attention = cache.device, AttentionConfig.of(config)
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        generator, rope = (
            torch.Generator(device).manual_seed(4),
            RopeTables.build(attention, cache.settings.max_tokens, device),
        )
        model = AttentionStack(attention, cache.layout, RandomWeights(dtype, device), rope)
        fill_compressor_state(cache, generator)
        for request in range(requests):
            cache.admit(request, tokens + steps)
            fill_history(cache, request, tokens, generator)
        self._inputs = iter(drifting_inputs(steps, requests, attention.hidden_size, generator).to(dtype))
        self._runner = GraphRunner(partial(model, cache=cache))
        self._cache, self._batch = cache, dict.fromkeys(range(requests), 1)

    def step(self) -> None:
        self._runner(next(self._inputs), self._cache.begin_step(self._batch))


def clock(device: torch.device) -> float:
    """Waits for the current stream only, as sampling does."""
    if device.type == "cuda":
        torch.cuda.current_stream().synchronize()
    return time.perf_counter()
