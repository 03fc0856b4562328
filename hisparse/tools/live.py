"""A load to watch: a prefill engine and a decode engine answer questions about a few long documents."""

import random
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from msgspec import structs

from hisparse.engine.engine import Engine
from hisparse.engine.sequence import Completion, Sampling
from hisparse.engine.settings import EngineSettings
from hisparse.errors import ConfigError
from hisparse.layout.config import normalise
from hisparse.memory.device import choose_device
from hisparse.models.deepseek_v4.random_checkpoint import SMALL_MODEL, write_random_checkpoint
from hisparse.progress import Track, silent
from hisparse.tools.demo import DemoSettings
from hisparse.transport.settings import TransferSettings
from hisparse.units import MIB

_MOST_LAYERS = 43
_CPU_DIMENSIONS = {"hidden_size": 64, "head_dim": 128, "index_n_heads": 8, "n_routed_experts": 2}
_DOCUMENTS = 3
_QUESTION_TOKENS = 16
_REPLY_TOKENS = range(16, 96)
_TURN_TOKENS = _QUESTION_TOKENS + _REPLY_TOKENS.stop
_MOST_CONTEXT = SMALL_MODEL["max_position_embeddings"] - _TURN_TOKENS
_WAVE_STEPS = 150  # The number of clients rises and falls with this period.


class LiveLoad:
    """Both engines run a small model of random weights, and take turns on one thread."""

    def __init__(self, settings: DemoSettings, track: Track = silent) -> None:
        on_gpu = choose_device(settings.device).type == "cuda"
        layers = settings.layers or (16 if on_gpu else 8)
        if layers > _MOST_LAYERS:
            raise ConfigError(f"{layers} layers were asked for, but the demo has at most {_MOST_LAYERS}")
        self._slots = settings.requests or (16 if on_gpu else 4)
        context = settings.context or (8192 if on_gpu else 1024)
        if context > _MOST_CONTEXT:
            raise ConfigError(
                f"a context of {context:,} tokens was asked for, but the demo has at most {_MOST_CONTEXT:,}"
            )
        ratios = [0, *[4, 128] * layers][:layers]
        changes = {"num_hidden_layers": layers, "compress_ratios": ratios} | (
            {} if on_gpu else _CPU_DIMENSIONS
        )
        config = normalise("the demo", SMALL_MODEL | changes)
        shared = EngineSettings(
            offload="always",
            max_context=context + _TURN_TOKENS,
            max_requests=self._slots,
            max_batch_tokens=4096 if on_gpu else 256,
            kv_format=settings.kv_format,
            device=settings.device,
            transfer=TransferSettings(chunk_bytes=4 * MIB),
        )
        self._random, self._steps = random.Random(0), 0
        lengths = (max(context * (part + 2) // (_DOCUMENTS + 1), 1) for part in range(_DOCUMENTS))
        self._documents = [self._text(length) for length in lengths]
        with ExitStack() as stack, tempfile.TemporaryDirectory() as folder:
            write_random_checkpoint(Path(folder), config, track=track)
            self.decode, self.prefill = (
                stack.enter_context(Engine(folder, structs.replace(shared, role=role), track))
                for role in ("decode", "prefill")
            )
            # A long prefill would hold up the other engine, which its charts could not explain.
            for number in track(range(_DOCUMENTS), "Prefilling the documents"):
                self.prefill.generate([self._documents[number]], Sampling(max_tokens=1))
            self._close = stack.pop_all().close
        self._prefilling: list[tuple[Completion, list[int], Sampling]] = []

    def step(self) -> None:
        rise = 1 - abs(2 * (self._steps % _WAVE_STEPS) / _WAVE_STEPS - 1)
        self._steps += 1
        if self.prefill.unfinished + self.decode.unfinished < self._slots * (0.5 + rise):
            prompt = self._random.choice(self._documents) + self._text(_QUESTION_TOKENS)
            sampling = Sampling(max_tokens=self._random.choice(_REPLY_TOKENS), ignore_eos=True)
            self._prefilling.append((self.prefill.submit(prompt, sampling, export=True), prompt, sampling))
        self.prefill.step()
        for result, prompt, sampling in self._prefilling:
            if result.finish_reason:
                self.decode.submit(prompt, sampling, ticket=result.ticket)
        self._prefilling = [entry for entry in self._prefilling if not entry[0].finish_reason]
        self.decode.step()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._close()

    def _text(self, tokens: int) -> list[int]:
        return self._random.choices(range(2, SMALL_MODEL["vocab_size"]), k=tokens)
