"""Generates text with a DeepSeek-V4 checkpoint, on the offloading cache."""

import itertools
import os
import random
from collections.abc import Iterable
from functools import partial
from typing import Self

import numpy as np
import torch

from hisparse.cache.manager import KVManager
from hisparse.cache.memory import upload
from hisparse.engine.graphs import GraphRunner
from hisparse.engine.prompts import Prompt
from hisparse.engine.sampling import sample
from hisparse.engine.scheduler import Scheduler
from hisparse.engine.sequence import Completion, FinishReason, Sampling, Sequence
from hisparse.engine.settings import EngineSettings, fit_to_machine
from hisparse.engine.source import ModelSource
from hisparse.errors import RequestError, check_range
from hisparse.kernels.backend import choose_device
from hisparse.layout.builder import build_layout
from hisparse.progress import Track, silent
from hisparse.units import next_power_of_two, round_up


class Engine:
    """Continuous batching on one GPU, or on the CPU. `model` is a folder or a hub name. Use one thread."""

    def __init__(
        self,
        model: str | os.PathLike[str] | ModelSource,
        settings: EngineSettings | None = None,
        track: Track = silent,
    ) -> None:
        settings = settings or EngineSettings()
        device = choose_device(settings.device)
        source = model if isinstance(model, ModelSource) else ModelSource.open(model)
        layout = build_layout(source.config, settings.kv_format)
        cache_settings = settings.for_cache(layout)
        dtype = getattr(torch, settings.dtype or ("bfloat16" if device.type == "cuda" else "float32"))
        self.vocabulary = source.vocabulary
        self.model = source.load(dtype, device, cache_settings.max_tokens, settings.moe_backend, track)
        self.cache = KVManager(layout, fit_to_machine(layout, cache_settings, device), device)
        self._scheduler = Scheduler(self.cache, settings.max_batch_tokens, settings.prefix_interval)
        capturable = all(variant.capturable for variant in self.model.moe_variants)
        self._graphs = settings.cuda_graphs and capturable and device.type == "cuda"
        self._runner = GraphRunner(partial(self.model.next_logits, cache=self.cache), enabled=self._graphs)
        self._sequences: dict[int, Sequence] = {}
        self._ids = itertools.count()
        self.computed_tokens = 0  # Run through the model so far.

    @property
    def unfinished(self) -> int:
        return len(self._sequences)

    def submit(self, prompt: Prompt, sampling: Sampling | None = None, priority: int = 0) -> Completion:
        """Queues a request, and returns the result that later steps fill in.

        A higher `priority` runs first and may preempt. A request that could never fit is refused here.
        """
        sampling, tokens = sampling or Sampling(), self.vocabulary.encode(prompt)
        if not isinstance(sampling, Sampling):
            raise RequestError(f"sampling must be a Sampling, not {type(sampling).__name__}")
        check_range("priority", priority, -(1 << 63), (1 << 63) - 1, RequestError)
        check_context(len(tokens), sampling, self.cache.settings.max_tokens)
        result = Completion(id=next(self._ids), prompt_tokens=len(tokens))
        seed = None if sampling.seed is None else int(sampling.seed) % (1 << 64)
        sequence = Sequence(result, tokens, sampling, priority, random.Random(seed))
        if (refusal := self.cache.refusal(sequence.cache_tokens)) and refusal.permanent:
            raise refusal
        self._sequences[result.id] = sequence
        self._scheduler.add(sequence)
        return result

    def abort(self, request_id: int) -> None:
        """Frees a request, wherever it is. Aborting one that has finished does nothing."""
        if sequence := self._sequences.get(request_id):
            self._finish(sequence, "abort")

    def step(self) -> list[Completion]:
        """Runs one forward pass, and returns the results that gained a token or ended.

        If it raises, the requests that were in the pass go back to the queue, and recompute.
        """
        batch = self._scheduler.schedule()
        try:
            sampled = self._run(batch) if batch else {}
            for sequence, token in sampled.items():
                self._extend(sequence, token)
        except BaseException:
            # The cache may hold half a step, and must not be continued from or saved.
            for sequence in batch:
                if sequence.id in self._sequences:
                    self._scheduler.requeue(sequence)
            raise
        return [sequence.result for sequence in sampled]

    def generate(self, prompts: Iterable[Prompt], sampling: Sampling | None = None) -> list[Completion]:
        """Runs prompts to their ends, and returns the results in the same order."""
        if isinstance(prompts, str):
            raise RequestError("generate takes a list of prompts, not one text")
        results: list[Completion] = []
        try:
            results.extend(self.submit(prompt, sampling) for prompt in prompts)
            for result in results:
                while result.id in self._sequences:
                    self.step()
        finally:
            for result in results:
                self.abort(result.id)
        return results

    def close(self) -> None:
        self.cache.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, batch: dict[Sequence, int]) -> dict[Sequence, int]:
        """The next token of each sequence that has now seen all its tokens."""
        counts = {sequence.id: count for sequence, count in batch.items()}
        step = self.cache.begin_step(counts, self._padding(len(batch)))
        token_ids = np.zeros(step.shape.tokens, dtype=np.int64)
        new = [token for s, count in batch.items() for token in s.tokens[s.computed : s.computed + count]]
        token_ids[: len(new)] = new
        logits = self._runner(upload(token_ids, self.cache.device), step)
        self.computed_tokens += len(new)
        self._scheduler.advance(batch)
        ready = {place: sequence for place, sequence in enumerate(batch) if not sequence.pending}
        if not ready:
            return {}
        logits = logits[: len(batch)] if len(ready) == len(batch) else logits[list(ready)]
        return dict(zip(ready.values(), sample(logits, list(ready.values())), strict=True))

    def _padding(self, requests: int) -> int | None:
        """Decode batches come in a few sizes, so that few graphs serve them."""
        size = min(next_power_of_two(requests), round_up(requests, 8), self.cache.settings.max_requests)
        return size if self._graphs else None

    def _extend(self, sequence: Sequence, token: int) -> None:
        result, sampling = sequence.result, sequence.sampling
        if token < 0:
            return self._finish(sequence, "error")
        sequence.tokens.append(token)
        result.token_ids.append(token)
        if token in self.vocabulary.end_ids and not sampling.ignore_eos:
            self._finish(sequence, "stop")
        elif len(sequence.tokens) == result.prompt_tokens + sampling.max_tokens:
            self._finish(sequence, "length")

    def _finish(self, sequence: Sequence, reason: FinishReason) -> None:
        self._scheduler.remove(self._sequences.pop(sequence.id))
        sequence.result.finish_reason = reason
        sequence.result.text = self.vocabulary.decode(sequence.result.token_ids)


def check_context(prompt_tokens: int, sampling: Sampling, limit: int) -> None:
    if prompt_tokens + sampling.max_tokens > limit:
        asked = f"{prompt_tokens:,} prompt tokens and {sampling.max_tokens:,} new ones"
        raise RequestError(f"{asked} exceed the context of {limit:,}")
