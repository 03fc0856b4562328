"""A load to watch: a resident and an offloaded engine answer the same questions about a long document."""

import random
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from msgspec import structs

from hisparse.cache.sizing import Sizing
from hisparse.engine.engine import Engine
from hisparse.engine.sequence import Sampling
from hisparse.engine.settings import EngineSettings
from hisparse.errors import ConfigError
from hisparse.layout.builder import build_layout
from hisparse.layout.config import normalise
from hisparse.layout.layout import Layout
from hisparse.memory.device import choose_device
from hisparse.models.deepseek_v4.random_checkpoint import SMALL_MODEL, write_random_checkpoint
from hisparse.progress import Track, silent
from hisparse.tools.demo import DemoSettings

_MOST_LAYERS = 43
_CPU_DIMENSIONS = {"hidden_size": 64, "index_head_dim": 64, "index_n_heads": 2, "n_routed_experts": 2}
_QUESTION_TOKENS = 8
_REPLY_TOKENS = range(40, 104)
_TURN_TOKENS = _QUESTION_TOKENS + _REPLY_TOKENS.stop
_MOST_CONTEXT = SMALL_MODEL["max_position_embeddings"] - _TURN_TOKENS
_MODES = {"resident": "never", "offloaded": "always"}


class _Clients:
    """Each asks again as soon as it has its reply."""

    def __init__(self, engine: Engine, document: list[int], count: int) -> None:
        self._engine, self._document, self._count = engine, document, count
        self._random = random.Random(1)
        self.seconds = 0.0

    def step(self) -> None:
        began = time.perf_counter()
        while self._engine.unfinished < self._count:
            tokens = self._random.choice(_REPLY_TOKENS)
            prompt = self._document + _text(self._random, _QUESTION_TOKENS)
            self._engine.submit(prompt, Sampling(max_tokens=tokens, ignore_eos=True))
        self._engine.step()
        self.seconds += time.perf_counter() - began


class LiveLoad:
    """The engines run one small model of random weights, with equal GPU budgets and equal time."""

    def __init__(self, settings: DemoSettings, track: Track = silent) -> None:
        on_gpu = choose_device(settings.device).type == "cuda"
        layers = settings.layers or (16 if on_gpu else 4)
        if layers > _MOST_LAYERS:
            raise ConfigError(f"{layers} layers were asked for, but the demo has at most {_MOST_LAYERS}")
        clients = settings.requests or (16 if on_gpu else 8)
        context = settings.context or (32768 if on_gpu else 4096)
        if context > _MOST_CONTEXT:
            raise ConfigError(
                f"a context of {context:,} tokens was asked for, but the demo has at most {_MOST_CONTEXT:,}"
            )
        changes = {"num_hidden_layers": layers, "compress_ratios": [0, *[4, 128] * layers][:layers]}
        config = normalise("the demo", SMALL_MODEL | changes | ({} if on_gpu else _CPU_DIMENSIONS))
        shared = EngineSettings(
            max_context=context + _TURN_TOKENS,
            max_requests=clients,
            max_batch_tokens=4096 if on_gpu else 256,
            kv_format=settings.kv_format,
            device=settings.device,
        )
        shared = structs.replace(shared, gpu_bytes=_budget(build_layout(config, settings.kv_format), shared))
        document = _text(random.Random(0), context)
        with ExitStack() as stack, tempfile.TemporaryDirectory() as folder:
            write_random_checkpoint(Path(folder), config, track=track)
            self.engines = {
                name: stack.enter_context(Engine(folder, structs.replace(shared, offload=mode), track))
                for name, mode in _MODES.items()
            }
            # A long prefill would hold up the other engine, which its charts could not explain.
            for number in track(range(len(_MODES)), "Prefilling the document"):
                [*self.engines.values()][number].generate([document], Sampling(max_tokens=1))
            self._close = stack.pop_all().close
        self._clients = [_Clients(engine, document, clients) for engine in self.engines.values()]

    def step(self) -> None:
        min(self._clients, key=lambda clients: clients.seconds).step()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._close()


def _budget(layout: Layout, settings: EngineSettings) -> int:
    """The least that holds every client's request offloaded, and one resident."""
    sizing = Sizing.of(layout, structs.replace(settings, offload="always").for_cache(layout))
    resident = sizing.resident()
    return max(sizing.least_gpu_bytes, resident.shared_bytes + resident.request_gpu_bytes)


def _text(source: random.Random, tokens: int) -> list[int]:
    return source.choices(range(2, SMALL_MODEL["vocab_size"]), k=tokens)
